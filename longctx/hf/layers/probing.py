"""Recognising a module by running it on a few small CPU tensors, never by its name."""

from collections.abc import Callable

from torch import Tensor


def agrees(run: Callable[[], Tensor], expected: Tensor) -> bool:
    """Return whether `run` gives `expected`, to float32's rounding."""
    try:
        got = run()
        close = (got - expected).norm(dim=-1) <= 2e-6 * expected.norm(dim=-1)
        return got.shape == expected.shape and bool(close.all())
    except Exception:  # whatever cannot run on the probe is not what we are looking for
        return False
