"""Recognising a module by running it on a few small CPU tensors, never by its name."""

from collections.abc import Callable

from torch import Tensor


def agrees(run: Callable[[], Tensor], expected: Tensor | Callable[[], Tensor], tolerance: float = 2e-6) -> bool:
    """Return whether `run` gives `expected`, or what that returns. The default tolerance is float32's rounding."""
    try:
        got, wanted = run(), expected if isinstance(expected, Tensor) else expected()
        close = (got - wanted).norm(dim=-1) <= tolerance * wanted.norm(dim=-1)
        return got.shape == wanted.shape and bool(close.all())
    except Exception:  # whatever cannot run on the probe is not what we are looking for
        return False
