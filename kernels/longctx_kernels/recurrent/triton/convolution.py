"""The causal convolution, with its activation and each head's L2 norm, in one pass over tokens-first memory.

A program takes one chunk of one sequence and a block of channels. It walks along the tokens with the last few inputs
in registers, so each is read once, and loads `AHEAD` tokens at a time to keep memory busy. With dilation d, the d
interleaved strands of a chunk are separate programs.
"""
# Within a kernel a tuple grows by addition: Triton can neither unpack it into another nor annotate it.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.layers.grouped_norm import L2NORM_EPS
from longctx_kernels.layers.triton.gated import activation_and_slope
from longctx_kernels.recurrent.boundaries import Boundaries
from longctx_kernels.recurrent.convolution import Part
from longctx_kernels.runtime import as_rows, cdiv, launching_on, next_power_of_2

CHUNK = 64  # tokens
BLOCK = 512  # channels: four for each thread
TOKENS_AHEAD = 4
_EPS = tl.constexpr(L2NORM_EPS)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, boundaries: Boundaries, parts: Sequence[Part],
        silu: bool, dilation: int,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.save_for_backward(x, weight, bias)
        ctx.settings = boundaries, parts, silu, dilation
        outs = tuple(x.new_empty(len(x), part.channels) for part in parts)
        _launch(_convolve, x, weight, bias, [(out,) for out in outs], *ctx.settings)
        return outs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        boundaries, _, _, dilation = ctx.settings
        dx, sums, d_weight, d_bias = x.new_empty(x.shape), None, None, None
        if any(ctx.needs_input_grad[1:3]):  # each program's sums, for every tap and for the bias
            programs = len(boundaries.chunks(CHUNK).indices) * dilation
            sums = x.new_empty(programs, weight.shape[1] + 1, len(weight), dtype=torch.float32)
        others = [(*as_rows(d_out), dx, sums) for d_out in d_outs]
        _launch(_convolve_gradients, x, weight, bias, others, *ctx.settings)
        if sums is not None:
            totals = sums.sum(0)
            d_weight = totals[:-1].T.contiguous().to(weight.dtype)
            d_bias = None if bias is None else totals[-1].to(bias.dtype)
        return dx, d_weight, d_bias, None, None, None, None


