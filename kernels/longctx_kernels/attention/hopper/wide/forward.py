"""The forward above head dim 256. A program takes 64 queries of one head.

Each of two warpgroups holds half of the output's dims. They take turns to compute a key block's weights, which they
share through shared memory, and both multiply every block's weights with their half of its values. So no product is
computed twice, and while one warpgroup takes exponentials, the other keeps the tensor cores busy.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.channel import Channel, open_channel
from longctx_kernels.attention.hopper.compat import tma_load
from longctx_kernels.attention.hopper.jobs import VECTOR_LAYOUT, Job, count_jobs, find_job, kv_heads_together
from longctx_kernels.attention.hopper.scores import hide, score_scales, squash
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    WARPGROUP_ROWS,
    accumulator,
    accumulator_layout,
    describe,
    load_rows,
    opaque_zero,
    open_tile_channel,
    store_rows,
    threads_sums,
    tile_layout,
    times_rows,
)
from longctx_kernels.attention.hopper.wide.kv_buffer import (
    CHUNK_DIMS,
    CHUNK_KEYS,
    HALF_DIMS,
    KEYS,
    SLOTS,
    KVBuffer,
    open_kv_buffer,
)
from longctx_kernels.attention.tiling import LN_2, LOWEST
from longctx_kernels.runtime import cdiv


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse`. TMA must be able to address q, k and v."""
    q, k, v = problem.q, problem.k, problem.v
    (tokens, heads, dim), (_, kv_heads, value_dim) = q.shape, v.shape
    out, lse = q.new_empty(tokens, heads, value_dim), q.new_empty(heads, tokens, dtype=torch.float32)
    jobs = count_jobs(tokens, heads, heads // kv_heads, 1)
    _wide_forward[(jobs,)](
        describe(q, WARPGROUP_ROWS.value, CHUNK_DIMS.value), describe(k, KEYS.value, CHUNK_DIMS.value),
        describe(v, CHUNK_KEYS.value, HALF_DIMS.value), out, lse, problem.lo, problem.hi, *score_scales(problem),
        tokens, heads, kv_heads_together(jobs // kv_heads, kv_heads, q.device), heads // kv_heads,
        cdiv(dim, CHUNK_DIMS.value), value_dim, **LAUNCH_OPTIONS,
    )  # fmt: skip
    return out, lse


class Channels(NamedTuple):
    q: Channel  # an item for each chunk of its dims
    kv: KVBuffer
    # Item i is key block i's. It needs no release: a warpgroup publishes only after it has used the item before.
    weights: Channel
    row_values: gl.shared_memory_descriptor  # beside a block's weights, their row maxima; at the end, the row sums


@gluon.jit(do_not_specialize=["tokens", "heads", "together"])
def _wide_forward(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor, out_ptr: gl.tensor,
    lse_ptr: gl.tensor, lo_ptr: gl.tensor, hi_ptr: gl.tensor, inner_scale: gl.tensor, scale: gl.float32,
    tokens: gl.int32, heads: gl.int32, together: gl.int32, GROUP: gl.constexpr, CHUNKS: gl.constexpr,
    VALUE_DIM: gl.constexpr,
) -> None:  # fmt: skip
    job = find_job(gl.program_id(0), lo_ptr, hi_ptr, tokens, together, GROUP, 1, k_desc)
    channels = Channels(
        open_tile_channel(q_desc, CHUNKS, 2),
        open_kv_buffer(k_desc.dtype),
        open_channel(q_desc.dtype, [2, WARPGROUP_ROWS, KEYS], tile_layout(16, CHUNK_KEYS), 1, 1),
        gl.allocate_shared_memory(gl.float32, [2, WARPGROUP_ROWS], VECTOR_LAYOUT),
    )
    fence_async_shared()
    pointers, scales = (out_ptr, lse_ptr, lo_ptr, hi_ptr), (inner_scale, scale)
    gl.warp_specialize(
        [
            (_attend, (pointers, scales, channels, job, tokens, heads, VALUE_DIM, 0)),
            (_attend, (pointers, scales, channels, job, tokens, heads, VALUE_DIM, 1)),
            (_load, (q_desc, k_desc, v_desc, channels, job, GROUP)),
        ],
        [4, 1],  # warps, and registers a thread, of all but the first role
        [240, 24],
    )
    channels.q.close()
    channels.kv.close()
    channels.weights.close()


@gluon.jit
def _load(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor, channels: Channels,
    job: Job, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Load Q, and then K and V in the order of their use: a block's keys come before the previous block's values."""
    CHUNKS: gl.constexpr = channels.q.tiles.shape[0]
    for chunk in range(CHUNKS):
        arrival = channels.q.expect(chunk, q_desc.block_type.nbytes)
        tile = channels.q.tile(chunk).reshape(q_desc.block_type.shape)
        tma_load(q_desc, [job.first_head, job.first_row, chunk * CHUNK_DIMS], arrival, tile)
    kv_head, fills = job.first_head // GROUP, 0
    for i in range(job.steps + 1):
        if i < job.steps:
            channels.kv.load_keys(fills, i, k_desc, kv_head, job.last_key - i * KEYS, CHUNKS)
            fills += 1
        if i > 0:
            channels.kv.load_values(fills, i - 1, v_desc, kv_head, job.last_key - (i - 1) * KEYS)
            fills += 1


@gluon.jit
def _attend(
    pointers: gl.tuple, scales: gl.tuple, channels: Channels, job: Job, tokens: gl.tensor, heads: gl.tensor,
    VALUE_DIM: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup. Its `totals` cover only its own blocks, but are in the same units as `out`: 2^row_max."""
    out_ptr, lse_ptr, lo_ptr, hi_ptr = pointers
    inner_scale, scale = scales
    OTHER: gl.constexpr = 1 - WARPGROUP
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(KEYS))
    lo, hi = load_rows(lo_ptr, job.first_row, tokens, KEYS), load_rows(hi_ptr, job.first_row, tokens, KEYS)
    row_max = gl.full([WARPGROUP_ROWS], LOWEST, gl.float32, ROWS)
    out, totals = accumulator(HALF_DIMS), threads_sums(accumulator(KEYS))
    for chunk in range(channels.q.tiles.shape[0]):
        channels.q.wait(chunk)

    for i in range(WARPGROUP, job.steps, 2):
        scores = _multiply_keys(channels, i)
        if i > 0:
            out, totals, row_max = _add_others_block(out, totals, row_max, channels, i - 1)
        scores = squash(scores, inner_scale)
        if (i < job.whole_from) | (i >= job.whole_to):
            scores = hide(scores, lo, hi, job.last_key - i * KEYS, -float("inf"))
        new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
        weights = gl.exp2(scores * scale - new_max[:, None])
        channels.weights.tiles.index(WARPGROUP).store(weights.to(channels.weights.tiles.dtype))
        channels.row_values.index(WARPGROUP).store(new_max)
        fence_async_shared()
        channels.weights.publish(i)
        decay, row_max = gl.exp2(row_max - new_max), new_max
        totals = times_rows(totals, decay) + threads_sums(weights)
        out = _multiply_values(times_rows(out, decay), channels, i, 0)
    if job.steps & 1 == WARPGROUP:  # the last block was the other's
        out, totals, row_max = _add_others_block(out, totals, row_max, channels, job.steps - 1)

    # The row sums cross over as two more items, in the same turns.
    total = gl.convert_layout(gl.sum(totals, 1), ROWS)
    if job.steps & 1 == OTHER:
        channels.weights.wait(job.steps)
    channels.row_values.index(WARPGROUP).store(total)
    channels.weights.publish(WARPGROUP)
    channels.weights.wait(job.steps + ((job.steps + OTHER) & 1))
    total += channels.row_values.index(OTHER).load(ROWS)

    out = times_rows(out, gl.where(total == 0, 0.0, 1.0 / total))
    store_rows(out_ptr, out, job.first_row, tokens, job.first_head, heads, VALUE_DIM, WARPGROUP * HALF_DIMS)
    if WARPGROUP == 1:
        rows = job.first_row + gl.arange(0, WARPGROUP_ROWS, ROWS)
        gl.store(lse_ptr + job.first_head * tokens + rows, (row_max + gl.log2(total)) * LN_2, rows < tokens)


@gluon.jit
def _multiply_keys(channels: Channels, i: gl.tensor) -> gl.tensor:
    """Return Q @ K.T for key block i."""
    CHUNKS: gl.constexpr = channels.q.tiles.shape[0]
    scores = accumulator(KEYS)
    for chunk in gl.static_range(CHUNKS):
        q, k = channels.q.tiles.index(chunk + opaque_zero(i)), channels.kv.wait_for_keys(i, chunk)
        scores = warpgroup_mma(q, k.permute((1, 0)), scores, use_acc=chunk > 0, is_async=True)
        if chunk > 0:
            scores = warpgroup_mma_wait(1, deps=[scores])
            channels.kv.release(chunk - 1)
    scores = warpgroup_mma_wait(0, deps=[scores])
    channels.kv.release(CHUNKS - 1)
    return scores


@gluon.jit
def _add_others_block(out: gl.tensor, totals: gl.tensor, row_max: gl.tensor, channels: Channels, i: gl.tensor) -> tuple:
    """Add the values of block i, whose weights the other warpgroup computes, and go on from its row maxima."""
    channels.weights.wait(i)
    new_max = channels.row_values.index(channels.weights.slot(i)).load(row_max.type.layout)
    decay = gl.exp2(row_max - new_max)
    return _multiply_values(times_rows(out, decay), channels, i, SLOTS // 2), times_rows(totals, decay), new_max


@gluon.jit
def _multiply_values(out: gl.tensor, channels: Channels, i: gl.tensor, FIRST_SLOT: gl.constexpr) -> gl.tensor:
    """Return `out` plus block i's weights times this warpgroup's half of its values."""
    CHUNKS: gl.constexpr = KEYS // CHUNK_KEYS
    weights = channels.weights.tiles.index(channels.weights.slot(i) + opaque_zero(i))
    for chunk in gl.static_range(CHUNKS):
        v = channels.kv.wait_for_values(i, FIRST_SLOT + chunk)
        out = warpgroup_mma(weights.slice(chunk * CHUNK_KEYS, CHUNK_KEYS, dim=1), v, out, is_async=True)
        if chunk > 0:
            out = warpgroup_mma_wait(1, deps=[out])
            channels.kv.release(FIRST_SLOT + chunk - 1)
    out = warpgroup_mma_wait(0, deps=[out])
    channels.kv.release(FIRST_SLOT + CHUNKS - 1)
    return out
