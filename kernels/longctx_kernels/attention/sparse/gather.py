"""The kernels that gather: a query's selected keys for `out` and dQ, and a block's selecting queries for dK and dV.

A program owns a few heads or keys, padded to 16. Memory sets the pace, so small tiles let many run at once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.dropout import levels_dropped
from longctx_kernels.attention.sparse.settings import launch_settings
from longctx_kernels.attention.tiling import LN_2, LOWEST, backward_lse
from longctx_kernels.attention.triton.modifiers import dropout_factors
from longctx_kernels.attention.triton.tiles import in_base_2, product, scores_and_slope, strided
from longctx_kernels.runtime import cdiv

NARROW = tl.constexpr(16)


class Chunk(NamedTuple):
    """Some of the queries that gather, and the blocks of keys that their spans touch."""

    queries: Tensor
    blocks: range


def forward(problem: Problem, queries: Tensor, out: Tensor, lse: Tensor) -> None:
    """Write these queries' rows of `out` and `lse`."""
    _forward[_grid(problem, queries)](*_arguments(problem), queries, out, lse, **launch_settings("forward", problem))


def query_gradient(
    problem: Problem, queries: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, dq: Tensor
) -> Tensor:
    """Write these queries' rows of dQ. Return [2, tokens, heads]: their LSE in base 2, and their sum of out * d_out."""
    stats = lse.new_empty(2, *out.shape[:2])
    _query_gradient[_grid(problem, queries)](
        *_arguments(problem), queries, *strided(d_out), out, lse, d_lse, *stats, dq,
        **launch_settings("queries", problem),
    )  # fmt: skip
    return stats


