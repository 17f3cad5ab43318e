"""The activation times the routing weight, in one pass. The backward's one pass gives that weight's gradient too."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.experts.activation import Activation
from longctx_kernels.runtime import INTERPRETED, launching_on

ROWS = tl.constexpr(128 if INTERPRETED else 4)  # of a program; either divides a tile
COLUMNS = tl.constexpr(256)  # of a step


def activate(projected: Tensor, scales: Tensor | None, activation: Activation) -> Tensor:
    return _Activate.apply(projected, scales, activation)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, scales: Tensor | None, activation: Activation) -> Tensor:
        ctx.save_for_backward(projected, scales)
        ctx.activation = activation
        hidden = projected.new_empty(len(projected), projected.shape[1] // (1 if activation.layout == "ungated" else 2))
        _launch(_activate, activation, projected, scales, hidden)
        return hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Tensor, Tensor | None, None]:
        projected, scales = ctx.saved_tensors
        d_projected = torch.empty_like(projected)
        d_scales = torch.empty_like(scales) if ctx.needs_input_grad[1] else None
        _launch(_activate_backward, ctx.activation, projected, scales, d_hidden.contiguous(), d_projected, d_scales)
        return d_projected, d_scales, None


def _launch(
    kernel: Any, activation: Activation, projected: Tensor, scales: Tensor | None, hidden: Tensor, *more: Tensor | None
) -> None:
    with launching_on(projected.device):
        kernel[(len(projected) // ROWS.value,)](
            projected, scales, hidden, *more, hidden.shape[1], activation.layout, activation.function,
            activation.alpha, activation.up_offset, activation.limit, activation.clamps_after, enable_fp_fusion=True,
        )  # fmt: skip


@triton.jit
def _activate(
    projected_ptr: tl.tensor, scales_ptr: tl.tensor, hidden_ptr: tl.tensor, WIDTH: tl.constexpr, LAYOUT: tl.constexpr,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr, LIMIT: tl.constexpr,
    CLAMPS_AFTER: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    scales = 1.0 if scales_ptr is None else tl.load(scales_ptr + rows).to(tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        gate, up = _load_gate_and_up(projected_ptr, rows, first, WIDTH, LAYOUT)
        hidden = _gate_factor(gate, FUNCTION, ALPHA, LIMIT, CLAMPS_AFTER)[0]
        if LAYOUT != "ungated":
            hidden *= _up_factor(up, UP_OFFSET, LIMIT)[0]
        tl.store(hidden_ptr + rows * WIDTH + columns, hidden * scales, columns < WIDTH)


@triton.jit
def _activate_backward(
    projected_ptr: tl.tensor, scales_ptr: tl.tensor, d_hidden_ptr: tl.tensor, d_projected_ptr: tl.tensor,
    d_scales_ptr: tl.tensor, WIDTH: tl.constexpr, LAYOUT: tl.constexpr, FUNCTION: tl.constexpr, ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr, LIMIT: tl.constexpr, CLAMPS_AFTER: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    scales = 1.0 if scales_ptr is None else tl.load(scales_ptr + rows).to(tl.float32)
    d_scales = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        d_hidden = tl.load(d_hidden_ptr + rows * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        gate, up = _load_gate_and_up(projected_ptr, rows, first, WIDTH, LAYOUT)
        gate_factor, gate_slope = _gate_factor(gate, FUNCTION, ALPHA, LIMIT, CLAMPS_AFTER)
        if LAYOUT == "ungated":
            d_scales += d_hidden * gate_factor
            tl.store(d_projected_ptr + rows * WIDTH + columns, d_hidden * scales * gate_slope, columns < WIDTH)
        else:
            up_factor, up_slope = _up_factor(up, UP_OFFSET, LIMIT)
            d_scales += d_hidden * gate_factor * up_factor
            d_hidden *= scales
            d_gate, d_up = d_hidden * gate_slope * up_factor, d_hidden * gate_factor * up_slope
            _store_gate_and_up(d_projected_ptr, d_gate, d_up, rows, first, WIDTH, LAYOUT)
    if d_scales_ptr is not None:
        tl.store(d_scales_ptr + rows, tl.sum(d_scales, 1, keep_dims=True))


@triton.jit
def _gate_factor(
    x: tl.tensor, FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, CLAMPS_AFTER: tl.constexpr
) -> tuple:
    """Return the gate's factor of the activation, and its slope. A clamp passes NaN on, as PyTorch's does."""
    if LIMIT is not None and not CLAMPS_AFTER:
        clamped = x > LIMIT
        x = tl.where(clamped, LIMIT, x)
    if FUNCTION == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        factor, slope = positive * positive, 2 * positive
    else:  # both are x * sigmoid(inner(x))
        if FUNCTION == "swish":
            inner, inner_slope = ALPHA * x, ALPHA
        else:
            inner = 1.5957691216057308 * (x + 0.044715 * x * x * x)
            inner_slope = 1.5957691216057308 * (1.0 + 3 * 0.044715 * x * x)
        opening = tl.sigmoid(inner)
        factor, slope = x * opening, opening + x * opening * (1.0 - opening) * inner_slope
    if LIMIT is not None:
        if CLAMPS_AFTER:
            clamped = factor > LIMIT
            factor = tl.where(clamped, LIMIT, factor)
        slope = tl.where(clamped, 0.0, slope)
    return factor, slope


@triton.jit
def _up_factor(x: tl.tensor, OFFSET: tl.constexpr, LIMIT: tl.constexpr) -> tuple:
    """Return the other factor of the activation, and its slope."""
    if LIMIT is None:
        factor, slope = x, 1.0
    else:
        clamped = tl.abs(x) > LIMIT
        factor, slope = tl.where(clamped, tl.where(x < 0, -LIMIT, LIMIT), x), tl.where(clamped, 0.0, 1.0)
    return factor + OFFSET, slope


@triton.jit
def _load_gate_and_up(
    ptr: tl.tensor, rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, LAYOUT: tl.constexpr
) -> tuple:
    """Return the gate and the up values for the activation's columns from `first` on. Ungated, both are the gate."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    if LAYOUT == "interleaved":
        both = 2 * first + tl.arange(0, 2 * COLUMNS)[None, :]
        gate, up = tl.split(tl.load(ptr + rows * (2 * WIDTH) + both, both < 2 * WIDTH, 0.0).reshape(ROWS, COLUMNS, 2))
    elif LAYOUT == "halves":
        gate = tl.load(ptr + rows * (2 * WIDTH) + columns, columns < WIDTH, 0.0)
        up = tl.load(ptr + rows * (2 * WIDTH) + WIDTH + columns, columns < WIDTH, 0.0)
    else:
        gate = tl.load(ptr + rows * WIDTH + columns, columns < WIDTH, 0.0)
        up = gate
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _store_gate_and_up(
    ptr: tl.tensor, gate: tl.tensor, up: tl.tensor, rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:  # fmt: skip
    gate, up = gate.to(ptr.dtype.element_ty), up.to(ptr.dtype.element_ty)
    if LAYOUT == "interleaved":
        both = 2 * first + tl.arange(0, 2 * COLUMNS)[None, :]
        tl.store(ptr + rows * (2 * WIDTH) + both, tl.join(gate, up).reshape(ROWS, 2 * COLUMNS), both < 2 * WIDTH)
    else:
        columns = first + tl.arange(0, COLUMNS)[None, :]
        tl.store(ptr + rows * (2 * WIDTH) + columns, gate, columns < WIDTH)
        tl.store(ptr + rows * (2 * WIDTH) + WIDTH + columns, up, columns < WIDTH)
