"""The passes before and after the backward kernels.

`preprocess` computes each row's LSE and delta. Where the key kernel also adds dQ up, it zeroes a float32 sum, which
`postprocess` turns into dQ. All three are [heads, blocks, ...], padded to whole blocks of queries. The first two are in
`thread_order`, and the sum is in the order of the key kernel's registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longctx_kernels.attention.hopper.quantize import scales_of_head
from longctx_kernels.attention.hopper.tiles import accumulator_layout
from longctx_kernels.attention.tiling import backward_lse
from longctx_kernels.runtime import cdiv


class RowStats(NamedTuple):
    lse: Tensor  # in base 2
    minus_delta: Tensor  # d_lse, less each row's sum of out * d_out
    dq: Tensor | None  # [*, 128]


def block_queries(width: int) -> int:
    """Return the queries in a block: as many as leave their scores room in the key kernel's registers."""
    return 128 if width == 64 else 64


def preprocess(
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_out_scales: Tensor | None,
    d_lse: Tensor | None,
    width: int,
    sums_dq: bool,
) -> RowStats:
    """Return the row statistics, with a zeroed sum of dQ if `sums_dq`.

    `d_out` must be the tensor that dP is computed from, quantized or not, so that dP and delta cancel.
    """
    tokens, heads, dim = out.shape
    queries = block_queries(width)
    blocks = cdiv(tokens, queries)
    rows = heads * blocks * queries
    dq = lse.new_empty(rows * width // 128, 128) if sums_dq else None
    stats = RowStats(lse.new_empty(rows), lse.new_empty(rows), dq)
    _preprocess[(blocks * heads,)](
        out, d_out, *d_out.stride()[:2], d_out_scales, lse, d_lse, *stats, tokens, heads, dim, queries, width,
        num_warps=16 if width > 256 else 4, enable_fp_fusion=True,
    )  # fmt: skip
    return stats


def postprocess(dq_sum: Tensor, q: Tensor, scale: float, width: int) -> Tensor:
    """Return dQ in the shape and dtype of `q`, from its float32 sum."""
    tokens, heads, dim = q.shape
    dq, queries = q.new_empty(q.shape), block_queries(width)
    _postprocess[(cdiv(tokens, queries) * heads,)](
        dq_sum, dq, scale, tokens, heads, dim, queries, width, enable_fp_fusion=True
    )
    return dq


@triton.jit
def thread_order(row: tl.tensor) -> tl.tensor:
    """Return where a row's statistic is stored.

    Of every 16 queries, a thread of the key kernel has two pairs. Stored side by side, they take one load.
    """
    return (row & ~14) | ((row & 6) << 1) | ((row & 8) >> 2)


@gluon.jit
def load_columns(block: gl.shared_memory_descriptor) -> gl.tensor:
    """Load a block's LSE or delta as a row vector that broadcasts over an accumulator."""
    QUERIES: gl.constexpr = block.shape[0]
    values = block.load(_places_layout(QUERIES)).reshape([QUERIES // 16, 4, 2, 2]).permute([0, 2, 1, 3])
    COLUMNS: gl.constexpr = gl.SliceLayout(0, accumulator_layout(QUERIES))
    return gl.convert_layout(values.reshape([QUERIES]), COLUMNS, assert_trivial=True)[None, :]


@gluon.constexpr_function
def _places_layout(queries: int) -> gl.DistributedLinearLayout:
    registers = [[place] for place in (1, 2, 16, 32, 64) if place < queries]
    return gl.DistributedLinearLayout(registers, [[4], [8], [0], [0], [0]], [[0], [0]], [], [queries])


@triton.jit(do_not_specialize=["tokens", "heads"])
def _preprocess(
    out_ptr: tl.tensor, do_ptr: tl.tensor, do_stride: tl.int64, do_head_stride: tl.int64, do_scales_ptr: tl.tensor,
    lse_ptr: tl.tensor, d_lse_ptr: tl.tensor, lse_sum_ptr: tl.tensor, minus_delta_ptr: tl.tensor,
    dq_sum_ptr: tl.tensor, tokens: tl.int32, heads: tl.int32, DIM: tl.constexpr, QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    block, head, dims = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.arange(0, WIDTH)[None, :]
    rows = (block * QUERIES + tl.arange(0, QUERIES)).to(tl.int64)
    inside = (rows[:, None] < tokens) & (dims < DIM)
    out = tl.load(out_ptr + (rows[:, None] * heads + head) * DIM + dims, inside, 0.0)
    do = tl.load(do_ptr + tl.multiple_of(rows * do_stride + head * do_head_stride, 8)[:, None] + dims, inside, 0.0)
    minus_delta = -tl.sum(out.to(tl.float32) * do.to(tl.float32), 1)
    if do_scales_ptr is not None:
        minus_delta *= tl.load(scales_of_head(do_scales_ptr, head, tokens) + rows, rows < tokens, 0.0)
    if d_lse_ptr is not None:
        minus_delta += tl.load(d_lse_ptr + head * tokens + rows, rows < tokens, 0.0)
    padded_rows = head * tl.cdiv(tokens, QUERIES) * QUERIES + rows
    places = thread_order(padded_rows)
    tl.store(minus_delta_ptr + places, minus_delta)
    lse = tl.load(lse_ptr + head * tokens + rows, rows < tokens, -float("inf"))
    tl.store(lse_sum_ptr + places, backward_lse(lse))
    if dq_sum_ptr is not None:
        tl.store(dq_sum_ptr + padded_rows[:, None] * WIDTH + dims, 0.0)


@triton.jit(do_not_specialize=["tokens", "heads"])
def _postprocess(
    dq_sum_ptr: tl.tensor, dq_ptr: tl.tensor, scale: tl.float32, tokens: tl.int32, heads: tl.int32, DIM: tl.constexpr,
    QUERIES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    block, head, dims = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.arange(0, WIDTH)[None, :]
    dq_sum_ptr += (head * tl.cdiv(tokens, QUERIES) + block).to(tl.int64) * (QUERIES * WIDTH)
    dq = tl.load(dq_sum_ptr + tl.arange(0, QUERIES * WIDTH)).reshape(2, 4, 8, 8, 4, 2, 2)
    # Undo register order. The two warpgroups' parts lie one above the other, or side by side.
    dq = dq.permute(0, 1, 5, 3, 2, 4, 6) if WIDTH == 64 else dq.permute(1, 5, 3, 0, 2, 4, 6)
    rows = (block * QUERIES + tl.arange(0, QUERIES)).to(tl.int64)[:, None]
    pointers = dq_ptr + (rows * heads + head) * DIM + dims
    tl.store(pointers, dq.reshape(QUERIES, WIDTH) * scale, (rows < tokens) & (dims < DIM))
