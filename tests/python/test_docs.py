"""The manual against the code's tables, and its commands against the product."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(path):
    return (ROOT / path).read_text()


def test_the_settings_page_lists_exactly_the_settings():
    table = re.findall(r'\{"(\w*CCL_\w+)",', read("src/base/settings.cpp"))
    assert "MIXCCL_TIMEOUT" in table
    assert sorted(re.findall(r"^\| `(\w+)` \|", read("docs/settings.md"), re.MULTILINE)) == sorted(table)


def test_the_api_page_lists_each_family_with_its_types_and_operations():
    header = read("src/base/dtype.h")
    types = re.findall(r'"(\w+)", \d+, Family::(\w+)', header)
    operations = re.findall(r'"(\w+)", \{([\w, ]+)\}', header)
    for column, family in enumerate(["integer", "boolean", "real", "complex"]):
        names = ", ".join(name for name, of in types if of == family)
        taken = ", ".join(name for name, flags in operations if flags.split(", ")[column] == "true")
        assert f"| {family} | {names} | {taken} |" in read("docs/c-api.md")


def test_every_link_leads_to_a_file_and_the_readme_links_every_page():
    links = {page: re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()) for page in PAGES}
    assert [(page.name, to) for page in PAGES for to in links[page] if not (page.parent / to).exists()] == []
    assert {ROOT / to for to in links[PAGES[0]]} >= set(PAGES[1:])


def test_the_c_example_builds_and_runs_as_the_api_page_says(cli, tmp_path):
    commands = re.search(r"```sh\n(.*?)```", read("docs/c-api.md"), re.DOTALL)[1]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{cli.parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=environment, text=True)
    assert output == "sum: 10\n"
