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
from longctx_kernels.attention.hopper.compat import tma_load
from longctx_kernels.attention.hopper.jobs import VECTOR_LAYOUT, Job, count_jobs, find_job, kv_heads_together
from longctx_kernels.attention.hopper.pipeline import Pipeline, create_pipeline
from longctx_kernels.attention.hopper.scores import apply_mask, apply_softcap, score_scales
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    WARPGROUP_ROWS,
    accumulator,
    accumulator_layout,
    create_tile_pipeline,
    load_rows,
    opaque_zero,
    scale_rows,
    store_rows,
    thread_row_sums,
    tile_descriptor,
    tile_layout,
)
from longctx_kernels.attention.hopper.wide.kv_buffer import (
    CHUNK_DIMS,
    CHUNK_KEYS,
    HALF_DIMS,
    KEYS,
    SLOTS,
    KVBuffer,
    create_kv_buffer,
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
        tile_descriptor(q, WARPGROUP_ROWS.value, CHUNK_DIMS.value), tile_descriptor(k, KEYS.value, CHUNK_DIMS.value),
        tile_descriptor(v, CHUNK_KEYS.value, HALF_DIMS.value), out, lse, problem.lo, problem.hi, *score_scales(problem),
        tokens, heads, kv_heads_together(jobs // kv_heads, kv_heads, q.device), heads // kv_heads,
        cdiv(dim, CHUNK_DIMS.value), value_dim, **LAUNCH_OPTIONS,
    )  # fmt: skip
    return out, lse


class Pipelines(NamedTuple):
    q: Pipeline  # an item for each chunk of its dims
    kv: KVBuffer
    # Item i is key block i's. It needs no release: a warpgroup commits only after it has used the item before.
    weights: Pipeline
    row_values: gl.shared_memory_descriptor  # beside a block's weights, their row maxima; at the end, the row sums


@gluon.jit(do_not_specialize=["tokens", "heads", "together"])
def _wide_forward(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor, out_ptr: gl.tensor,
    lse_ptr: gl.tensor, lo_ptr: gl.tensor, hi_ptr: gl.tensor, inner_scale: gl.tensor, scale: gl.float32,
    tokens: gl.int32, heads: gl.int32, together: gl.int32, GROUP: gl.constexpr, CHUNKS: gl.constexpr,
    VALUE_DIM: gl.constexpr,
) -> None:  # fmt: skip
    job = find_job(gl.program_id(0), lo_ptr, hi_ptr, tokens, together, GROUP, 1, k_desc)
    pipelines = Pipelines(
        create_tile_pipeline(q_desc, CHUNKS, 2),
        create_kv_buffer(k_desc.dtype),
        create_pipeline(q_desc.dtype, [2, WARPGROUP_ROWS, KEYS], tile_layout(16, CHUNK_KEYS), 1, 1),
        gl.allocate_shared_memory(gl.float32, [2, WARPGROUP_ROWS], VECTOR_LAYOUT),
    )
    fence_async_shared()
    pointers, scales = (out_ptr, lse_ptr, lo_ptr, hi_ptr), (inner_scale, scale)
    gl.warp_specialize(
        [
            (_attend, (pointers, scales, pipelines, job, tokens, heads, VALUE_DIM, 0)),
            (_attend, (pointers, scales, pipelines, job, tokens, heads, VALUE_DIM, 1)),
            (_load, (q_desc, k_desc, v_desc, pipelines, job, GROUP)),
        ],
        [4, 1],  # warps, and registers a thread, of all but the first role
        [240, 24],
    )
    pipelines.q.close()
    pipelines.kv.close()
    pipelines.weights.close()


@gluon.jit
def _load(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor, pipelines: Pipelines,
    job: Job, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Load Q, and then K and V in the order of their use: a block's keys come before the previous block's values."""
    CHUNKS: gl.constexpr = pipelines.q.tiles.shape[0]
    for chunk in range(CHUNKS):
        arrival = pipelines.q.expect(chunk, q_desc.block_type.nbytes)
        tile = pipelines.q.tile(chunk).reshape(q_desc.block_type.shape)
        tma_load(q_desc, [job.first_head, job.first_row, chunk * CHUNK_DIMS], arrival, tile)
    kv_head, fills = job.first_head // GROUP, 0
    for i in range(job.steps + 1):
        if i < job.steps:
            pipelines.kv.load_keys(fills, i, k_desc, kv_head, job.last_key - i * KEYS, CHUNKS)
            fills += 1
        if i > 0:
            pipelines.kv.load_values(fills, i - 1, v_desc, kv_head, job.last_key - (i - 1) * KEYS)
            fills += 1


@gluon.jit
def _attend(
    pointers: gl.tuple, scales: gl.tuple, pipelines: Pipelines, job: Job, tokens: gl.tensor, heads: gl.tensor,
    VALUE_DIM: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup. Its `row_sums` cover only its own blocks. They and `out` are in units of 2^row_max."""
    out_ptr, lse_ptr, lo_ptr, hi_ptr = pointers
    inner_scale, scale = scales
    OTHER: gl.constexpr = 1 - WARPGROUP
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(KEYS))
    lo, hi = load_rows(lo_ptr, job.first_row, tokens, KEYS), load_rows(hi_ptr, job.first_row, tokens, KEYS)
    row_max = gl.full([WARPGROUP_ROWS], LOWEST, gl.float32, ROWS)
    out, row_sums = accumulator(HALF_DIMS), thread_row_sums(accumulator(KEYS))
    for chunk in range(pipelines.q.tiles.shape[0]):
        pipelines.q.wait(chunk)

    for i in range(WARPGROUP, job.steps, 2):
        scores = _multiply_keys(pipelines, i)
        if i > 0:
            out, row_sums, row_max = _add_others_block(out, row_sums, row_max, pipelines, i - 1)
        scores = apply_softcap(scores, inner_scale)
        if (i < job.unmasked_start) | (i >= job.unmasked_stop):
            scores = apply_mask(scores, lo, hi, job.last_key - i * KEYS, -float("inf"))
        new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
        weights = gl.exp2(scores * scale - new_max[:, None])
        pipelines.weights.tiles.index(WARPGROUP).store(weights.to(pipelines.weights.tiles.dtype))
        pipelines.row_values.index(WARPGROUP).store(new_max)
        fence_async_shared()
        pipelines.weights.commit(i)
        decay, row_max = gl.exp2(row_max - new_max), new_max
        row_sums = scale_rows(row_sums, decay) + thread_row_sums(weights)
        out = _multiply_values(scale_rows(out, decay), pipelines, i, 0)
    if job.steps & 1 == WARPGROUP:  # the last block was the other's
        out, row_sums, row_max = _add_others_block(out, row_sums, row_max, pipelines, job.steps - 1)

    # The row sums cross over as two more items, in the same turns.
    row_sum = gl.convert_layout(gl.sum(row_sums, 1), ROWS)
    if job.steps & 1 == OTHER:
        pipelines.weights.wait(job.steps)
    pipelines.row_values.index(WARPGROUP).store(row_sum)
    pipelines.weights.commit(WARPGROUP)
    pipelines.weights.wait(job.steps + ((job.steps + OTHER) & 1))
    row_sum += pipelines.row_values.index(OTHER).load(ROWS)

    out = scale_rows(out, gl.where(row_sum == 0, 0.0, 1.0 / row_sum))
    store_rows(out_ptr, out, job.first_row, tokens, job.first_head, heads, VALUE_DIM, WARPGROUP * HALF_DIMS)
    if WARPGROUP == 1:
        rows = job.first_row + gl.arange(0, WARPGROUP_ROWS, ROWS)
        gl.store(lse_ptr + job.first_head * tokens + rows, (row_max + gl.log2(row_sum)) * LN_2, rows < tokens)


@gluon.jit
def _multiply_keys(pipelines: Pipelines, i: gl.tensor) -> gl.tensor:
    """Return Q @ K.T for key block i."""
    CHUNKS: gl.constexpr = pipelines.q.tiles.shape[0]
    scores = accumulator(KEYS)
    for chunk in gl.static_range(CHUNKS):
        q, k = pipelines.q.tiles.index(chunk + opaque_zero(i)), pipelines.kv.wait_for_keys(i, chunk)
        scores = warpgroup_mma(q, k.permute((1, 0)), scores, use_acc=chunk > 0, is_async=True)
        if chunk > 0:
            scores = warpgroup_mma_wait(1, deps=[scores])
            pipelines.kv.release(chunk - 1)
    scores = warpgroup_mma_wait(0, deps=[scores])
    pipelines.kv.release(CHUNKS - 1)
    return scores


@gluon.jit
def _add_others_block(
    out: gl.tensor, row_sums: gl.tensor, row_max: gl.tensor, pipelines: Pipelines, i: gl.tensor
) -> tuple:
    """Add the values of block i, whose weights the other warpgroup computes, and go on from its row maxima."""
    pipelines.weights.wait(i)
    new_max = pipelines.row_values.index(pipelines.weights.slot(i)).load(row_max.type.layout)
    decay = gl.exp2(row_max - new_max)
    return _multiply_values(scale_rows(out, decay), pipelines, i, SLOTS // 2), scale_rows(row_sums, decay), new_max


@gluon.jit
def _multiply_values(out: gl.tensor, pipelines: Pipelines, i: gl.tensor, FIRST_SLOT: gl.constexpr) -> gl.tensor:
    """Return `out` plus block i's weights times this warpgroup's half of its values."""
    CHUNKS: gl.constexpr = KEYS // CHUNK_KEYS
    weights = pipelines.weights.tiles.index(pipelines.weights.slot(i) + opaque_zero(i))
    for chunk in gl.static_range(CHUNKS):
        v = pipelines.kv.wait_for_values(i, FIRST_SLOT + chunk)
        out = warpgroup_mma(weights.slice(chunk * CHUNK_KEYS, CHUNK_KEYS, dim=1), v, out, is_async=True)
        if chunk > 0:
            out = warpgroup_mma_wait(1, deps=[out])
            pipelines.kv.release(FIRST_SLOT + chunk - 1)
    out = warpgroup_mma_wait(0, deps=[out])
    pipelines.kv.release(FIRST_SLOT + CHUNKS - 1)
    return out
