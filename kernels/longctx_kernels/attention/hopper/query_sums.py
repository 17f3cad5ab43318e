"""The passes before and after the backward kernel, over what it keeps for each block of 64 queries.

That is a float32 sum of dQ in the order of the kernel's registers, and each row's LSE and delta.
All three are [heads, blocks, ...], padded to whole blocks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.attention.hopper.tiles import DIM
from longctx_kernels.attention.tiling import backward_lse

QUERIES = tl.constexpr(64)


class QuerySums(NamedTuple):
    dq: Tensor
    lse: Tensor  # in base 2
    delta: Tensor  # each row's sum of out * d_out, less d_lse


def prepare(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> QuerySums:
    tokens, heads, dim = out.shape
    blocks = triton.cdiv(tokens, QUERIES.value)
    rows = heads * blocks * QUERIES.value
    sums = QuerySums(*(out.new_empty(shape, dtype=torch.float32) for shape in ((rows, dim), rows, rows)))
    _prepare[blocks, heads](out, d_out, *d_out.stride()[:2], lse, d_lse, *sums, tokens, enable_fp_fusion=True)
    return sums


def finish(sums: QuerySums, q: Tensor, scale: float) -> Tensor:
    tokens, heads, _ = q.shape
    dq = q.new_empty(q.shape)
    _finish[triton.cdiv(tokens, QUERIES.value), heads](sums.dq, dq, scale, tokens, enable_fp_fusion=True)
    return dq


@triton.jit(do_not_specialize=["tokens"])
def _prepare(
    out_ptr: tl.tensor, do_ptr: tl.tensor, do_stride: tl.int64, do_head_stride: tl.int64, lse_ptr: tl.tensor,
    d_lse_ptr: tl.tensor, dq_sum_ptr: tl.tensor, lse_sum_ptr: tl.tensor, delta_ptr: tl.tensor, tokens: tl.int32,
) -> None:  # fmt: skip
    head, dims = tl.program_id(1), tl.arange(0, DIM)[None, :]
    rows = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)).to(tl.int64)
    inside = rows < tokens
    out = tl.load(out_ptr + (rows[:, None] * tl.num_programs(1) + head) * DIM + dims, inside[:, None], 0.0)
    do = tl.load(do_ptr + rows[:, None] * do_stride + head * do_head_stride + dims, inside[:, None], 0.0)
    delta = tl.sum(out.to(tl.float32) * do.to(tl.float32), 1)
    if d_lse_ptr is not None:
        delta -= tl.load(d_lse_ptr + head * tokens + rows, inside, 0.0)
    padded_rows = head * tl.num_programs(0) * QUERIES + rows
    tl.store(delta_ptr + padded_rows, delta)
    tl.store(lse_sum_ptr + padded_rows, backward_lse(tl.load(lse_ptr + head * tokens + rows, inside, -float("inf"))))
    tl.store(dq_sum_ptr + padded_rows[:, None] * DIM + dims, 0.0)


@triton.jit(do_not_specialize=["tokens"])
def _finish(dq_sum_ptr: tl.tensor, dq_ptr: tl.tensor, scale: tl.float32, tokens: tl.int32) -> None:
    block, head = tl.program_id(0), tl.program_id(1)
    dq_sum_ptr += (head * tl.num_programs(0) + block).to(tl.int64) * (QUERIES * DIM)
    dq = tl.load(dq_sum_ptr + tl.arange(0, QUERIES * DIM))
    dq = dq.reshape(2, 4, 8, 8, 4, 2, 2).permute(1, 5, 3, 0, 2, 4, 6).reshape(QUERIES, DIM)  # undo register order
    rows = (block * QUERIES + tl.arange(0, QUERIES)).to(tl.int64)[:, None]
    tl.store(dq_ptr + (rows * tl.num_programs(1) + head) * DIM + tl.arange(0, DIM)[None, :], dq * scale, rows < tokens)
