"""Train stock Hugging Face language models at 32K-128K tokens, fast and exactly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longctx.api import train
    from longctx.hf.batch.sharding import SequenceParallel
    from longctx.hf.patch import patch, register, unpatch
    from longctx.hf.trainers.patch import patch_trainer
    from longctx.models.inference import load_adapter

__all__ = ["SequenceParallel", "load_adapter", "patch", "patch_trainer", "register", "train", "unpatch"]

_MODULES = {
    "SequenceParallel": "hf.batch.sharding",
    "load_adapter": "models.inference",
    "train": "api",
    "patch_trainer": "hf.trainers.patch",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `longctx --help` does not wait for torch."""
    if name in __all__:
        return getattr(importlib.import_module(f"longctx.{_MODULES.get(name, 'hf.patch')}"), name)
    raise AttributeError(f"module 'longctx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
