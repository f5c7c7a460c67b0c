"""The entry points that make "mixccl" a backend of torch.distributed. Nothing native loads before its use."""

import contextlib
import functools
import math
from typing import Any

NAME = "mixccl"


def autoload() -> None:
    """Runs during every `import torch`, which an exception from here would break."""
    with contextlib.suppress(Exception):
        register()


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME.upper() in dist.Backend._plugins:
        return
    # A CUDA tensor gets a clearer error from the backend than from a group with no backend for it.
    dist.Backend.register_backend(NAME, create_backend, extended_api=True, devices=["cpu", "cuda"])
    if not hasattr(dist.distributed_c10d, "_get_default_backend_type_for_backend_config"):
        keep_default_backends(dist.distributed_c10d)


def create_backend(group: Any, _options: object) -> Any:
    from mixccl import _extension

    description = getattr(group, "group_desc", "")
    name = group.group_id if description in ("", "undefined") else description
    timeout_ms = math.ceil(group.timeout.total_seconds() * 1000)
    return _extension.load().Backend(group.store, group.group_rank, group.group_size, name, timeout_ms)


def keep_default_backends(c10d: Any) -> None:
    """Once any plug-in is registered, older releases leave a "cpu:NAME" group without a default backend.

    That would hit programs which use only Gloo, merely because this package is installed.
    """
    make_group = c10d._new_process_group_helper
    types = c10d.ProcessGroup.BackendType

    @functools.wraps(make_group)
    def make_group_with_default(*args: Any, **kwargs: Any) -> Any:
        group, store = make_group(*args, **kwargs)
        if isinstance(group, c10d.ProcessGroup) and group.name() == "undefined":
            names = {group._get_backend(device).name() for device in group._device_types}
            if names & {"gloo", NAME}:
                group._set_default_backend(types.GLOO if "gloo" in names else types.CUSTOM)
        return group, store

    c10d._new_process_group_helper = make_group_with_default
