"""The selection on Triton: one kernel scores a panel, and another finds each row's threshold and lists its keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.attention.triton.tiles import load_tile, product, strided
from longctx_kernels.indexer.contract import Panel
from longctx_kernels.runtime import cdiv, is_hopper, next_power_of_2

HIDDEN = tl.constexpr(-(2**31))  # below every score's rank

# Queries, keys, warps and stages. The first two fit in the 99 KiB of shared memory that every GPU since Ampere has.
_ANYWHERE = {2: (32, 64, 4, 2), 4: (16, 32, 4, 1)}  # by the bytes of an element
_ON_HOPPER = (64, 256, 8, 3)
_STEP = 2048  # ranks that a search reads at a time


def select(panel: Panel, out: Tensor) -> None:
    """Write the panel's selected keys into `out`, which is filled with -1."""
    q, (queries, heads, dim), k, count = panel.q, panel.q.shape, panel.k.contiguous(), out.shape[1]
    on_hopper = is_hopper(q.device) and q.element_size() == 2
    rows, columns, warps, stages = _ON_HOPPER if on_hopper else _ANYWHERE[q.element_size()]
    ranks = torch.empty(queries, cdiv(len(k), columns) * columns, dtype=torch.int32, device=q.device)
    shared = ranks, ranks.shape[1], panel.lo, panel.hi, panel.first_key, count
    _score[(cdiv(queries, rows) * cdiv(len(k), columns),)](
        *shared, *strided(q), k, panel.weights, queries, len(k), heads, dim, max(16, next_power_of_2(dim)),
        rows, columns, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    _list_best[(queries,)](*shared, panel.gaps, out, _STEP, num_warps=8)


@triton.jit(do_not_specialize=["first_key", "count", "queries", "keys"])
def _score(
    ranks_ptr: tl.tensor, width: tl.int32, lo_ptr: tl.tensor, hi_ptr: tl.tensor, first_key: tl.int32, count: tl.int32,
    q_ptr: tl.tensor, q_stride: tl.int64, q_head_stride: tl.int64, k_ptr: tl.tensor, weights_ptr: tl.tensor,
    queries: tl.int32, keys: tl.int32, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile's scores as ranks: integers in the same order. Neighbouring programs share their queries."""
    first_row, first = tl.program_id(0) // (width // COLUMNS) * ROWS, tl.program_id(0) % (width // COLUMNS) * COLUMNS
    rows = first_row + tl.arange(0, ROWS)
    start = tl.load(lo_ptr + first_row) - first_key
    stop = tl.load(hi_ptr + tl.minimum(first_row + ROWS, queries) - 1) - first_key
    if first >= stop or first + COLUMNS <= start or stop - start <= count:  # the last: these queries take every key
        return
    k = load_tile(k_ptr, DIM, first, keys, COLUMNS, DIM, BLOCK_DIM, True)
    scores = tl.zeros([ROWS, COLUMNS], tl.float32)
    for head in range(HEADS):
        q = load_tile(q_ptr + head * q_head_stride, q_stride, first_row, queries, ROWS, DIM, BLOCK_DIM, True)
        products = tl.maximum(product(q, tl.trans(k)), 0.0)
        if weights_ptr is not None:
            products *= tl.load(weights_ptr + rows * HEADS + head, rows < queries, 0.0)[:, None]
        scores += products
    bits = scores.to(tl.int32, bitcast=True)
    ranks = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(ranks_ptr + rows[:, None].to(tl.int64) * width + columns, ranks, rows[:, None] < queries)


@triton.jit(do_not_specialize=["first_key", "count"])
def _list_best(
    ranks_ptr: tl.tensor, width: tl.int32, lo_ptr: tl.tensor, hi_ptr: tl.tensor, first_key: tl.int32, count: tl.int32,
    gaps_ptr: tl.tensor, out_ptr: tl.tensor, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """List one query's best keys.

    The search narrows `bottom..top`, the range of ranks that holds the last key to be chosen, to a quarter in each pass
    over the row. It ends once all keys in that range are needed, or all are equal.
    """
    query = tl.program_id(0).to(tl.int64)
    lo, hi = tl.load(lo_ptr + query) - first_key, tl.load(hi_ptr + query) - first_key
    gap_lo, gap_hi = hi, hi
    if gaps_ptr is not None:
        gap_lo = tl.minimum(tl.maximum(tl.load(gaps_ptr + 2 * query) - first_key, lo), hi)
        gap_hi = tl.minimum(tl.maximum(tl.load(gaps_ptr + 2 * query + 1) - first_key, gap_lo), hi)
    out_ptr += query * count
    from_bottom = hi - lo - (gap_hi - gap_lo)  # how many keys rank at `bottom` or above
    if from_bottom <= count:
        for first in range(0, from_bottom, STEP):
            places = first + tl.arange(0, STEP)
            keys = lo + places + tl.where(lo + places >= gap_lo, gap_hi - gap_lo, 0)
            tl.store(out_ptr + places, first_key + keys, places < from_bottom)
        return

    row, start = (ranks_ptr + query * width, width, lo, hi, gap_lo, gap_hi), lo // 16 * 16
    least, most = tl.full([STEP], 2**31 - 1, tl.int32), tl.full([STEP], HIDDEN, tl.int32)
    for first in range(start, hi, STEP):
        ranks = _load_ranks(row, first, STEP)
        least, most = tl.where(ranks == HIDDEN, least, tl.minimum(least, ranks)), tl.maximum(most, ranks)
    bottom, top, above_top = tl.min(least).to(tl.int64), tl.max(most).to(tl.int64), 0

    while from_bottom > count and bottom < top:
        quarter = (top - bottom + 4) // 4
        cuts = bottom + quarter, tl.minimum(bottom + 2 * quarter, top), tl.minimum(bottom + 3 * quarter, top)
        low, middle, high = tl.zeros([STEP], tl.int32), tl.zeros([STEP], tl.int32), tl.zeros([STEP], tl.int32)
        for first in range(start, hi, STEP):
            ranks = _load_ranks(row, first, STEP)
            low += (ranks >= cuts[0].to(tl.int32)).to(tl.int32)
            middle += (ranks >= cuts[1].to(tl.int32)).to(tl.int32)
            high += (ranks >= cuts[2].to(tl.int32)).to(tl.int32)
        reaching = tl.sum(low), tl.sum(middle), tl.sum(high)
        for n in tl.static_range(3):
            if reaching[n] >= count:
                bottom, from_bottom = cuts[n], reaching[n]
            elif cuts[n] <= top:
                top, above_top = cuts[n] - 1, reaching[n]

    room, sure_before, tied_before = count - above_top, 0, 0
    for first in range(start, hi, STEP):
        ranks = _load_ranks(row, first, STEP)
        sure = ranks > top.to(tl.int32)
        tied = (ranks >= bottom.to(tl.int32)) & ~sure
        both = sure.to(tl.int32) + (tied.to(tl.int32) << 16)  # one scan counts both kinds
        so_far, in_step = tl.cumsum(both), tl.sum(both)
        tied_so_far = tied_before + (so_far >> 16)
        places = sure_before + (so_far & 0xFFFF) + tl.minimum(tied_so_far, room) - 1
        tl.store(out_ptr + places, first_key + first + tl.arange(0, STEP), sure | (tied & (tied_so_far <= room)))
        sure_before, tied_before = sure_before + (in_step & 0xFFFF), tied_before + (in_step >> 16)


@triton.jit
def _load_ranks(row: tl.tuple, first: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Load part of a row, with HIDDEN for the keys that the query cannot choose."""
    ptr, width, lo, hi, gap_lo, gap_hi = row
    keys = tl.multiple_of(first, 16) + tl.arange(0, STEP)
    ranks = tl.load(ptr + keys, keys < width)  # masking by the span would keep the loads from being vectors
    return tl.where((keys >= lo) & (keys < hi) & ((keys < gap_lo) | (keys >= gap_hi)), ranks, HIDDEN)
