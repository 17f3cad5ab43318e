"""Launching Triton kernels in less host time, for decoding and other short kernels, where the host sets the pace."""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import triton
from torch import Tensor

MAX_VARIANTS = 1024  # a cache that is copied for each token has new strides each time

Grid = tuple[int, ...]


class CachedKernel:
    """A `triton.jit` kernel that remembers which compiled variant each kind of call gets, and launches that directly.

    Triton works this out from all arguments on every launch. Here a variant is found by the dtype, device and
    alignment of the arguments named `*_ptr`, and by the values of all others but those in `do_not_specialize`.
    Arguments go by position, and only launch options by keyword.
    """

    def __init__(self, function: Callable[..., None], do_not_specialize: Sequence[str]) -> None:
        self._kernel = triton.jit(function, do_not_specialize=list(do_not_specialize))
        names = list(inspect.signature(function).parameters)
        self.pointers = [i for i, name in enumerate(names) if name.endswith("_ptr")]
        constants = [i for i, name in enumerate(names) if i not in self.pointers and name not in do_not_specialize]
        self._pointers_of, self._constants_of = operator.itemgetter(*self.pointers), operator.itemgetter(*constants)
        self._variants: dict[tuple[object, ...], _Variant | None] = {}

    def __getitem__(self, grid: Grid) -> Callable[..., object]:
        return partial(self.launch, (*grid, 1, 1)[:3])

    def launch(self, grid: Grid, *args: Any, **options: object) -> "_Variant | None":
        """Launch on a grid of three dims, and return the variant that ran, or None in Triton's interpreter."""
        pointers = [t if t is None else (t.dtype, t.get_device(), t.data_ptr() % 16) for t in self._pointers_of(args)]
        key = (self._constants_of(args), *pointers, *options.items())
        if (variant := self._variants.get(key)) is not None:
            variant.launch(grid, args)
            return variant
        if len(self._variants) >= MAX_VARIANTS:
            self._variants.clear()
        compiled = self._kernel[grid](*args, **options)
        variant = self._variants[key] = None if compiled is None else _Variant(compiled)
        return variant


def cached_jit(*, do_not_specialize: Sequence[str]) -> Callable[[Callable[..., None]], CachedKernel]:
    """Return a decorator like `triton.jit`. The arguments in `do_not_specialize` must be annotated with their type."""
    return partial(CachedKernel, do_not_specialize=do_not_specialize)


class Launch:
    """A launch with all its arguments settled but the pointers, for which `args` may hold anything.

    Each call gives the pointers, in order. Every call's must have the first call's dtypes, devices and alignments.
    """

    def __init__(self, kernel: CachedKernel, grid: Grid, *args: object, **options: object) -> None:
        self._kernel, self._grid, self._options = kernel, (*grid, 1, 1)[:3], options
        self._args = [None if i in kernel.pointers else value for i, value in enumerate(args)]
        self._variant: _Variant | None = None

    def __call__(self, *pointers: Tensor | None) -> None:
        args = self._args.copy()
        for place, pointer in zip(self._kernel.pointers, pointers, strict=True):
            args[place] = pointer
        if self._variant is None:
            self._variant = self._kernel.launch(self._grid, *args, **self._options)
        else:
            self._variant.launch(self._grid, args)


class _Variant:
    """A compiled kernel on the current device, launched as torch.compile launches it: without Triton's hooks."""

    def __init__(self, compiled: Any) -> None:
        driver = triton.runtime.driver.active
        self._compiled, self._run = compiled, compiled.run
        self._stream = partial(driver.get_current_stream, driver.get_current_device())

    def launch(self, grid: Grid, args: Sequence[object]) -> None:
        compiled = self._compiled
        self._run(*grid, self._stream(), compiled.function, compiled.packed_metadata, None, None, None, *args)