def _launch(
    kernel: Any, x: Tensor, weight: Tensor, bias: Tensor | None, others: Sequence[tuple[object, ...]],
    boundaries: Boundaries, parts: Sequence[Part], silu: bool, dilation: int,
) -> None:  # fmt: skip
    """Launch the kernel for each part, with that part's tuple of `others` as its last arguments."""
    chunks, first_channel = boundaries.chunks(CHUNK).indices, 0
    inputs = *as_rows(x), weight.T.contiguous(), None if bias is None else bias.contiguous()
    for (channels, l2norm_dim), own in zip(parts, others, strict=True):
        dim = l2norm_dim or BLOCK  # with no norm, a block of channels counts as one head
        block_dim = next_power_of_2(dim)
        block_heads = max(BLOCK // block_dim, 1)
        with launching_on(x.device):
            kernel[(len(chunks) * cdiv(channels, dim * block_heads), dilation)](
                *inputs, boundaries.cu_seqlens, chunks, first_channel, channels, len(weight), dim, block_dim,
                block_heads, weight.shape[1], dilation, silu, l2norm_dim is not None, CHUNK, TOKENS_AHEAD, *own,
                enable_fp_fusion=True,
            )  # fmt: skip
        first_channel += channels


@triton.jit
def _place(
    cu_seqlens_ptr: tl.tensor, chunks_ptr: tl.tensor, CHANNELS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return this program's chunk, its channels and their mask, its range of tokens, and its sequence's range."""
    BLOCKS: tl.constexpr = (CHANNELS + DIM * BLOCK_HEADS - 1) // (DIM * BLOCK_HEADS)
    chunk, dims = tl.program_id(0) // BLOCKS, tl.arange(0, BLOCK_DIM)[None, :]
    channels = (tl.program_id(0) % BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]) * DIM + dims
    sequence = tl.load(chunks_ptr + 2 * chunk)
    begin, end = tl.load(cu_seqlens_ptr + sequence), tl.load(cu_seqlens_ptr + sequence + 1)
    first = begin + tl.load(chunks_ptr + 2 * chunk + 1) * CHUNK
    inside = (dims < DIM) & (channels < CHANNELS)
    return chunk, channels, inside, first + tl.program_id(1), tl.minimum(first + CHUNK, end), begin, end


@triton.jit
def _within(inside: tl.tensor, token: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Return the mask `inside` if `begin <= token < end`, and otherwise an empty one."""
    tokens = token + tl.zeros(inside.shape, tl.int32)  # Triton's interpreter cannot broadcast a scalar condition
    return inside & (tokens >= begin) & (tokens < end)


@triton.jit
def _rows(
    pointers: tl.tensor, stride: tl.tensor, start: tl.tensor, end: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr,
    DILATION: tl.constexpr, begin: tl.tensor = 0,
) -> tuple:  # fmt: skip
    """Return the values of `COUNT` tokens from `start` on, with zeros for any outside `begin` to `end`."""
    rows = ()
    for step in tl.static_range(COUNT):
        token = start + step * DILATION
        rows = rows + (tl.load(pointers + tl.cast(token, tl.int64) * stride, _within(inside, token, begin, end), 0.0),)
    return rows


@triton.jit
def _taps_bias_and_window(
    x_ptrs: tl.tensor, x_stride: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, channels: tl.tensor,
    inside: tl.tensor, first: tl.tensor, stop: tl.tensor, begin: tl.tensor, ALL_CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, DILATION: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return the weights of each tap, the bias, and the inputs before the first token. Both tuples run oldest first."""
    taps, window = (), ()
    for tap in tl.static_range(TAPS):
        taps = taps + (tl.load(weight_ptr + tap * ALL_CHANNELS + channels, inside, 0.0).to(tl.float32),)
    earlier = _rows(x_ptrs, x_stride, first - (TAPS - 1) * DILATION, stop, inside, TAPS - 1, DILATION, begin)
    for tap in tl.static_range(TAPS - 1):
        window = window + (earlier[tap].to(tl.float32),)
    bias = 0.0
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + channels, inside, 0.0).to(tl.float32)
    return taps, bias, window


@triton.jit
def _activated(taps: tl.tuple, bias: tl.tensor, inputs: tl.tuple, TAPS: tl.constexpr, SILU: tl.constexpr) -> tuple:
    """Return one token's output before the norm, and its activation's slope."""
    value, slope = bias + taps[0] * inputs[0], 1.0
    for tap in tl.static_range(1, TAPS):
        value += taps[tap] * inputs[tap]
    if SILU:
        value, slope = activation_and_slope(value, "silu")
    return value, slope


@triton.jit
def _convolve(
    x_ptr: tl.tensor, x_stride: tl.int64, weight_ptr: tl.tensor, bias_ptr: tl.tensor, cu_seqlens_ptr: tl.tensor,
    chunks_ptr: tl.tensor, first_channel: tl.int32, CHANNELS: tl.constexpr, ALL_CHANNELS: tl.constexpr,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr,
    SILU: tl.constexpr, L2NORM: tl.constexpr, CHUNK: tl.constexpr, AHEAD: tl.constexpr, out_ptr: tl.tensor,
) -> None:  # fmt: skip
    _, channels, inside, first, stop, begin, _ = _place(
        cu_seqlens_ptr, chunks_ptr, CHANNELS, DIM, BLOCK_DIM, BLOCK_HEADS, CHUNK
    )
    x_ptrs = x_ptr + first_channel + channels
    taps, bias, window = _taps_bias_and_window(
        x_ptrs, x_stride, weight_ptr, bias_ptr, first_channel + channels, inside, first, stop, begin, ALL_CHANNELS,
        TAPS, DILATION,
    )  # fmt: skip
    for start in range(first, stop, AHEAD * DILATION):
        rows = _rows(x_ptrs, x_stride, start, stop, inside, AHEAD, DILATION)
        for step in tl.static_range(AHEAD):
            token, inputs = start + step * DILATION, window + (rows[step].to(tl.float32),)
            out = _activated(taps, bias, inputs, TAPS, SILU)[0]
            if L2NORM:
                out *= tl.rsqrt(tl.sum(out * out, 1)[:, None] + _EPS)
            tl.store(out_ptr + tl.cast(token, tl.int64) * CHANNELS + channels, out, _within(inside, token, 0, stop))
            window = inputs[1:]


@triton.jit
def _convolve_gradients(
    x_ptr: tl.tensor, x_stride: tl.int64, weight_ptr: tl.tensor, bias_ptr: tl.tensor, cu_seqlens_ptr: tl.tensor,
    chunks_ptr: tl.tensor, first_channel: tl.int32, CHANNELS: tl.constexpr, ALL_CHANNELS: tl.constexpr,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr,
    SILU: tl.constexpr, L2NORM: tl.constexpr, CHUNK: tl.constexpr, AHEAD: tl.constexpr,
    d_out_ptr: tl.tensor, d_out_stride: tl.int64, dx_ptr: tl.tensor, sums_ptr: tl.tensor,
) -> None:  # fmt: skip
    """An input's gradient is complete once the last output that reads it has passed, so the walk overruns its chunk."""
    REACH: tl.constexpr = (TAPS - 1) * DILATION
    chunk, channels, inside, first, stop, begin, end = _place(
        cu_seqlens_ptr, chunks_ptr, CHANNELS, DIM, BLOCK_DIM, BLOCK_HEADS, CHUNK
    )
    d_out_ptrs, channels = d_out_ptr + channels, first_channel + channels
    taps, bias, window = _taps_bias_and_window(
        x_ptr + channels, x_stride, weight_ptr, bias_ptr, channels, inside, first, stop, begin, ALL_CHANNELS, TAPS,
        DILATION,
    )  # fmt: skip
    zero = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    d_window, d_taps, d_bias = (), (zero,), zero
    for _ in tl.static_range(TAPS - 1):
        d_window, d_taps = d_window + (zero,), d_taps + (zero,)

    for start in range(first, stop + REACH, AHEAD * DILATION):
        rows = _rows(x_ptr + channels, x_stride, start, end, inside, AHEAD, DILATION)
        d_rows = _rows(d_out_ptrs, d_out_stride, start, end, inside, AHEAD, DILATION)
        for step in tl.static_range(AHEAD):
            token, inputs = start + step * DILATION, window + (rows[step].to(tl.float32),)
            out, slope = _activated(taps, bias, inputs, TAPS, SILU)
            d_out = d_rows[step].to(tl.float32)
            if L2NORM:
                inverse_norm = tl.rsqrt(tl.sum(out * out, 1)[:, None] + _EPS)
                along = tl.sum(d_out * out, 1)[:, None] * inverse_norm * inverse_norm
                d_out = (d_out - along * out) * inverse_norm
            d_out *= slope
            d_inputs, complete = _plus_products(d_window + (zero,), taps, d_out, TAPS), token - REACH
            dx_ptrs = dx_ptr + tl.cast(complete, tl.int64) * ALL_CHANNELS + channels
            tl.store(dx_ptrs, d_inputs[0], _within(inside, complete, first, stop))
            window, d_window = inputs[1:], d_inputs[1:]
            if sums_ptr is not None:
                own = tl.where(token < stop, d_out, 0.0)
                d_taps, d_bias = _plus_products(d_taps, inputs, own, TAPS), d_bias + own

    if sums_ptr is not None:
        sums_ptr += (chunk * DILATION + tl.program_id(1)).to(tl.int64) * (TAPS + 1) * ALL_CHANNELS
        for tap in tl.static_range(TAPS):
            tl.store(sums_ptr + tap * ALL_CHANNELS + channels, d_taps[tap], inside)
        tl.store(sums_ptr + TAPS * ALL_CHANNELS + channels, d_bias, inside)


@triton.jit
def _plus_products(totals: tl.tuple, factors: tl.tuple, common: tl.tensor, TAPS: tl.constexpr) -> tuple:
    """Return `totals[tap] + factors[tap] * common` for each tap."""
    results = ()
    for tap in tl.static_range(TAPS):
        results = results + (totals[tap] + factors[tap] * common,)
    return results
