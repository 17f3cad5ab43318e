"""Forward: a program owns a tile of one head's queries, and walks their keys with an online softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.sparse.bits import Bits, bits_of_queries, hide_unselected, words_of_queries
from longctx_kernels.attention.tiling import LN_2, LOWEST, blocks_seen, query_tile
from longctx_kernels.attention.triton.modifiers import dropout_factors, modifier_arguments, with_bias
from longctx_kernels.attention.triton.settings import FORWARD, launch_settings
from longctx_kernels.attention.triton.tiles import (
    in_base_2,
    load_tile,
    product,
    scores_and_slope,
    store_tile,
    strided,
    visible,
)
from longctx_kernels.runtime import cdiv


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    q, k, v, lo, hi, scale = problem.q, problem.k, problem.v, problem.lo, problem.hi, problem.scale
    tokens, heads, _ = q.shape
    out = q.new_empty(tokens, heads, v.shape[2])
    lse = q.new_empty(heads, tokens, dtype=torch.float32)
    settings = launch_settings(FORWARD, problem)
    grid = (cdiv(tokens, settings["OWNED"]) * settings["GROUP"], k.shape[1])
    inputs = *strided(q), *strided(k), *strided(v), *modifier_arguments(problem)
    _forward[grid](*inputs, out, lse, lo, hi, bits_of_queries(problem), scale, tokens, len(k), **settings)
    return out, lse


@triton.jit(do_not_specialize=["dropped", "tokens", "keys"])
def _forward(
    q_ptr: tl.tensor, q_stride: tl.int64, q_head_stride: tl.int64,
    k_ptr: tl.tensor, k_stride: tl.int64, k_head_stride: tl.int64,
    v_ptr: tl.tensor, v_stride: tl.int64, v_head_stride: tl.int64,
    seed_ptr: tl.tensor, dropped: tl.int32, slopes_ptr: tl.tensor, diagonal_ptr: tl.tensor,
    out_ptr: tl.tensor, lse_ptr: tl.tensor, lo_ptr: tl.tensor, hi_ptr: tl.tensor, bits: Bits,
    scale: tl.float32, tokens: tl.int32, keys: tl.int32,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr, SOFTCAP: tl.constexpr, OWNED: tl.constexpr, WALKED: tl.constexpr,
) -> None:  # fmt: skip
    first, head, kv_head = query_tile(OWNED, GROUP)
    rows = first + tl.arange(0, OWNED)
    lo, hi = tl.load(lo_ptr + rows, rows < tokens, 0), tl.load(hi_ptr + rows, rows < tokens, 0)
    bounds = blocks_seen(lo_ptr, hi_ptr, first, tl.minimum(first + OWNED, tokens) - 1, WALKED)
    q = load_tile(q_ptr + head * q_head_stride, q_stride, first, tokens, OWNED, DIM, BLOCK_DIM, True)
    k_ptr += kv_head * k_head_stride
    v_ptr += kv_head * v_head_stride

    top = tl.full([OWNED], LOWEST, tl.float32)
    total = tl.zeros([OWNED], tl.float32)
    out = tl.zeros([OWNED, BLOCK_VALUE_DIM], tl.float32)
    for part in tl.static_range(3):  # the middle part needs no mask
        for block in range(bounds[part], bounds[part + 1]):
            key = block * WALKED
            k = load_tile(k_ptr, k_stride, key, keys, WALKED, DIM, BLOCK_DIM, part != 1)
            v = load_tile(v_ptr, v_stride, key, keys, WALKED, VALUE_DIM, BLOCK_VALUE_DIM, part != 1)
            columns = key + tl.arange(0, WALKED)[None, :]
            scores = scores_and_slope(q, k, scale, SOFTCAP)[0]
            scores = with_bias(scores, slopes_ptr, diagonal_ptr, head, rows[:, None], columns, tokens, scale, SOFTCAP)
            if part != 1:
                scores = tl.where(visible(lo, hi, key, WALKED), scores, -float("inf"))
            if bits is not None:
                words = words_of_queries(bits, rows, key, WALKED)
                scores = hide_unselected(scores, words, tl.arange(0, WALKED)[None, :], -float("inf"))
            new_top = tl.maximum(top, in_base_2(tl.max(scores, 1), scale, SOFTCAP))
            weights, decay = tl.exp2(in_base_2(scores, scale, SOFTCAP) - new_top[:, None]), tl.exp2(top - new_top)
            total = total * decay + tl.sum(weights, 1)
            weights *= dropout_factors(seed_ptr, dropped, head, rows[:, None], columns)
            out = product(weights, v, out * decay[:, None])
            top = new_top

    out /= tl.where(total == 0, 1.0, total)[:, None]
    store_tile(out_ptr, out, first, tokens, head, tl.num_programs(1) * GROUP, VALUE_DIM)
    tl.store(lse_ptr + head * tokens + rows, (top + tl.log2(total)) * LN_2, rows < tokens)
