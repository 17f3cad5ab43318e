"""A router's top-k. PyTorch's takes a block of threads and a radix select for each token's few scores."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.runtime import cdiv, launching_on, next_power_of_2

_ELEMENTS = 1024  # of a program
_LOWEST, _HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


class TopK(torch.autograd.Function):
    """`torch.topk` over the rows of a contiguous matrix. As there, NaN is largest, and of equal scores the first."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        (tokens, width), block_width = scores.shape, next_power_of_2(scores.shape[1])
        values, indices = scores.new_empty(tokens, k), scores.new_zeros(tokens, k, dtype=torch.int64)
        rows = max(_ELEMENTS // block_width, 1)
        with launching_on(scores.device):
            _top_k[(cdiv(tokens, rows),)](
                scores, values, indices, tokens, width, k, rows, block_width, next_power_of_2(k), num_warps=2,
                enable_fp_fusion=True,
            )  # fmt: skip
        ctx.save_for_backward(indices)
        ctx.shape = scores.shape
        return values, indices

    @staticmethod
    def backward(ctx: Any, d_values: Tensor, _: Tensor) -> tuple[Tensor, None]:
        (indices,) = ctx.saved_tensors
        return d_values.new_zeros(ctx.shape).scatter_(1, indices, d_values), None


@triton.jit(do_not_specialize=["tokens"])
def _top_k(
    scores_ptr: tl.tensor, values_ptr: tl.tensor, indices_ptr: tl.tensor, tokens: tl.int32, WIDTH: tl.constexpr,
    K: tl.constexpr, ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, places = tl.arange(0, BLOCK_WIDTH)[None, :], tl.arange(0, BLOCK_K)[None, :]
    scores = tl.load(scores_ptr + rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH), 0.0).to(tl.float32)
    # Integers in the order of the scores leave a value below -inf, for the columns that are taken.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(scores != scores, _HIGHEST, tl.where(bits < 0, bits ^ _HIGHEST, bits))
    keys = tl.where(columns < WIDTH, keys, _LOWEST)
    indices = tl.zeros([ROWS, BLOCK_K], tl.int32)
    for place in range(K):
        best = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), columns, BLOCK_WIDTH), 1, keep_dims=True)
        keys = tl.where(columns == best, _LOWEST, keys)
        indices = tl.where(places == place, best, indices)
    inside = (rows < tokens) & (places < K)
    tl.store(indices_ptr + rows * K + places, indices, inside)
    tl.store(values_ptr + rows * K + places, tl.load(scores_ptr + rows * WIDTH + indices, inside), inside)
