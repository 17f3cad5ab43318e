"""RoPE. The result is laid out tokens first, as attention wants it, whatever the input's strides."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.launch import cached_jit
from longctx_kernels.runtime import launching_on, next_power_of_2


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotated(x, cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return rotated(d_out, cos, sin, transposed=True), None, None


def rotated(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool = False) -> Tensor:
    """Return x rotated by the angles, or with `transposed` the gradient of that."""
    batch, heads, tokens, dim = x.shape
    width = cos.shape[2]
    x = x if x.stride(3) == 1 else x.contiguous()
    out = x.new_empty(batch, tokens, heads, dim)
    with launching_on(x.device):
        _rotate[(batch * tokens,)](
            x, *x.stride()[:3], cos.contiguous(), sin.contiguous(), out, tokens, cos.shape[0] * tokens,
            heads, dim, width // 2, next_power_of_2(heads), next_power_of_2(width // 2),
            next_power_of_2(dim), transposed, num_warps=4 if heads * dim <= 4096 else 16, enable_fp_fusion=True,
        )  # fmt: skip
    return out.transpose(1, 2)


@cached_jit(do_not_specialize=["tokens", "angle_rows"])
def _rotate(
    x_ptr: tl.tensor, batch_stride: tl.int64, head_stride: tl.int64, token_stride: tl.int64,
    cos_ptr: tl.tensor, sin_ptr: tl.tensor, out_ptr: tl.tensor, tokens: tl.int32, angle_rows: tl.int32,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
    BLOCK_DIM: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    heads, dims = tl.arange(0, BLOCK_HEADS)[:, None].to(tl.int64), tl.arange(0, BLOCK_HALF)[None, :]
    inside = (heads < HEADS) & (dims < HALF)
    x_ptr += (row // tokens).to(tl.int64) * batch_stride + (row % tokens).to(tl.int64) * token_stride
    first, second = _halves(x_ptr + heads * head_stride + dims, inside, HALF)
    angles = (row % angle_rows).to(tl.int64) * (2 * HALF) + dims
    first_cos, second_cos = _halves(cos_ptr + angles, dims < HALF, HALF)
    first_sin, second_sin = _halves(sin_ptr + angles, dims < HALF, HALF)
    if TRANSPOSED:
        first_sin, second_sin = -second_sin, -first_sin
    out_ptr += (row.to(tl.int64) * HEADS + heads) * DIM
    if 2 * HALF < DIM:  # partial RoPE: the other dims pass through
        others = tl.arange(0, BLOCK_DIM)[None, :]
        passing = (heads < HEADS) & (others >= 2 * HALF) & (others < DIM)
        tl.store(out_ptr + others, tl.load(x_ptr + heads * head_stride + others, passing), passing)
    tl.store(out_ptr + dims, first * first_cos - second * first_sin, inside)
    tl.store(out_ptr + dims + HALF, second * second_cos + first * second_sin, inside)


@triton.jit
def _halves(pointers: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple:
    return tl.load(pointers, inside, 0.0).to(tl.float32), tl.load(pointers + HALF, inside, 0.0).to(tl.float32)
