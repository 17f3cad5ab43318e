"""Recognising a module by running it on a few small CPU tensors, never by its name."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Let a probe run on small CPU tensors, and leave the random state as it was."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        yield


def agrees(run: Callable[[], Tensor], expected: Tensor | Callable[[], Tensor], tolerance: float = 2e-6) -> bool:
    """Return whether `run` gives `expected`, or what that returns. The default tolerance is float32's rounding."""
    try:
        got, wanted = run(), expected if isinstance(expected, Tensor) else expected()
        close = (got - wanted).norm(dim=-1) <= tolerance * wanted.norm(dim=-1)
        return got.shape == wanted.shape and bool(close.all())
    except Exception:  # whatever cannot run on the probe is not what we are looking for
        return False
