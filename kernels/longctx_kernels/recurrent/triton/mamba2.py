"""Mamba2's scan on longctx's own kernels.

fla-core's nearest scan takes no grouped B and C, and keeps float32 states: see docs/hybrids.md for what that costs.

Only one kernel is sequential: it carries a head's state from chunk to chunk, or in the backward the state's gradient.
Given those states the chunks are independent, and each is a few products. Within a chunk, `decay` is the running sum
of `dt * A`, so token j's input reaches token i scaled by `exp(decay[i] - decay[j]) * dt[j]`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.recurrent.boundaries import Boundaries
from longctx_kernels.recurrent.triton import mamba2_kernels as kernels
from longctx_kernels.runtime import as_rows, cdiv, is_hopper, launching_on, next_power_of_2

CHUNK = 64
MAX_HEAD_DIM = 64  # a wider head runs as several, since a state's rows are independent
MAX_HEADS_PER_PROGRAM = 16  # which share one product of B with C
STATE_BLOCK = 64  # columns of a state that one program carries


def scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, initial_state: Tensor | None,
    boundaries: Boundaries, return_state: bool, keep_chunk_states: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run the scan, given each token's final `dt` in float32."""
    tokens, heads, dim = x.shape
    pieces = dim // MAX_HEAD_DIM if dim % MAX_HEAD_DIM == 0 else 1
    indices, _, slots = boundaries.chunks(CHUNK)
    dt = dt.new_zeros(len(indices) * CHUNK, heads).index_copy(0, slots, dt).view(-1, CHUNK, heads)
    dt, decay, D = dt.mT, (dt * A).cumsum(1).mT, dt.new_zeros(heads) if D is None else D.float()
    if pieces > 1:
        dt, decay, D = dt.repeat_interleave(pieces, 1), decay.repeat_interleave(pieces, 1), D.repeat_interleave(pieces)
    if initial_state is not None:
        initial_state = initial_state.float().contiguous()
    shape = _Shape(heads * pieces, dim // pieces, *B.shape[1:])
    x, B, C = x.flatten(1), B.flatten(1).to(x.dtype), C.flatten(1).to(x.dtype)
    tensors = x, dt.contiguous(), decay.contiguous(), B, C, D.contiguous(), initial_state
    out, state = _Scan.apply(*tensors, boundaries, shape, return_state, keep_chunk_states)
    return out.view(tokens, heads, dim), None if state is None else state.view(len(state), heads, dim, -1)


class _Shape(NamedTuple):
    heads: int
    dim: int
    groups: int
    state_dim: int

    def constants(self) -> tuple[int, ...]:
        """Return the compile-time arguments that all the kernels take."""
        return *self, max(next_power_of_2(self.dim), 16), max(next_power_of_2(self.state_dim), 16), CHUNK

    def heads_per_program(self) -> int:
        return max(count for count in range(1, MAX_HEADS_PER_PROGRAM + 1) if self.heads // self.groups % count == 0)

    def options(self, x: Tensor, stages: int) -> dict[str, Any]:
        """Return a launch's options. Loads are pipelined only where shared memory has room for that."""
        has_room = is_hopper(x.device) and x.itemsize == 2 and self.state_dim <= 128 and self.dim <= MAX_HEAD_DIM
        return {"num_stages": stages if has_room else 1, "enable_fp_fusion": True}


class _Scan(torch.autograd.Function):
    """Takes x [T, H * P], B and C [T, G * N], and `dt` and `decay` [chunks, H, CHUNK]; dt is zero beyond a sequence."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dt: Tensor, decay: Tensor, B: Tensor, C: Tensor, D: Tensor, initial_state: Tensor | None,
        boundaries: Boundaries, shape: _Shape, return_state: bool, keep_chunk_states: bool,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        ctx.boundaries, ctx.shape = boundaries, shape
        out, per_program = x.new_empty(x.shape), shape.heads_per_program()
        with launching_on(x.device):
            states, final_state = _carry(x, B, dt, decay, initial_state, return_state, boundaries, shape)
            kernels.mamba2_chunk_scan_output[(len(dt) * shape.heads // per_program,)](
                *as_rows(x), *as_rows(B), *as_rows(C), dt, decay, D, states, out, boundaries.cu_seqlens,
                boundaries.chunks(CHUNK).indices, *shape.constants(), per_program, **shape.options(x, stages=3),
            )  # fmt: skip
        ctx.save_for_backward(x, dt, decay, B, C, D, initial_state, states if keep_chunk_states else None)
        return out, final_state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_final_state: Tensor | None) -> tuple[Tensor | None, ...]:
        x, dt, decay, B, C, D, initial_state, states = ctx.saved_tensors
        boundaries, shape = ctx.boundaries, ctx.shape
        d_out, d_final_state = d_out.contiguous(), None if d_final_state is None else d_final_state.contiguous()
        dx, d_dt, d_decay, dB, dC = (t.new_empty(t.shape) for t in (x, dt, decay, B, C))
        dD, per_program = dt.new_empty(dt.shape[:2]) if ctx.needs_input_grad[5] else None, shape.heads_per_program()
        common = boundaries.cu_seqlens, boundaries.chunks(CHUNK).indices, *shape.constants()
        with launching_on(x.device):
            if states is None:
                states, _ = _carry(x, B, dt, decay, initial_state, False, boundaries, shape)
            d_states, d_initial = _carry(
                d_out, C, None, decay, d_final_state, ctx.needs_input_grad[6], boundaries, shape
            )
            kernels.mamba2_chunk_scan_x_gradient[(len(dt) * shape.heads // per_program,)](
                *as_rows(x), *as_rows(B), *as_rows(C), dt, decay, D, states, d_out, d_states, dx, d_dt, d_decay, dD,
                *common, per_program, **shape.options(x, stages=2),
            )  # fmt: skip
            for own, other, partner, carried, result in (d_out, x, B, states, dC), (x, d_out, C, d_states, dB):
                kernels.mamba2_chunk_scan_bc_gradient[(len(dt) * shape.groups,)](
                    *as_rows(own), *as_rows(other), *as_rows(partner), dt, decay, carried, result, *common,
                    result is dC, **shape.options(x, stages=2),
                )  # fmt: skip
        d_initial = None if d_initial is None else d_initial.view_as(initial_state)
        return dx, d_dt, d_decay, dB, dC, None if dD is None else dD.sum(0), d_initial, None, None, None, None


def _carry(
    values: Tensor, keys: Tensor, dt: Tensor | None, decay: Tensor, first: Tensor | None, return_last: bool,
    boundaries: Boundaries, shape: _Shape,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Return the state that enters each chunk, and each sequence's last. Without `dt`, carry gradients backwards."""
    sequences, one_state = len(boundaries.lengths), (shape.heads, shape.dim, shape.state_dim)
    states = values.new_empty(len(decay), *one_state)
    last = decay.new_empty(sequences, *one_state) if return_last else None
    block = min(max(next_power_of_2(shape.state_dim), 16), STATE_BLOCK)
    kernels.mamba2_chunk_scan_states[(sequences * shape.heads * cdiv(shape.state_dim, block),)](
        *as_rows(values), *as_rows(keys), dt, decay, first, states, last, boundaries.cu_seqlens,
        boundaries.chunks(CHUNK).offsets, *shape, max(next_power_of_2(shape.dim), 16), block, CHUNK,
        **shape.options(values, stages=4),
    )  # fmt: skip
    return states, last
