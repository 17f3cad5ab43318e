"""The backward above head dim 256, where registers cannot hold a tile's gradients.

It goes through the queries a panel at a time. One kernel writes the panel's attention weights P, and dS, to a scratch
buffer, and dQ, dK and dV are then plain matrix products with those. That is five products, and no sum needs atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.spans import queries_of_keys
from longctx_kernels.attention.tiling import backward_lse
from longctx_kernels.attention.triton.modifiers import dropout_factors, modifier_arguments, with_bias
from longctx_kernels.attention.triton.settings import WIDE_BACKWARD
from longctx_kernels.attention.triton.tiles import capped, in_base_2, load_tile, product, strided, visible
from longctx_kernels.launch import cached_jit
from longctx_kernels.runtime import cdiv, next_power_of_2

PANEL_ROWS = 8192  # queries x heads, which are enough to fill a GPU
SMALL_SCRATCH = 2**28  # bytes; beyond this the scratch buffer is at most twice q's size
SPLITS = 8  # programs that share the keys of a tile of queries
DELTA_ROWS = tl.constexpr(16)
_SIZES = ["first_query", "kv_head", "tokens", "keys"]


def wide_backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, heads, dim), (keys, kv_heads, value_dim) = problem.q.shape, problem.v.shape
    q, k, v, do = (strided(t) for t in (problem.q, problem.k, problem.v, d_out))
    dq, dk, dv = (t.new_empty(t.shape) for t in (problem.q, problem.k, problem.v))
    tile, step, warps, stages = WIDE_BACKWARD[dq.element_size()]
    group, key_tiles, options = heads // kv_heads, cdiv(keys, tile), {"num_warps": warps, "num_stages": stages}
    row_tiles = _row_tiles(dq, group, key_tiles, tile)
    p, ds = dq.new_empty(2, row_tiles, group, key_tiles, tile, tile)
    spans, of_keys = (problem.lo, problem.hi), queries_of_keys(problem.lo, problem.hi, key_tiles * tile)
    delta = torch.empty_like(lse)
    _delta[cdiv(tokens, DELTA_ROWS.value), heads](
        out, *do, d_lse, delta, tokens, value_dim, next_power_of_2(value_dim), enable_fp_fusion=True
    )
    weights_of = *q, *k, *v, *do, *modifier_arguments(problem), lse, delta, *spans, p, ds, problem.scale

    for kv_head in range(kv_heads):
        dk_sum, dv_sum = lse.new_zeros(keys, dim), lse.new_zeros(keys, value_dim)
        for first in range(0, tokens, row_tiles * tile):
            tiles, panel = min(row_tiles, cdiv(tokens - first, tile)), (first, kv_head, tokens, keys, group, tile, step)
            _write_weights[tiles * group, SPLITS](
                *weights_of, *panel, dim, value_dim, problem.softcap, enable_fp_fusion=True, **options
            )
            _query_gradient[cdiv(dim, tile), tiles * group](
                ds, *k, *spans, dq, problem.scale, *panel, heads, dim, **options
            )
            for weights, factor, total in ((ds, q, dk_sum), (p, do, dv_sum)):
                width = total.shape[1]
                _add_key_gradient[(key_tiles * cdiv(width, tile),)](
                    weights, *factor, *of_keys, total, tiles, *panel, width, **options
                )
        dk[:, kv_head], dv[:, kv_head] = dk_sum.mul_(problem.scale), dv_sum
    return dq, dk, dv


def _row_tiles(q: Tensor, group: int, key_tiles: int, tile: int) -> int:
    """Return how many tiles of queries a panel has, for each query head of one KV head."""
    tile_bytes = 2 * group * key_tiles * tile * tile * q.element_size()
    fitting = max(2 * q.nbytes, SMALL_SCRATCH) // tile_bytes
    return max(min(PANEL_ROWS // (group * tile), fitting, cdiv(len(q), tile)), 1)


@triton.jit(do_not_specialize=["tokens"])
def _delta(
    out_ptr: tl.tensor, do_ptr: tl.tensor, do_stride: tl.int64, do_head_stride: tl.int64, d_lse_ptr: tl.tensor,
    delta_ptr: tl.tensor, tokens: tl.int32, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Write each row's sum of out * d_out, less its d_lse."""
    first, head, heads = tl.program_id(0) * DELTA_ROWS, tl.program_id(1), tl.num_programs(1)
    out = load_tile(out_ptr + head * DIM, heads * DIM, first, tokens, DELTA_ROWS, DIM, BLOCK_DIM, True)
    do = load_tile(do_ptr + head * do_head_stride, do_stride, first, tokens, DELTA_ROWS, DIM, BLOCK_DIM, True)
    rows = first + tl.arange(0, DELTA_ROWS)
    delta = tl.sum(out.to(tl.float32) * do.to(tl.float32), 1)
    if d_lse_ptr is not None:
        delta -= tl.load(d_lse_ptr + head * tokens + rows, rows < tokens, 0.0)
    tl.store(delta_ptr + head * tokens + rows, delta, rows < tokens)


