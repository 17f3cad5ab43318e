"""An activation, alone or times a second input. The backward recomputes it, so only the inputs are kept."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.runtime import as_rows, cdiv, launching_on, next_power_of_2

TILE = 1024  # values for each program


class Gated(torch.autograd.Function):
    """Returns `activation(gate) * up`, or the activation alone if `up` is None."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        out = gate.new_empty(gate.shape)
        _launch(_gated, gate, up, activation, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape)
        _launch(_gated_gradients, gate, up, ctx.activation, d_out.contiguous(), d_gate, d_up)
        return d_gate, d_up, None


def _launch(kernel: Any, gate: Tensor, up: Tensor | None, activation: str, *contiguous: Tensor | None) -> None:
    width = gate.shape[-1]
    rows, block = gate.numel() // width, min(next_power_of_2(width), TILE)
    with launching_on(gate.device):
        kernel[(cdiv(rows, TILE // block) * cdiv(width, block),)](
            *as_rows(gate), *as_rows(up), *contiguous, rows, width, block, TILE // block, activation,
            enable_fp_fusion=True,
        )  # fmt: skip


@triton.jit
def activation_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple:
    if ACTIVATION == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    elif ACTIVATION == "sigmoid":
        value = tl.sigmoid(x)
        slope = value * (1.0 - value)
    else:  # both others are x * sigmoid(inner(x))
        if ACTIVATION == "silu":
            inner, inner_slope = x, 1.0
        else:
            inner = 1.5957691216057308 * (x + 0.044715 * x * x * x)
            inner_slope = 1.5957691216057308 * (1.0 + 3 * 0.044715 * x * x)
        opening = tl.sigmoid(inner)
        value, slope = x * opening, opening + x * opening * (1.0 - opening) * inner_slope
    return value, slope


@triton.jit
def _load_tile(
    gate_ptr: tl.tensor, gate_stride: tl.tensor, up_ptr: tl.tensor, up_stride: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> tuple:  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gate = tl.load(gate_ptr + row * gate_stride + column, inside, 0.0).to(tl.float32)
    up = 1.0
    if up_ptr is not None:
        up = tl.load(up_ptr + row * up_stride + column, inside, 0.0).to(tl.float32)
    return gate, up, row * WIDTH + column, inside


@triton.jit(do_not_specialize=["rows"])
def _gated(
    gate_ptr: tl.tensor, gate_stride: tl.int64, up_ptr: tl.tensor, up_stride: tl.int64, out_ptr: tl.tensor,
    rows: tl.int64, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    gate, up, offsets, inside = _load_tile(gate_ptr, gate_stride, up_ptr, up_stride, rows, WIDTH, BLOCK, ROWS)
    tl.store(out_ptr + offsets, activation_and_slope(gate, ACTIVATION)[0] * up, inside)


@triton.jit(do_not_specialize=["rows"])
def _gated_gradients(
    gate_ptr: tl.tensor, gate_stride: tl.int64, up_ptr: tl.tensor, up_stride: tl.int64,
    d_out_ptr: tl.tensor, d_gate_ptr: tl.tensor, d_up_ptr: tl.tensor,
    rows: tl.int64, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    gate, up, offsets, inside = _load_tile(gate_ptr, gate_stride, up_ptr, up_stride, rows, WIDTH, BLOCK, ROWS)
    d_out = tl.load(d_out_ptr + offsets, inside, 0.0).to(tl.float32)
    activation, slope = activation_and_slope(gate, ACTIVATION)
    tl.store(d_gate_ptr + offsets, d_out * up * slope, inside)
    if d_up_ptr is not None:
        tl.store(d_up_ptr + offsets, d_out * activation, inside)
