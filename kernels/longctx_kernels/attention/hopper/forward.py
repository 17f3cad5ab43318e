"""Forward: a program owns 128 queries of one head. One loader warp feeds two warpgroups of 64 rows each.

Key blocks are walked from last to first, so the causal diagonal, which needs a mask, comes first.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.channel import Channel, open_channel
from longctx_kernels.attention.hopper.tiles import (
    DIM,
    LAUNCH_OPTIONS,
    TILE_LAYOUT,
    WARPGROUP_ROWS,
    accumulator_layout,
    addressable,
    describe,
    load_tile,
    store_tile,
    visible,
)
from longctx_kernels.attention.tiling import LN_2, LOG2_E, LOWEST, blocks_seen, query_tile

QUERIES = gl.constexpr(128)
KEYS = gl.constexpr(128)


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    q, k, v = (addressable(t) for t in problem[:3])
    (tokens, heads, _), kv_heads = q.shape, k.shape[1]
    out = q.new_empty(q.shape)
    lse = q.new_empty(heads, tokens, dtype=torch.float32)
    group = heads // kv_heads
    _forward[triton.cdiv(tokens, QUERIES.value) * group, kv_heads](
        describe(q, WARPGROUP_ROWS.value), describe(k, KEYS.value), describe(v, KEYS.value),
        describe(out, WARPGROUP_ROWS.value), lse, problem.lo, problem.hi, problem.scale * LOG2_E.value, tokens, group,
        **LAUNCH_OPTIONS,
    )  # fmt: skip
    return out, lse


class Work(NamedTuple):
    """Step i takes key block `last_block - i`. Steps `whole_from:whole_to` need no mask."""

    first_row: gl.tensor
    head: gl.tensor
    kv_head: gl.tensor
    last_block: gl.tensor
    whole_from: gl.tensor
    whole_to: gl.tensor
    steps: gl.tensor


class Channels(NamedTuple):
    q: Channel  # item w belongs to warpgroup w, which reuses the tile for its output
    k: Channel
    v: Channel


@gluon.jit(do_not_specialize=["tokens"])
def _forward(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    out_desc: tma.tensor_descriptor, lse_ptr: gl.tensor, lo_ptr: gl.tensor, hi_ptr: gl.tensor,
    scale: gl.float32, tokens: gl.int32, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    first_row, head, kv_head = query_tile(QUERIES, GROUP)
    last_row = gl.minimum(first_row + QUERIES, tokens) - 1
    start, whole_start, whole_stop, stop = blocks_seen(lo_ptr, hi_ptr, first_row, last_row, KEYS)
    # The pipeline's first step is unconditional: a tile that sees no key takes one, fully masked.
    stop = gl.maximum(stop, 1)
    steps = gl.maximum(stop - start, 1)
    whole_from = gl.maximum(stop - whole_stop, 1)
    work = Work(first_row, head, kv_head, stop - 1, whole_from, gl.maximum(stop - whole_start, whole_from), steps)
    channels = Channels(
        open_channel(q_desc.dtype, [2, WARPGROUP_ROWS, DIM], TILE_LAYOUT, 1, 1),
        open_channel(q_desc.dtype, [2, KEYS, DIM], TILE_LAYOUT, 1, 2),
        open_channel(q_desc.dtype, [2, KEYS, DIM], TILE_LAYOUT, 1, 2),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (out_desc, lse_ptr, lo_ptr, hi_ptr, channels, work, scale, tokens, 0)),
            (_attend, (out_desc, lse_ptr, lo_ptr, hi_ptr, channels, work, scale, tokens, 1)),
            (_load, (q_desc, k_desc, v_desc, channels, work)),
        ],
        [4, 1],  # warps, and registers a thread, of all but the first role
        [240, 24],
    )
    for i in gl.static_range(len(channels)):
        channels[i].close()


@gluon.jit
def _load(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    channels: Channels, work: Work,
) -> None:  # fmt: skip
    for warpgroup in gl.static_range(2):
        arrival = channels.q.expect(warpgroup, q_desc.block_type.nbytes)
        load_tile(q_desc, work.head, work.first_row + warpgroup * WARPGROUP_ROWS, arrival, channels.q.tile(warpgroup))
    for i in range(work.steps):
        key = (work.last_block - i) * KEYS
        channels.k.acquire(i)
        load_tile(k_desc, work.kv_head, key, channels.k.expect(i, k_desc.block_type.nbytes), channels.k.tile(i))
        channels.v.acquire(i)
        load_tile(v_desc, work.kv_head, key, channels.v.expect(i, v_desc.block_type.nbytes), channels.v.tile(i))


@gluon.jit
def _attend(
    out_desc: tma.tensor_descriptor, lse_ptr: gl.tensor, lo_ptr: gl.tensor, hi_ptr: gl.tensor,
    channels: Channels, work: Work, scale: gl.tensor, tokens: gl.tensor, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    SCORES: gl.constexpr = accumulator_layout(KEYS)
    OUT: gl.constexpr = accumulator_layout(DIM)
    first_row = work.first_row + WARPGROUP * WARPGROUP_ROWS
    rows = first_row + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, SCORES))
    lo, hi = gl.load(lo_ptr + rows, rows < tokens, 0), gl.load(hi_ptr + rows, rows < tokens, 0)
    q = channels.q.tile(WARPGROUP)

    channels.q.wait(WARPGROUP)
    channels.k.wait(0)
    zeros = gl.zeros([WARPGROUP_ROWS, KEYS], gl.float32, SCORES)
    pending = warpgroup_mma(q, channels.k.tile(0).permute((1, 0)), zeros, use_acc=False, is_async=True)
    scores = warpgroup_mma_wait(0, deps=[pending])
    channels.k.release(0)
    top = gl.full([WARPGROUP_ROWS], LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
    scores = gl.where(visible(lo, hi, work.last_block * KEYS, scores), scores, -float("inf"))
    weights, top, total, _ = _softmax(scores, top, gl.zeros_like(top), scale)
    channels.v.wait(0)

    state = (gl.zeros([WARPGROUP_ROWS, DIM], gl.float32, OUT), weights, top, total)
    state = _steps(1, work.whole_from, state, q, lo, hi, channels, work, scale, True)
    state = _steps(work.whole_from, work.whole_to, state, q, lo, hi, channels, work, scale, False)
    state = _steps(work.whole_to, work.steps, state, q, lo, hi, channels, work, scale, True)
    out, weights, top, total = state

    p = gl.convert_layout(weights.to(q.dtype), gl.DotOperandLayout(0, OUT, 2))
    out = warpgroup_mma_wait(0, deps=[warpgroup_mma(p, channels.v.tile(work.steps - 1), out, is_async=True)])
    out *= gl.convert_layout(gl.where(total == 0, 0.0, 1.0 / total), gl.SliceLayout(1, OUT))[:, None]
    q.store(out.to(q.dtype))
    fence_async_shared()
    store_tile(out_desc, work.head, first_row, q)
    gl.store(lse_ptr + work.head * tokens + rows, (top + gl.log2(total)) * LN_2, rows < tokens)
    tma.store_wait(0)


@gluon.jit
def _steps(
    start: gl.tensor, stop: gl.tensor, state: gl.tuple, q: gl.shared_memory_descriptor, lo: gl.tensor, hi: gl.tensor,
    channels: Channels, work: Work, scale: gl.tensor, MASKED: gl.constexpr,
) -> tuple:  # fmt: skip
    """Step i takes the softmax of key block i while the weights of block i - 1 multiply its values."""
    # `weights` crosses iterations in float32: in 16 bits it costs 64 more PRMT instructions a step.
    out, weights, top, total = state
    OUT: gl.constexpr = out.type.layout
    for i in range(start, stop):
        p = gl.convert_layout(weights.to(q.dtype), gl.DotOperandLayout(0, OUT, 2))
        k, v = channels.k.tile(i).permute((1, 0)), channels.v.tile(i - 1)
        channels.k.wait(i)
        pending_scores = warpgroup_mma(q, k, gl.zeros_like(weights), use_acc=False, is_async=True)
        pending_out = warpgroup_mma(p, v, out, is_async=True)
        scores = warpgroup_mma_wait(1, deps=[pending_scores])
        channels.k.release(i)
        if MASKED:
            scores = gl.where(visible(lo, hi, (work.last_block - i) * KEYS, scores), scores, -float("inf"))
        weights, top, total, decay = _softmax(scores, top, total, scale)
        # The opaque copy, and the branch inside this wait, stop ptxas from waiting for `out` before the softmax.
        total = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], gl.float32, False, 1)
        channels.v.wait(i)
        out = warpgroup_mma_wait(0, deps=[pending_out])
        channels.v.release(i - 1)
        out *= gl.convert_layout(decay, gl.SliceLayout(1, OUT))[:, None]
    return out, weights, top, total


@gluon.jit
def _softmax(scores: gl.tensor, top: gl.tensor, total: gl.tensor, scale: gl.tensor) -> tuple:
    """One block of the online softmax, in base 2. `decay` rescales what was summed before it."""
    new_top = gl.maximum(top, gl.max(scores, 1) * scale)
    decay = gl.exp2(top - new_top)
    weights = gl.exp2(scores * scale - new_top[:, None])
    return weights, new_top, total * decay + gl.sum(weights, 1), decay
