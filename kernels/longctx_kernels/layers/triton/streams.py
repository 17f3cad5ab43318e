"""The gated mean of residual streams, in one pass each way. All tensors are contiguous."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.runtime import cdiv, launching_on

BLOCK = tl.constexpr(1024)  # columns of one token, for each program


class GatedMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, streams: Tensor) -> Tensor:
        ctx.save_for_backward(gate, streams)
        out = gate.new_empty(*gate.shape[:-2], gate.shape[-1])
        _launch(_gated_mean, gate, streams, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        gate, streams = ctx.saved_tensors
        d_gate, d_streams = torch.empty_like(gate), torch.empty_like(streams)
        _launch(_gated_mean_gradients, gate, streams, d_out.contiguous(), d_gate, d_streams)
        return d_gate, d_streams


def _launch(kernel: Any, gate: Tensor, *others: Tensor) -> None:
    count, width = gate.shape[-2:]
    with launching_on(gate.device):
        kernel[gate.numel() // (count * width), cdiv(width, BLOCK.value)](gate, *others, count, width)


@triton.jit
def _gated_mean(
    gate_ptr: tl.tensor, streams_ptr: tl.tensor, out_ptr: tl.tensor, STREAMS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(STREAMS):
        offsets = (token * STREAMS + stream) * WIDTH + columns
        opening = tl.sigmoid(tl.load(gate_ptr + offsets, columns < WIDTH, 0.0).to(tl.float32))
        total += opening * tl.load(streams_ptr + offsets, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, total / STREAMS, columns < WIDTH)


@triton.jit
def _gated_mean_gradients(
    gate_ptr: tl.tensor, streams_ptr: tl.tensor, d_out_ptr: tl.tensor, d_gate_ptr: tl.tensor, d_streams_ptr: tl.tensor,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    d_each = tl.load(d_out_ptr + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32) / STREAMS
    for stream in tl.static_range(STREAMS):
        offsets = (token * STREAMS + stream) * WIDTH + columns
        opening = tl.sigmoid(tl.load(gate_ptr + offsets, columns < WIDTH, 0.0).to(tl.float32))
        values = tl.load(streams_ptr + offsets, columns < WIDTH, 0.0).to(tl.float32)
        tl.store(d_streams_ptr + offsets, d_each * opening, columns < WIDTH)
        tl.store(d_gate_ptr + offsets, d_each * values * opening * (1 - opening), columns < WIDTH)
