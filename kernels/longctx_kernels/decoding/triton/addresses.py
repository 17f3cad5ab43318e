"""Where a sequence's slots lie. Offsets are 64-bit, and none that is out of range is followed."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.decoding.contract import Cache

UNSPECIALISED = ["stored_count", "capacity", "more", "queries"]


def strided(tensor: Tensor) -> tuple[Any, ...]:
    """Return a [batch, tokens, heads, dim] tensor as four kernel arguments."""
    return tensor, *tensor.stride()[:3]


def cache_arguments(cache: Cache) -> tuple[Any, ...]:
    """Return a kernel's arguments from k_ptr to PAGE."""
    table, page = (cache.rows, None) if cache.pages is None else (cache.pages, cache.k.shape[1])
    sizes = cache.k.shape[0], cache.capacity, cache.more, page
    return *strided(cache.k), *strided(cache.v), table, cache.lengths, *sizes


@triton.jit
def filled(lengths_ptr: tl.tensor, more: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    return more if lengths_ptr is None else more + tl.load(lengths_ptr + sequence)


@triton.jit
def addresses(
    table_ptr: tl.tensor, sequence: tl.tensor, slots: tl.tensor, wanted: tl.tensor, stored_count: tl.tensor,
    capacity: tl.tensor, PAGE: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return the row or page of each wanted slot, its place in that, and whether it exists."""
    if PAGE is not None:
        stored = tl.load(table_ptr + sequence.to(tl.int64) * (capacity // PAGE) + slots // PAGE, wanted, -1)
        slots %= PAGE
    else:
        stored = (sequence if table_ptr is None else tl.load(table_ptr + sequence)) + 0 * slots
    return stored.to(tl.int64), slots.to(tl.int64), wanted & (stored >= 0) & (stored < stored_count)
