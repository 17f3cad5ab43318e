"""What longctx uses of `torch.distributed` beyond its public interface."""

from __future__ import annotations

import datetime
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d


def process_groups() -> list[dist.ProcessGroup]:
    """Return every process group of this rank, including those that FSDP2 and DeepSpeed have made.

    Remove this when PyTorch has a public list of them.
    """
    return list(distributed_c10d._world.pg_map)


def get_timeout(group: dist.ProcessGroup | None = None) -> datetime.timedelta | None:
    """Return the timeout of a group, or of the default group. It is None for a backend that does not tell.

    Remove this when a process group has a public timeout.
    """
    handle: Any = group or dist.group.WORLD  # PyTorch's stubs lack these attributes
    options = getattr(handle._get_backend(handle._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)


def set_timeout(group: dist.ProcessGroup, timeout: datetime.timedelta) -> None:
    """Change the timeout of an existing group.

    Remove this when the oldest supported PyTorch has a public way to do so.
    """
    distributed_c10d._set_pg_timeout(timeout, group)


def set_options_timeout(options: dist.ProcessGroupNCCL.Options, timeout: datetime.timedelta) -> None:
    """Put a new group's timeout in its `pg_options`.

    Remove this when `new_group` no longer warns of options whose timeout differs from its argument.
    """
    options._timeout = timeout


def connect_to_store() -> dist.Store:
    """Return a new connection to the default group's store, which another thread can use during a collective.

    Remove this when the oldest supported PyTorch gives the default store a public name.
    """
    return distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
