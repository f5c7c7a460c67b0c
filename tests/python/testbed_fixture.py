"""The `testbed` fixture: `testbed([Host(2), Host(1, nics=(1000, 500))], ipv6=True)` lasts for one test."""

import contextlib
import os

import pytest

from testbed import Testbed, missing_privilege


@pytest.fixture(scope="session")
def testbed_privilege():
    reason = missing_privilege()
    if reason is not None and os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    if reason is not None:
        pytest.skip(reason)


@pytest.fixture
def testbed(testbed_privilege):
    with contextlib.ExitStack() as stack:
        yield lambda hosts, **options: stack.enter_context(Testbed(hosts, **options))
