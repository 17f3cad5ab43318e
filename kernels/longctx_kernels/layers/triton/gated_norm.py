"""RMSNorm over each group of a row's values, with a gate before or after it. Rows may lie at any stride."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.layers.grouped_norm import NormForm
from longctx_kernels.layers.triton.gated import activation_and_slope
from longctx_kernels.runtime import as_rows, cdiv, launching_on, next_power_of_2

TILE = 2048  # values for each program, unless a group has more
TILES_PER_SUM = 32  # a backward program sums the weight's gradient over this many tiles


class GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, weight: Tensor | None, form: NormForm) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.form = form
        out = x.new_empty(x.shape)
        _launch(_gated_norm, x, gate, weight, form, 1, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, weight), form = ctx.saved_tensors, ctx.form
        dx, d_gate = x.new_empty(x.shape), None if gate is None else gate.new_empty(gate.shape)
        steps, sums = 1, None
        if ctx.needs_input_grad[2]:
            steps = TILES_PER_SUM
            sums = x.new_empty(_tiling(x, form, steps)[0], x.shape[-1], dtype=torch.float32)
        _launch(_gated_norm_gradients, x, gate, weight, form, steps, d_out.contiguous(), dx, d_gate, sums, steps)
        return dx, d_gate, None if sums is None else sums.sum(0).to(weight.dtype), None


def _tiling(x: Tensor, form: NormForm, steps: int) -> tuple[int, int, int, int]:
    """Return the count of programs for each group, a group's size, and a tile's columns and rows."""
    group = x.shape[-1] // form.groups
    block = next_power_of_2(group)
    tile_rows = max(TILE // block, 1)
    return cdiv(x.numel() // x.shape[-1], tile_rows * steps), group, block, tile_rows


def _launch(
    kernel: Any, x: Tensor, gate: Tensor | None, weight: Tensor | None, form: NormForm, steps: int, *others: object
) -> None:
    programs, *tiling = _tiling(x, form, steps)
    with launching_on(x.device):
        kernel[(programs * form.groups,)](
            *as_rows(x), *as_rows(gate), weight, x.numel() // x.shape[-1], form.eps, form.offset, form.groups, *tiling,
            form.activation, form.gate_first, *others, num_warps=min(max(tiling[1] // 512, 4), 16),
            enable_fp_fusion=True,
        )  # fmt: skip


@triton.jit
def _columns_and_gain(
    weight_ptr: tl.tensor, offset: tl.tensor, GROUPS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> tuple:
    within = tl.arange(0, BLOCK)[None, :]
    column = tl.program_id(0) % GROUPS * GROUP + within
    gain = offset
    if weight_ptr is not None:
        gain = offset + tl.load(weight_ptr + column, within < GROUP, 0.0).to(tl.float32)
    return column, within < GROUP, gain


@triton.jit
def _load_tile(
    x_ptr: tl.tensor, x_stride: tl.tensor, gate_ptr: tl.tensor, gate_stride: tl.tensor, row: tl.tensor,
    column: tl.tensor, inside: tl.tensor, ACTIVATION: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return x, the gate's activation, and that activation's slope."""
    x = tl.load(x_ptr + row * x_stride + column, inside, 0.0).to(tl.float32)
    opening, slope = 1.0, 0.0
    if gate_ptr is not None:
        gate = tl.load(gate_ptr + row * gate_stride + column, inside, 0.0).to(tl.float32)
        opening, slope = activation_and_slope(gate, ACTIVATION)
    return x, opening, slope


@triton.jit
def _inverse_rms(x: tl.tensor, is_row: tl.tensor, eps: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    return tl.where(is_row, tl.rsqrt(tl.sum(x * x, 1)[:, None] / GROUP + eps), 0.0)


@triton.jit(do_not_specialize=["rows"])
def _gated_norm(
    x_ptr: tl.tensor, x_stride: tl.int64, gate_ptr: tl.tensor, gate_stride: tl.int64, weight_ptr: tl.tensor,
    rows: tl.int64, eps: tl.float32, offset: tl.float32, GROUPS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, ACTIVATION: tl.constexpr, GATE_FIRST: tl.constexpr, out_ptr: tl.tensor,
) -> None:  # fmt: skip
    column, is_column, gain = _columns_and_gain(weight_ptr, offset, GROUPS, GROUP, BLOCK)
    row = (tl.program_id(0) // GROUPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (row < rows) & is_column
    x, opening, _ = _load_tile(x_ptr, x_stride, gate_ptr, gate_stride, row, column, inside, ACTIVATION)
    gated = x * opening
    inverse_rms = _inverse_rms(gated if GATE_FIRST else x, row < rows, eps, GROUP)
    tl.store(out_ptr + row * (GROUPS * GROUP) + column, gated * inverse_rms * gain, inside)


@triton.jit(do_not_specialize=["rows"])
def _gated_norm_gradients(
    x_ptr: tl.tensor, x_stride: tl.int64, gate_ptr: tl.tensor, gate_stride: tl.int64, weight_ptr: tl.tensor,
    rows: tl.int64, eps: tl.float32, offset: tl.float32, GROUPS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, ACTIVATION: tl.constexpr, GATE_FIRST: tl.constexpr,
    d_out_ptr: tl.tensor, dx_ptr: tl.tensor, d_gate_ptr: tl.tensor, sums_ptr: tl.tensor, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    column, is_column, gain = _columns_and_gain(weight_ptr, offset, GROUPS, GROUP, BLOCK)
    program = (tl.program_id(0) // GROUPS).to(tl.int64)
    d_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    for step in range(tl.minimum(STEPS, tl.cdiv(rows, ROWS) - program * STEPS)):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        offsets, inside = row * (GROUPS * GROUP) + column, (row < rows) & is_column
        x, opening, slope = _load_tile(x_ptr, x_stride, gate_ptr, gate_stride, row, column, inside, ACTIVATION)
        d_out = tl.load(d_out_ptr + offsets, inside, 0.0).to(tl.float32)
        normalised, d_scaled = (x * opening) if GATE_FIRST else x, d_out if GATE_FIRST else (d_out * opening)
        inverse_rms = _inverse_rms(normalised, row < rows, eps, GROUP)
        normalised *= inverse_rms
        along = tl.sum(d_scaled * gain * normalised, 1)[:, None] / GROUP
        d_input = (d_scaled * gain - along * normalised) * inverse_rms
        tl.store(dx_ptr + offsets, (d_input * opening) if GATE_FIRST else d_input, inside)
        if d_gate_ptr is not None:
            tl.store(
                d_gate_ptr + offsets, ((d_input * x) if GATE_FIRST else (d_out * normalised * gain)) * slope, inside
            )
        d_weight += d_scaled * normalised
    if sums_ptr is not None:
        tl.store(sums_ptr + program * (GROUPS * GROUP) + column, tl.sum(d_weight, 0)[None, :], is_column)
