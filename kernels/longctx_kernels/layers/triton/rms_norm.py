"""RMSNorm over the rows of a contiguous tensor, which can also add its result to a residual and scale their sum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.launch import cached_jit
from longctx_kernels.runtime import cdiv, launching_on, next_power_of_2

TILES_PER_SUM = 16  # a backward program sums the weight's gradient over this many tiles


def normalised(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, residual: Tensor | None, scalar: Tensor | None
) -> Tensor:
    """Return `(residual + norm(x) * (offset + weight)) * scalar`, leaving out what is None. All are contiguous."""
    out, (tiles, *arguments) = torch.empty_like(x), _tiles_and_arguments(x, eps, offset)
    with launching_on(x.device):
        _rms_norm[(tiles,)](x, weight, residual, scalar, out, *arguments, num_warps=8, enable_fp_fusion=True)
    return out


def _tiles_and_arguments(x: Tensor, eps: float, offset: float) -> tuple[int, int, float, float, int, int, int]:
    width = x.shape[-1]
    block = next_power_of_2(width)
    rows, tile_rows = x.numel() // width, max(4096 // block, 1)
    return cdiv(rows, tile_rows), rows, eps, offset, width, block, tile_rows


class RMSNorm(torch.autograd.Function):
    """`normalised`, with gradients for all but `scalar`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, offset: float, residual: Tensor | None,
        scalar: Tensor | None,
    ) -> Tensor:  # fmt: skip
        ctx.tiles, *ctx.arguments = _tiles_and_arguments(x, eps, offset)
        ctx.save_for_backward(x, weight, scalar)
        return normalised(x, weight, eps, offset, residual, scalar)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scalar = ctx.saved_tensors
        _, weight_trains, _, _, has_residual, _ = ctx.needs_input_grad
        steps = TILES_PER_SUM if weight_trains else 1
        programs = cdiv(ctx.tiles, steps)
        d_out, dx = d_out.contiguous(), torch.empty_like(x)
        d_sum = torch.empty_like(x) if has_residual and scalar is not None else None
        sums = x.new_empty(programs, x.shape[-1], dtype=torch.float32) if weight_trains else None
        with launching_on(x.device):
            _rms_norm_gradients[(programs,)](
                x, weight, scalar, d_out, dx, d_sum, sums, *ctx.arguments, steps, num_warps=8, enable_fp_fusion=True
            )
        d_weight = None if sums is None else sums.sum(0).to(weight.dtype)
        return dx, d_weight, None, None, d_out if has_residual and scalar is None else d_sum, None


@triton.jit
def _normalised_tile(
    x_ptr: tl.tensor, tile: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> tuple:  # fmt: skip
    row, column = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    offsets, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    inverse_rms = tl.where(row < rows, tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps), 0.0)
    return x * inverse_rms, inverse_rms, offsets, inside


@triton.jit
def _gain(weight_ptr: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    gain = 1.0
    if weight_ptr is not None:
        columns = tl.arange(0, BLOCK)
        gain = (offset + tl.load(weight_ptr + columns, columns < WIDTH, 0.0).to(tl.float32))[None, :]
    return gain


@cached_jit(do_not_specialize=["rows"])
def _rms_norm(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, residual_ptr: tl.tensor, scalar_ptr: tl.tensor, out_ptr: tl.tensor,
    rows: tl.int64, eps: tl.float32, offset: tl.float32, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    gain = _gain(weight_ptr, offset, WIDTH, BLOCK)
    normalised, _, offsets, inside = _normalised_tile(x_ptr, tl.program_id(0), rows, eps, WIDTH, BLOCK, ROWS)
    out = normalised * gain
    if residual_ptr is not None:
        out += tl.load(residual_ptr + offsets, inside, 0.0).to(tl.float32)
    if scalar_ptr is not None:
        out *= tl.load(scalar_ptr).to(tl.float32)
    tl.store(out_ptr + offsets, out, inside)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_gradients(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, scalar_ptr: tl.tensor, d_out_ptr: tl.tensor, dx_ptr: tl.tensor,
    d_sum_ptr: tl.tensor, sums_ptr: tl.tensor, rows: tl.int64, eps: tl.float32, offset: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    gain = _gain(weight_ptr, offset, WIDTH, BLOCK)
    d_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    for step in range(STEPS):
        tile = tl.program_id(0) * STEPS + step
        normalised, inverse_rms, offsets, inside = _normalised_tile(x_ptr, tile, rows, eps, WIDTH, BLOCK, ROWS)
        d_out = tl.load(d_out_ptr + offsets, inside, 0.0).to(tl.float32)
        if scalar_ptr is not None:
            d_out *= tl.load(scalar_ptr).to(tl.float32)
        if d_sum_ptr is not None:
            tl.store(d_sum_ptr + offsets, d_out, inside)
        d_normalised = d_out * gain
        along = tl.sum(d_normalised * normalised, 1)[:, None] / WIDTH
        tl.store(dx_ptr + offsets, (d_normalised - along * normalised) * inverse_rms, inside)
        d_weight += d_out * normalised
    if sums_ptr is not None:
        columns = tl.arange(0, BLOCK)
        tl.store(sums_ptr + tl.program_id(0).to(tl.int64) * WIDTH + columns, tl.sum(d_weight, 0), columns < WIDTH)
