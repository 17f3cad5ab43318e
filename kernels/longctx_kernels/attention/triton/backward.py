"""Backward in two kernels, one that owns queries and one that owns keys, so that no sum needs atomics."""

import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.spans import queries_of_keys
from longctx_kernels.attention.sparse.bits import (
    Bits,
    bits_of_keys,
    bits_of_queries,
    hide_unselected,
    words_of_keys,
    words_of_queries,
)
from longctx_kernels.attention.tiling import backward_lse, blocks_seen, query_tile
from longctx_kernels.attention.triton.modifiers import dropout_factors, modifier_arguments, with_bias
from longctx_kernels.attention.triton.settings import BACKWARD, launch_settings
from longctx_kernels.attention.triton.tiles import (
    in_base_2,
    load_tile,
    product,
    scores_and_slope,
    store_tile,
    strided,
    visible,
)
from longctx_kernels.attention.triton.wide_backward import wide_backward
from longctx_kernels.runtime import cdiv

PADDING = tl.constexpr(128)  # of a head's rows between the kernels, so that the second loads them in aligned pieces


def backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, lo, hi, scale = problem.q, problem.k, problem.v, problem.lo, problem.hi, problem.scale
    if max(k.shape[2], v.shape[2]) > 256:
        return wide_backward(problem, out, lse, d_out, d_lse)
    tokens, (keys, kv_heads, _) = len(q), k.shape
    dq, dk, dv = (t.new_empty(t.shape) for t in (q, k, v))
    row_stats = lse.new_zeros(2, len(lse), cdiv(tokens, PADDING.value) * PADDING.value)
    inputs = *strided(q), *strided(k), *strided(v), *strided(d_out), *modifier_arguments(problem)
    shared = *inputs, *row_stats, scale, tokens, keys
    settings = launch_settings(BACKWARD, problem)
    query_tiles, key_tiles = (cdiv(count, settings["OWNED"]) for count in (tokens, keys))
    q_lo, q_hi = queries_of_keys(lo, hi, key_tiles * settings["OWNED"])
    _query_gradient[query_tiles * settings["GROUP"], kv_heads](
        *shared, lo, hi, out, lse, d_lse, dq, bits_of_queries(problem), **settings
    )
    _key_value_gradients[key_tiles, kv_heads](*shared, q_lo, q_hi, dk, dv, bits_of_keys(problem), **settings)
    return dq, dk, dv


@triton.jit(do_not_specialize=["dropped", "tokens", "keys"])
def _query_gradient(
    q_ptr: tl.tensor, q_stride: tl.int64, q_head_stride: tl.int64,
    k_ptr: tl.tensor, k_stride: tl.int64, k_head_stride: tl.int64,
    v_ptr: tl.tensor, v_stride: tl.int64, v_head_stride: tl.int64,
    do_ptr: tl.tensor, do_stride: tl.int64, do_head_stride: tl.int64,
    seed_ptr: tl.tensor, dropped: tl.int32, slopes_ptr: tl.tensor, diagonal_ptr: tl.tensor,
    lse_2_ptr: tl.tensor, delta_ptr: tl.tensor, scale: tl.float32, tokens: tl.int32, keys: tl.int32,
    lo_ptr: tl.tensor, hi_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor, d_lse_ptr: tl.tensor,
    dq_ptr: tl.tensor, bits: Bits,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr, SOFTCAP: tl.constexpr, OWNED: tl.constexpr, WALKED: tl.constexpr,
) -> None:  # fmt: skip
    """Write dQ, and for the other kernel each row's LSE in base 2 and its delta, the sum of out * d_out."""
    first, head, kv_head = query_tile(OWNED, GROUP)
    heads = tl.num_programs(1) * GROUP
    rows = first + tl.arange(0, OWNED)
    lo, hi = tl.load(lo_ptr + rows, rows < tokens, 0), tl.load(hi_ptr + rows, rows < tokens, 0)
    bounds = blocks_seen(lo_ptr, hi_ptr, first, tl.minimum(first + OWNED, tokens) - 1, WALKED)
    q = load_tile(q_ptr + head * q_head_stride, q_stride, first, tokens, OWNED, DIM, BLOCK_DIM, True)
    do = load_tile(do_ptr + head * do_head_stride, do_stride, first, tokens, OWNED, VALUE_DIM, BLOCK_VALUE_DIM, True)
    out_ptr += head * VALUE_DIM
    out = load_tile(out_ptr, heads * VALUE_DIM, first, tokens, OWNED, VALUE_DIM, BLOCK_VALUE_DIM, True)
    k_ptr += kv_head * k_head_stride
    v_ptr += kv_head * v_head_stride

    row_stats = head * tokens + rows
    lse = backward_lse(tl.load(lse_ptr + row_stats, rows < tokens, -float("inf")))
    delta = tl.sum(out.to(tl.float32) * do.to(tl.float32), 1)
    if d_lse_ptr is not None:
        delta -= tl.load(d_lse_ptr + row_stats, rows < tokens, 0.0)
    padded_rows = head * tl.cdiv(tokens, PADDING) * PADDING + rows
    tl.store(lse_2_ptr + padded_rows, lse)
    tl.store(delta_ptr + padded_rows, delta)

    dq = tl.zeros([OWNED, BLOCK_DIM], tl.float32)
    for part in tl.static_range(3):  # the middle part needs no mask
        for block in range(bounds[part], bounds[part + 1]):
            key = block * WALKED
            k = load_tile(k_ptr, k_stride, key, keys, WALKED, DIM, BLOCK_DIM, part != 1)
            v = load_tile(v_ptr, v_stride, key, keys, WALKED, VALUE_DIM, BLOCK_VALUE_DIM, part != 1)
            columns = key + tl.arange(0, WALKED)[None, :]
            scores, slope = scores_and_slope(q, k, scale, SOFTCAP)
            scores = with_bias(scores, slopes_ptr, diagonal_ptr, head, rows[:, None], columns, tokens, scale, SOFTCAP)
            if part != 1:
                scores = tl.where(visible(lo, hi, key, WALKED), scores, -float("inf"))
            if bits is not None:
                words = words_of_queries(bits, rows, key, WALKED)
                scores = hide_unselected(scores, words, tl.arange(0, WALKED)[None, :], -float("inf"))
            weights = tl.exp2(in_base_2(scores, scale, SOFTCAP) - lse[:, None])
            d_weights = product(do, tl.trans(v)) * dropout_factors(seed_ptr, dropped, head, rows[:, None], columns)
            dq = product(weights * (d_weights - delta[:, None]) * slope, k, dq)
    store_tile(dq_ptr, dq * scale, first, tokens, head, heads, DIM)


