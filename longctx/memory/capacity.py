"""The memory that this process may use."""

import contextlib
import os
from pathlib import Path

import psutil
import torch

GIB = 2**30
GPU_SHARE = 0.94  # the rest is left for CUDA itself, for fragmentation and for libraries' workspaces
HOST_SHARE = 0.9  # the rest is left for the processes themselves, and for their data
CGROUPS, OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def gpu_memory(device: torch.device) -> float:
    """Return the bytes of the GPU that other processes leave to this one."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))


def host_memory() -> int:
    """Return the machine's memory in bytes, or the limit of the container or the Slurm job if that is lower."""
    limits, files = [psutil.virtual_memory().total], [CGROUPS / "memory/memory.limit_in_bytes"]
    with contextlib.suppress(OSError):
        own = Path(OWN_CGROUP.read_text().rpartition("::/")[2].strip())
        files += [CGROUPS / group / "memory.max" for group in (own, *own.parents)]
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(file.read_text()))
    return min(limits)


def own_host_room() -> float:
    return HOST_SHARE * host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
