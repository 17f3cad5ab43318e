"""Every edit that the commands, and `longctx.train`, make to the environment."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator

from longctx.config import Recipe

LAUNCHER_PID = "LONGCTX_LAUNCHER_PID"  # in the environment of the workers that `num_processes` starts

# What torchao causes to be logged whenever it is imported, as transformers does if it is installed. It is about parts
# of torchao that longctx does not use.
_NOISE = {"torchao": "Failed to load ", "torch.utils._pytree": "is an Enum subclass and is now natively supported"}
# What these ask for is in the resolved recipe. accelerate must not also act on it.
_READ_INTO_RECIPE = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS")


def set_library_defaults() -> None:
    """Set the variables that libraries read when they are imported, unless the user has."""
    set_allocator_default()
    if not sys.stderr.isatty():  # the libraries' bars would only litter a log
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


def set_allocator_default() -> None:
    """Have PyTorch's GPU allocator grow its segments. Long rows of varying length fragment the default one."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Drop, within the block, the lines that other libraries log at every start and that no user can act on."""
    with contextlib.ExitStack() as filters:
        for logger in map(logging.getLogger, _NOISE):
            logger.addFilter(_is_not_noise)
            filters.callback(logger.removeFilter, _is_not_noise)
        yield


def _is_not_noise(record: logging.LogRecord) -> bool:
    return _NOISE[record.name] not in record.getMessage()


@contextlib.contextmanager
def restored_environment() -> Iterator[None]:
    """Undo every change to the environment within the block. Several libraries set variables when they are used."""
    before = dict(os.environ)
    try:
        yield
    finally:
        _update({name: before.get(name) for name in {*before, *os.environ} if before.get(name) != os.environ.get(name)})


@contextlib.contextmanager
def rank_environment(recipe: Recipe) -> Iterator[None]:
    """Give this process, within the block, the variables that a rank of a resolved recipe needs."""
    changes: dict[str, str | None] = dict.fromkeys(_READ_INTO_RECIPE)
    if recipe.engine != "ddp" and "WORLD_SIZE" not in os.environ:  # FSDP2 and DeepSpeed need a group even alone
        changes |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
        changes |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
    before = {name: os.environ.get(name) for name in changes}
    _update(changes)
    try:
        yield
    finally:
        _update(before)


def _update(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