@triton.jit(do_not_specialize=["dropped", "tokens", "keys"])
def _key_value_gradients(
    q_ptr: tl.tensor, q_stride: tl.int64, q_head_stride: tl.int64,
    k_ptr: tl.tensor, k_stride: tl.int64, k_head_stride: tl.int64,
    v_ptr: tl.tensor, v_stride: tl.int64, v_head_stride: tl.int64,
    do_ptr: tl.tensor, do_stride: tl.int64, do_head_stride: tl.int64,
    seed_ptr: tl.tensor, dropped: tl.int32, slopes_ptr: tl.tensor, diagonal_ptr: tl.tensor,
    lse_2_ptr: tl.tensor, delta_ptr: tl.tensor, scale: tl.float32, tokens: tl.int32, keys: tl.int32,
    q_lo_ptr: tl.tensor, q_hi_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor, bits: Bits,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr, SOFTCAP: tl.constexpr, OWNED: tl.constexpr, WALKED: tl.constexpr,
) -> None:  # fmt: skip
    """Write dK and dV. Scores are transposed, keys by queries, so that they feed both products as they are."""
    first, kv_head = tl.program_id(0) * OWNED, tl.program_id(1)
    q_lo, q_hi = tl.load(q_lo_ptr + first + tl.arange(0, OWNED)), tl.load(q_hi_ptr + first + tl.arange(0, OWNED))
    bounds = blocks_seen(q_lo_ptr, q_hi_ptr, first, first + OWNED - 1, WALKED)
    k = load_tile(k_ptr + kv_head * k_head_stride, k_stride, first, keys, OWNED, DIM, BLOCK_DIM, True)
    v = load_tile(v_ptr + kv_head * v_head_stride, v_stride, first, keys, OWNED, VALUE_DIM, BLOCK_VALUE_DIM, True)

    dk = tl.zeros([OWNED, BLOCK_DIM], tl.float32)
    dv = tl.zeros([OWNED, BLOCK_VALUE_DIM], tl.float32)
    for part in tl.static_range(3):  # the middle part needs no mask
        for step in range(bounds[part] * GROUP, bounds[part + 1] * GROUP):
            row, head = step // GROUP * WALKED, kv_head * GROUP + step % GROUP
            q_head, do_head = q_ptr + head * q_head_stride, do_ptr + head * do_head_stride
            q = load_tile(q_head, q_stride, row, tokens, WALKED, DIM, BLOCK_DIM, part != 1)
            do = load_tile(do_head, do_stride, row, tokens, WALKED, VALUE_DIM, BLOCK_VALUE_DIM, part != 1)
            padded_rows = head * tl.cdiv(tokens, PADDING) * PADDING + row + tl.arange(0, WALKED)
            lse, delta = tl.load(lse_2_ptr + padded_rows), tl.load(delta_ptr + padded_rows)
            queries, owned = row + tl.arange(0, WALKED)[None, :], first + tl.arange(0, OWNED)[:, None]
            scores, slope = scores_and_slope(k, q, scale, SOFTCAP)
            scores = with_bias(scores, slopes_ptr, diagonal_ptr, head, queries, owned, tokens, scale, SOFTCAP)
            if part != 1:
                scores = tl.where(visible(q_lo, q_hi, row, WALKED), scores, -float("inf"))
            if bits is not None:
                words = words_of_keys(bits, first + tl.arange(0, OWNED), row, WALKED)
                scores = hide_unselected(scores, words, tl.arange(0, WALKED)[None, :], -float("inf"))
            weights = tl.exp2(in_base_2(scores, scale, SOFTCAP) - lse[None, :])
            factors = dropout_factors(seed_ptr, dropped, head, queries, owned)
            dv = product(weights * factors, do, dv)
            dk = product(weights * (product(v, tl.trans(do)) * factors - delta[None, :]) * slope, q, dk)
    store_tile(dk_ptr, dk * scale, first, keys, kv_head, tl.num_programs(1), DIM)
    store_tile(dv_ptr, dv, first, keys, kv_head, tl.num_programs(1), VALUE_DIM)
