"""Recognising a module by running it on a few small CPU tensors, never by its name."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def stand_in(module: nn.Module, **replaced: object) -> Any:
    """Return a shallow copy of `module` with some attributes replaced, such as its parameters by small ones."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module) | replaced)
    return copy


def agrees(run: Callable[[], Tensor], expected: Tensor) -> bool:
    """Return whether `run` gives `expected`, to float32's rounding."""
    try:
        got = run()
        close = (got - expected).norm(dim=-1) <= 2e-6 * expected.norm(dim=-1)
        return got.shape == expected.shape and bool(close.all())
    except Exception:  # whatever cannot run on the probe is not what we are looking for
        return False
