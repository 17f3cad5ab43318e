"""SwiGLU and GeGLU. The backward recomputes the activation, so only the two inputs are kept."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.runtime import cdiv, launching_on

BLOCK = tl.constexpr(1024)


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, silu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.silu = silu
        out = gate.new_empty(gate.shape)
        _launch(_gated, gate, up, silu, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _launch(_gated_gradients, gate, up, ctx.silu, d_out.contiguous(), d_gate, d_up)
        return d_gate, d_up, None


def _launch(kernel: Any, gate: Tensor, up: Tensor, silu: bool, *contiguous: Tensor) -> None:
    width = gate.shape[-1]
    gate, up = ((t if t.stride(-1) == 1 else t.contiguous()).reshape(-1, width) for t in (gate, up))
    with launching_on(gate.device):
        kernel[(len(gate) * cdiv(width, BLOCK.value),)](
            gate, gate.stride(0), up, up.stride(0), *contiguous, width, silu, enable_fp_fusion=True
        )


@triton.jit
def _load_block(
    gate_ptr: tl.tensor, gate_stride: tl.tensor, up_ptr: tl.tensor, up_stride: tl.tensor, WIDTH: tl.constexpr
) -> tuple:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + row * gate_stride + columns, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + columns, columns < WIDTH, 0.0).to(tl.float32)
    return gate, up, row * WIDTH + columns, columns < WIDTH


@triton.jit
def _activation_and_slope(x: tl.tensor, SILU: tl.constexpr) -> tuple:
    """Both activations are x * sigmoid(inner(x))."""
    if SILU:
        inner, inner_slope = x, 1.0
    else:
        inner = 1.5957691216057308 * (x + 0.044715 * x * x * x)
        inner_slope = 1.5957691216057308 * (1.0 + 3 * 0.044715 * x * x)
    opening = tl.sigmoid(inner)
    return x * opening, opening + x * opening * (1.0 - opening) * inner_slope


@triton.jit
def _gated(
    gate_ptr: tl.tensor, gate_stride: tl.int64, up_ptr: tl.tensor, up_stride: tl.int64, out_ptr: tl.tensor,
    WIDTH: tl.constexpr, SILU: tl.constexpr,
) -> None:  # fmt: skip
    gate, up, offsets, inside = _load_block(gate_ptr, gate_stride, up_ptr, up_stride, WIDTH)
    tl.store(out_ptr + offsets, _activation_and_slope(gate, SILU)[0] * up, inside)


@triton.jit
def _gated_gradients(
    gate_ptr: tl.tensor, gate_stride: tl.int64, up_ptr: tl.tensor, up_stride: tl.int64,
    d_out_ptr: tl.tensor, d_gate_ptr: tl.tensor, d_up_ptr: tl.tensor, WIDTH: tl.constexpr, SILU: tl.constexpr,
) -> None:  # fmt: skip
    gate, up, offsets, inside = _load_block(gate_ptr, gate_stride, up_ptr, up_stride, WIDTH)
    d_out = tl.load(d_out_ptr + offsets, inside, 0.0).to(tl.float32)
    activation, slope = _activation_and_slope(gate, SILU)
    tl.store(d_gate_ptr + offsets, d_out * up * slope, inside)
    tl.store(d_up_ptr + offsets, d_out * activation, inside)
