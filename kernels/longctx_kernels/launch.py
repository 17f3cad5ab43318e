"""Launching a Triton kernel in less host time, for decoding, where the host sets the pace."""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import triton

MAX_VARIANTS = 1024  # a cache that is copied for each token has new strides each time


class CachedKernel:
    """A `triton.jit` kernel that remembers which compiled variant each kind of call gets, and launches that directly.

    Triton works this out from all arguments on every launch. Here a variant is found by the dtype, device and
    alignment of the arguments named `*_ptr`, and by the values of all others but those in `do_not_specialize`.
    Arguments go by position, and only launch options by keyword.
    """

    def __init__(self, function: Callable[..., None], do_not_specialize: Sequence[str]) -> None:
        self._kernel = triton.jit(function, do_not_specialize=list(do_not_specialize))
        names = list(inspect.signature(function).parameters)
        pointers = [i for i, name in enumerate(names) if name.endswith("_ptr")]
        constants = [i for i, name in enumerate(names) if i not in pointers and name not in do_not_specialize]
        self._pointers, self._constants = operator.itemgetter(*pointers), operator.itemgetter(*constants)
        self._variants: dict[tuple[object, ...], Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(self, grid: tuple[int, ...], *args: Any, **options: object) -> None:
        pointers = [t if t is None else (t.dtype, t.get_device(), t.data_ptr() % 16) for t in self._pointers(args)]
        key = (self._constants(args), *pointers, *options.items())
        if (compiled := self._variants.get(key)) is not None:
            compiled[grid](*args)
            return
        if len(self._variants) >= MAX_VARIANTS:
            self._variants.clear()
        self._variants[key] = self._kernel[grid](*args, **options)  # None in Triton's interpreter


def cached_jit(*, do_not_specialize: Sequence[str]) -> Callable[[Callable[..., None]], CachedKernel]:
    """Return a decorator like `triton.jit`. The arguments in `do_not_specialize` must be annotated with their type."""
    return partial(CachedKernel, do_not_specialize=do_not_specialize)