@triton.jit
def _load_part(
    head_ptr: tl.tensor, stride: tl.tensor, first: tl.tensor, count: tl.tensor, first_dim: tl.tensor,
    ROWS: tl.constexpr, DIMS: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load ROWS rows and DIMS dims of one head, with zeros past row `count` and past DIM."""
    rows, dims = first + tl.arange(0, ROWS)[:, None], first_dim + tl.arange(0, DIMS)[None, :]
    inside = rows < count
    if DIM % DIMS:
        inside = inside & (dims < DIM)
    return tl.load(head_ptr + rows.to(tl.int64) * stride + dims, inside, 0.0)


@triton.jit
def _scratch_tile(row_tile: tl.tensor, key_tile: tl.tensor, keys: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return a tile's offset in the scratch buffer. `row_tile` counts the panel's heads fastest."""
    return (tl.cast(row_tile, tl.int64) * tl.cdiv(keys, TILE) + key_tile) * (TILE * TILE)


@triton.jit
def _key_tiles_seen(
    lo_ptr: tl.tensor, hi_ptr: tl.tensor, first: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr
) -> tuple:
    """Return the range of key tiles that a tile of queries has in the scratch buffer."""
    return tl.load(lo_ptr + first) // TILE, tl.cdiv(tl.load(hi_ptr + tl.minimum(first + TILE, tokens) - 1), TILE)


@triton.jit
def _inner_products(
    rows_ptr: tl.tensor, rows_stride: tl.tensor, first: tl.tensor, tokens: tl.tensor,
    columns_ptr: tl.tensor, columns_stride: tl.tensor, key: tl.tensor, keys: tl.tensor,
    TILE: tl.constexpr, STEP: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros([TILE, TILE], tl.float32)
    for dim in range(0, DIM, STEP):
        rows = _load_part(rows_ptr, rows_stride, first, tokens, dim, TILE, STEP, DIM)
        columns = _load_part(columns_ptr, columns_stride, key, keys, dim, TILE, STEP, DIM)
        total = product(rows, tl.trans(columns), total)
    return total


@cached_jit(do_not_specialize=["dropped", *_SIZES])
def _write_weights(
    q_ptr: tl.tensor, q_stride: tl.int64, q_head_stride: tl.int64,
    k_ptr: tl.tensor, k_stride: tl.int64, k_head_stride: tl.int64,
    v_ptr: tl.tensor, v_stride: tl.int64, v_head_stride: tl.int64,
    do_ptr: tl.tensor, do_stride: tl.int64, do_head_stride: tl.int64,
    seed_ptr: tl.tensor, dropped: tl.int32, slopes_ptr: tl.tensor, diagonal_ptr: tl.tensor, lse_ptr: tl.tensor,
    delta_ptr: tl.tensor, lo_ptr: tl.tensor, hi_ptr: tl.tensor, p_ptr: tl.tensor, ds_ptr: tl.tensor, scale: tl.float32,
    first_query: tl.int32, kv_head: tl.int32, tokens: tl.int32, keys: tl.int32, GROUP: tl.constexpr, TILE: tl.constexpr,
    STEP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, SOFTCAP: tl.constexpr,
) -> None:  # fmt: skip
    row_tile = tl.program_id(0)
    first, head = first_query + row_tile // GROUP * TILE, kv_head * GROUP + row_tile % GROUP
    rows = first + tl.arange(0, TILE)
    lo, hi = tl.load(lo_ptr + rows, rows < tokens, 0), tl.load(hi_ptr + rows, rows < tokens, 0)
    lse = backward_lse(tl.load(lse_ptr + head * tokens + rows, rows < tokens, -float("inf")))
    delta = tl.load(delta_ptr + head * tokens + rows, rows < tokens, 0.0)
    q_ptr, do_ptr = q_ptr + head * q_head_stride, do_ptr + head * do_head_stride
    k_ptr, v_ptr = k_ptr + kv_head * k_head_stride, v_ptr + kv_head * v_head_stride
    within = tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)[None, :]

    start, stop = _key_tiles_seen(lo_ptr, hi_ptr, first, tokens, TILE)
    for key_tile in range(start + tl.program_id(1), stop, tl.num_programs(1)):
        key, offset = key_tile * TILE, _scratch_tile(row_tile, key_tile, keys, TILE)
        columns = key + tl.arange(0, TILE)[None, :]
        scores = _inner_products(q_ptr, q_stride, first, tokens, k_ptr, k_stride, key, keys, TILE, STEP, DIM)
        scores, slope = capped(scores, scale, SOFTCAP)
        scores = with_bias(scores, slopes_ptr, diagonal_ptr, head, rows[:, None], columns, tokens, scale, SOFTCAP)
        scores = tl.where(visible(lo, hi, key, TILE), scores, -float("inf"))
        weights = tl.exp2(in_base_2(scores, scale, SOFTCAP) - lse[:, None])
        factors = dropout_factors(seed_ptr, dropped, head, rows[:, None], columns)
        tl.store(p_ptr + offset + within, (weights * factors).to(p_ptr.dtype.element_ty))
        weights *= slope
        d_weights = _inner_products(do_ptr, do_stride, first, tokens, v_ptr, v_stride, key, keys, TILE, STEP, VALUE_DIM)
        d_scores = weights * (d_weights * factors - delta[:, None])
        tl.store(ds_ptr + offset + within, d_scores.to(ds_ptr.dtype.element_ty))


@cached_jit(do_not_specialize=_SIZES)
def _query_gradient(
    ds_ptr: tl.tensor, k_ptr: tl.tensor, k_stride: tl.int64, k_head_stride: tl.int64, lo_ptr: tl.tensor,
    hi_ptr: tl.tensor, dq_ptr: tl.tensor, scale: tl.float32, first_query: tl.int32, kv_head: tl.int32, tokens: tl.int32,
    keys: tl.int32, GROUP: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile of dQ = dS @ K."""
    first_dim, row_tile = tl.program_id(0) * TILE, tl.program_id(1)
    first, head = first_query + row_tile // GROUP * TILE, kv_head * GROUP + row_tile % GROUP
    within = tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, STEP)[None, :]
    STEPS: tl.constexpr = TILE // STEP
    start, stop = _key_tiles_seen(lo_ptr, hi_ptr, first, tokens, TILE)
    dq = tl.zeros([TILE, TILE], tl.float32)
    for step in range(start * STEPS, stop * STEPS):
        ds = tl.load(ds_ptr + _scratch_tile(row_tile, step // STEPS, keys, TILE) + step % STEPS * STEP + within)
        k = _load_part(k_ptr + kv_head * k_head_stride, k_stride, step * STEP, keys, first_dim, STEP, TILE, DIM)
        dq = product(ds, k, dq)
    rows, dims = first + tl.arange(0, TILE)[:, None], first_dim + tl.arange(0, TILE)[None, :]
    pointers = dq_ptr + (rows.to(tl.int64) * HEADS + head) * DIM + dims
    tl.store(pointers, (dq * scale).to(dq_ptr.dtype.element_ty), (rows < tokens) & (dims < DIM))


@cached_jit(do_not_specialize=["row_tiles", *_SIZES])
def _add_key_gradient(
    weights_ptr: tl.tensor, x_ptr: tl.tensor, x_stride: tl.int64, x_head_stride: tl.int64, q_lo_ptr: tl.tensor,
    q_hi_ptr: tl.tensor, total_ptr: tl.tensor, row_tiles: tl.int32, first_query: tl.int32, kv_head: tl.int32,
    tokens: tl.int32, keys: tl.int32, GROUP: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Add the panel's share of one tile of dK = dS.T @ Q, or of dV = P.T @ dO, to its sum."""
    PARTS: tl.constexpr = (DIM + TILE - 1) // TILE
    STEPS: tl.constexpr = TILE // STEP
    key_tile, first_dim = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * TILE
    # These are the tiles of queries for which `_key_tiles_seen` includes this one. No other is written.
    q_lo, q_hi = tl.load(q_lo_ptr + key_tile * TILE), tl.load(q_hi_ptr + key_tile * TILE + TILE - 1)
    start = tl.maximum(q_lo - first_query, 0) // TILE
    stop = tl.minimum(tl.cdiv(tl.maximum(q_hi - first_query, 0), TILE), row_tiles)
    if (start < stop) & (q_lo < tokens):
        within = tl.arange(0, STEP)[:, None] * TILE + tl.arange(0, TILE)[None, :]
        total = tl.zeros([TILE, TILE], tl.float32)
        for step in range(start * GROUP * STEPS, stop * GROUP * STEPS):
            row_tile, row = step // STEPS, step % STEPS * STEP
            weights = tl.load(weights_ptr + _scratch_tile(row_tile, key_tile, keys, TILE) + row * TILE + within)
            head_ptr = x_ptr + (kv_head * GROUP + row_tile % GROUP) * x_head_stride
            first = first_query + row_tile // GROUP * TILE + row
            x = _load_part(head_ptr, x_stride, first, tokens, first_dim, STEP, TILE, DIM)
            total = product(tl.trans(weights), x, total)
        own, dims = key_tile * TILE + tl.arange(0, TILE)[:, None], first_dim + tl.arange(0, TILE)[None, :]
        pointers, inside = total_ptr + own.to(tl.int64) * DIM + dims, (own < keys) & (dims < DIM)
        tl.store(pointers, tl.load(pointers, inside, 0.0) + total, inside)