def add_key_gradients(problem: Problem, chunk: Chunk, d_out: Tensor, stats: Tensor, dk: Tensor, dv: Tensor) -> None:
    """Add a chunk's share to dK and dV, which are in float32. A sort lists each block's queries, in a fixed order."""
    assert problem.indices is not None
    blocks, places = problem.indices[chunk.queries].flatten().sort(stable=True)
    selecting = chunk.queries.int()[places // problem.indices.shape[1]]
    edges = torch.arange(chunk.blocks.start, chunk.blocks.stop + 1, dtype=torch.int32, device=blocks.device)
    _key_gradients[len(chunk.blocks), problem.k.shape[1]](
        *_arguments(problem), selecting, torch.searchsorted(blocks, edges), *strided(d_out), *stats, dk, dv,
        chunk.blocks.start, len(problem.k), **launch_settings("keys", problem),
    )  # fmt: skip


def _grid(problem: Problem, queries: Tensor) -> tuple[int, int, int]:
    heads, kv_heads = problem.q.shape[1], problem.k.shape[1]
    return len(queries), cdiv(heads // kv_heads, NARROW.value), kv_heads


def _arguments(problem: Problem) -> tuple[object, ...]:
    """Return the arguments that all three kernels begin with."""
    assert problem.indices is not None
    return (
        *strided(problem.q), *strided(problem.k), *strided(problem.v), problem.lo, problem.hi, problem.indices,
        problem.seed, levels_dropped(problem.dropout), problem.scale, *problem.indices.shape,
    )  # fmt: skip


@triton.jit(do_not_specialize=["dropped", "tokens", "count"])
def _forward(
    q_ptr: tl.tensor, q_stride: tl.int64, q_head_stride: tl.int64,
    k_ptr: tl.tensor, k_stride: tl.int64, k_head_stride: tl.int64,
    v_ptr: tl.tensor, v_stride: tl.int64, v_head_stride: tl.int64,
    lo_ptr: tl.tensor, hi_ptr: tl.tensor, indices_ptr: tl.tensor, seed_ptr: tl.tensor, dropped: tl.int32,
    scale: tl.float32, tokens: tl.int32, count: tl.int32,
    queries_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr, SOFTCAP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    query, heads, is_head, kv_head = _own_query(queries_ptr, GROUP)
    lo, hi = tl.load(lo_ptr + query), tl.load(hi_ptr + query)
    q = _load_rows(q_ptr + query * q_stride + heads * q_head_stride, is_head, DIM, BLOCK_DIM)

    top = tl.full([NARROW], LOWEST, tl.float32)
    totals = tl.zeros([NARROW, ROWS], tl.float32)
    out = tl.zeros([NARROW, BLOCK_VALUE_DIM], tl.float32)
    for first in range(0, count * SIZE, ROWS):
        keys, seen = _selected_keys(indices_ptr + query * count, first, count, lo, hi, SIZE, ROWS)
        k = _load_rows(k_ptr + kv_head * k_head_stride + keys * k_stride, seen, DIM, BLOCK_DIM)
        v = _load_rows(v_ptr + kv_head * v_head_stride + keys * v_stride, seen, VALUE_DIM, BLOCK_VALUE_DIM)
        scores = in_base_2(scores_and_slope(q, k, scale, SOFTCAP)[0], scale, SOFTCAP)
        scores = tl.where(seen[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)[:, None]
        totals = totals * decay + weights
        weights *= dropout_factors(seed_ptr, dropped, heads[:, None], query.to(tl.int32), keys[None, :])
        out = product(weights, v, out * decay)
        top = new_top

    total, rows = tl.sum(totals, 1), query * (tl.num_programs(2) * GROUP) + heads
    _store_rows(out_ptr, out / tl.where(total == 0, 1.0, total)[:, None], rows, is_head, VALUE_DIM)
    tl.store(lse_ptr + heads * tokens + query, (top + tl.log2(total)) * LN_2, is_head)


@triton.jit(do_not_specialize=["dropped", "tokens", "count"])
def _query_gradient(
    q_ptr: tl.tensor, q_stride: tl.int64, q_head_stride: tl.int64,
    k_ptr: tl.tensor, k_stride: tl.int64, k_head_stride: tl.int64,
    v_ptr: tl.tensor, v_stride: tl.int64, v_head_stride: tl.int64,
    lo_ptr: tl.tensor, hi_ptr: tl.tensor, indices_ptr: tl.tensor, seed_ptr: tl.tensor, dropped: tl.int32,
    scale: tl.float32, tokens: tl.int32, count: tl.int32,
    queries_ptr: tl.tensor, do_ptr: tl.tensor, do_stride: tl.int64, do_head_stride: tl.int64, out_ptr: tl.tensor,
    lse_ptr: tl.tensor, d_lse_ptr: tl.tensor, lse_2_ptr: tl.tensor, delta_ptr: tl.tensor, dq_ptr: tl.tensor,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr, SOFTCAP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    query, heads, is_head, kv_head = _own_query(queries_ptr, GROUP)
    lo, hi, rows = tl.load(lo_ptr + query), tl.load(hi_ptr + query), query * (tl.num_programs(2) * GROUP) + heads
    q = _load_rows(q_ptr + query * q_stride + heads * q_head_stride, is_head, DIM, BLOCK_DIM)
    do = _load_rows(do_ptr + query * do_stride + heads * do_head_stride, is_head, VALUE_DIM, BLOCK_VALUE_DIM)
    out = _load_rows(out_ptr + rows * VALUE_DIM, is_head, VALUE_DIM, BLOCK_VALUE_DIM)
    lse = backward_lse(tl.load(lse_ptr + heads * tokens + query, is_head, -float("inf")))
    delta = tl.sum(out.to(tl.float32) * do.to(tl.float32), 1)
    if d_lse_ptr is not None:
        delta -= tl.load(d_lse_ptr + heads * tokens + query, is_head, 0.0)
    tl.store(lse_2_ptr + rows, lse, is_head)
    tl.store(delta_ptr + rows, delta, is_head)

    dq = tl.zeros([NARROW, BLOCK_DIM], tl.float32)
    for first in range(0, count * SIZE, ROWS):
        keys, seen = _selected_keys(indices_ptr + query * count, first, count, lo, hi, SIZE, ROWS)
        k = _load_rows(k_ptr + kv_head * k_head_stride + keys * k_stride, seen, DIM, BLOCK_DIM)
        v = _load_rows(v_ptr + kv_head * v_head_stride + keys * v_stride, seen, VALUE_DIM, BLOCK_VALUE_DIM)
        scores, slope = scores_and_slope(q, k, scale, SOFTCAP)
        weights = tl.where(seen[None, :], tl.exp2(in_base_2(scores, scale, SOFTCAP) - lse[:, None]), 0.0)
        factors = dropout_factors(seed_ptr, dropped, heads[:, None], query.to(tl.int32), keys[None, :])
        d_scores = weights * (product(do, tl.trans(v)) * factors - delta[:, None]) * slope
        dq = product(d_scores, k, dq)
    _store_rows(dq_ptr, dq * scale, rows, is_head, DIM)


@triton.jit(do_not_specialize=["dropped", "tokens", "count", "first_block", "key_count"])
def _key_gradients(
    q_ptr: tl.tensor, q_stride: tl.int64, q_head_stride: tl.int64,
    k_ptr: tl.tensor, k_stride: tl.int64, k_head_stride: tl.int64,
    v_ptr: tl.tensor, v_stride: tl.int64, v_head_stride: tl.int64,
    lo_ptr: tl.tensor, hi_ptr: tl.tensor, indices_ptr: tl.tensor, seed_ptr: tl.tensor, dropped: tl.int32,
    scale: tl.float32, tokens: tl.int32, count: tl.int32,
    selecting_ptr: tl.tensor, starts_ptr: tl.tensor, do_ptr: tl.tensor, do_stride: tl.int64, do_head_stride: tl.int64,
    lse_2_ptr: tl.tensor, delta_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor, first_block: tl.int32,
    key_count: tl.int32, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr, SOFTCAP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Add to one block's dK and dV. A gathered row is one head of one of the queries that selected the block."""
    start, kv_head, kv_heads = tl.load(starts_ptr + tl.program_id(0)), tl.program_id(1), tl.num_programs(1)
    row_count = (tl.load(starts_ptr + tl.program_id(0) + 1) - start).to(tl.int32) * GROUP
    if row_count == 0:
        return
    keys = (first_block + tl.program_id(0)) * SIZE + tl.arange(0, NARROW)
    is_key = (tl.arange(0, NARROW) < SIZE) & (keys < key_count)
    k = _load_rows(k_ptr + kv_head * k_head_stride + keys * k_stride, is_key, DIM, BLOCK_DIM)
    v = _load_rows(v_ptr + kv_head * v_head_stride + keys * v_stride, is_key, VALUE_DIM, BLOCK_VALUE_DIM)

    dk = tl.zeros([NARROW, BLOCK_DIM], tl.float32)
    dv = tl.zeros([NARROW, BLOCK_VALUE_DIM], tl.float32)
    for first in range(0, row_count, ROWS):
        rows = first + tl.arange(0, ROWS)
        is_row, heads = rows < row_count, kv_head * GROUP + rows % GROUP
        queries = tl.load(selecting_ptr + start + rows // GROUP, is_row, 0)
        q = _load_rows(q_ptr + queries * q_stride + heads * q_head_stride, is_row, DIM, BLOCK_DIM)
        do = _load_rows(do_ptr + queries * do_stride + heads * do_head_stride, is_row, VALUE_DIM, BLOCK_VALUE_DIM)
        stats = queries * (kv_heads * GROUP) + heads
        lse, delta = tl.load(lse_2_ptr + stats, is_row, 0.0), tl.load(delta_ptr + stats, is_row, 0.0)
        lo, hi = tl.load(lo_ptr + queries, is_row, 0), tl.load(hi_ptr + queries, is_row, 0)
        seen = (keys[:, None] >= lo[None, :]) & (keys[:, None] < hi[None, :])
        scores, slope = scores_and_slope(k, q, scale, SOFTCAP)
        weights = tl.where(seen, tl.exp2(in_base_2(scores, scale, SOFTCAP) - lse[None, :]), 0.0)
        factors = dropout_factors(seed_ptr, dropped, heads[None, :], queries[None, :], keys[:, None])
        d_scores = weights * (product(v, tl.trans(do)) * factors - delta[None, :]) * slope
        dv = product(weights * factors, do, dv)
        dk = product(d_scores, q, dk)
    own_rows = keys.to(tl.int64) * kv_heads + kv_head
    _add_rows(dk_ptr, dk * scale, own_rows, is_key, DIM)
    _add_rows(dv_ptr, dv, own_rows, is_key, VALUE_DIM)


@triton.jit
def _own_query(queries_ptr: tl.tensor, GROUP: tl.constexpr) -> tuple:
    """Return this program's query, its heads, which of those exist, and their KV head."""
    members, kv_head = tl.program_id(1) * NARROW + tl.arange(0, NARROW), tl.program_id(2)
    return tl.load(queries_ptr + tl.program_id(0)), kv_head * GROUP + members, members < GROUP, kv_head


@triton.jit
def _selected_keys(
    row_ptr: tl.tensor, first: tl.tensor, count: tl.tensor, lo: tl.tensor, hi: tl.tensor, SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return ROWS of a query's selected keys, and which of them lie within its span."""
    places = first + tl.arange(0, ROWS)
    keys = tl.load(row_ptr + places // SIZE, places < count * SIZE, -1) * SIZE + places % SIZE
    return keys, (keys >= lo) & (keys < hi)


@triton.jit
def _load_rows(row_ptrs: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    return tl.load(row_ptrs[:, None] + dims, exists[:, None] & (dims < DIM), 0.0)


@triton.jit
def _store_rows(ptr: tl.tensor, tile: tl.tensor, rows: tl.tensor, exists: tl.tensor, DIM: tl.constexpr) -> None:
    """Write a tile as these rows of a contiguous [*, DIM] tensor."""
    dims = tl.arange(0, tile.shape[1])[None, :]
    tl.store(ptr + rows[:, None] * DIM + dims, tile.to(ptr.dtype.element_ty), exists[:, None] & (dims < DIM))


@triton.jit
def _add_rows(ptr: tl.tensor, tile: tl.tensor, rows: tl.tensor, exists: tl.tensor, DIM: tl.constexpr) -> None:
    """Add them instead. No other program of the launch has these rows; the atomic only saves waiting for a load."""
    dims = tl.arange(0, tile.shape[1])[None, :]
    tl.atomic_add(ptr + rows[:, None] * DIM + dims, tile, exists[:, None] & (dims < DIM), sem="relaxed")
