"""The grouped product on an H100 or H200, as a persistent, warp-specialised Gluon kernel.

A job is [128, 256] of the result. A loader warpgroup takes jobs from a counter, and runs ahead of the two warpgroups
that multiply, so the next job's operands arrive while this one is stored. TMA cannot gather rows, so the loader's
threads copy those themselves. The low-rank update is one more short step through the same pipeline.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longctx_kernels.attention.hopper.compat import reinterpret, tma_load, tma_store, warpgroup_barrier
from longctx_kernels.attention.hopper.pipeline import Pipeline, create_pipeline
from longctx_kernels.attention.hopper.tiles import LAUNCH_OPTIONS, WARPGROUP_ROWS, accumulator, tile_layout
from longctx_kernels.experts.contract import Routing, Update
from longctx_kernels.experts.triton.routing import TILE
from longctx_kernels.experts.triton.settings import RANK_STEP, block_of
from longctx_kernels.runtime import launching_on, multiprocessors

BLOCK_COLUMNS = gl.constexpr(256)
STEP = gl.constexpr(64)  # of the inner dimension
STAGES = gl.constexpr(4)
_SLICE = gl.constexpr(64)  # columns of the result that are stored at a time
_LOADER_THREADS = gl.constexpr(128)
_copy_to_shared = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)  # renamed after Triton 3.6


def multiply(routing: Routing, x: Tensor, weight: Tensor, gathered: bool, update: Update | None, out: Tensor) -> None:
    """Write the product to `out`."""
    (experts, inner, columns), inner_is_dense = weight.shape, weight.stride(1) == 1
    if inner_is_dense:
        weight_desc = _descriptor(weight.mT, [1, BLOCK_COLUMNS.value, STEP.value])
    else:
        weight_desc = _descriptor(weight, [1, STEP.value, BLOCK_COLUMNS.value])
    low_rank_desc = update and _descriptor(update.low_rank, [TILE.value, RANK_STEP.value])
    factor_desc = update and _descriptor(update.factor, [1, RANK_STEP.value, BLOCK_COLUMNS.value])
    with launching_on(x.device):
        _hopper_product[(multiprocessors(x.device),)](
            x if gathered else _descriptor(x, [TILE.value, STEP.value]), weight_desc, low_rank_desc, factor_desc,
            _descriptor(out, [WARPGROUP_ROWS.value, _SLICE.value]), routing.tokens if gathered else None,
            routing.tile_experts, routing.starts, x.new_zeros(1, dtype=torch.int32), experts, inner, columns,
            update.factor.shape[1] if update else 0, inner_is_dense, **LAUNCH_OPTIONS,
        )  # fmt: skip


def _descriptor(tensor: Tensor, tile: list[int]) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, tile, tile_layout(16, tile[-1], len(tile)))


class Buffers(NamedTuple):
    weights: Pipeline
    rows: gl.shared_memory_descriptor  # a tile of x for each slot of `weights`, which arrives on the same barrier
    results: gl.shared_memory_descriptor  # two slices on their way out for each warpgroup
    jobs: Pipeline


@gluon.jit
def _hopper_product(
    x: gl.tensor, weight_desc: tma.tensor_descriptor, low_rank_desc: tma.tensor_descriptor,
    factor_desc: tma.tensor_descriptor, out_desc: tma.tensor_descriptor, tokens_ptr: gl.tensor,
    tile_experts_ptr: gl.tensor, starts_ptr: gl.tensor, taken_ptr: gl.tensor, EXPERTS: gl.constexpr,
    INNER: gl.constexpr, COLUMNS: gl.constexpr, RANK: gl.constexpr, INNER_IS_DENSE: gl.constexpr,
) -> None:  # fmt: skip
    """`x` is a pointer if its rows are gathered by `tokens_ptr`, and otherwise a descriptor."""
    DTYPE: gl.constexpr = weight_desc.dtype
    LAYOUT: gl.constexpr = tile_layout(16, STEP)
    GATHERS: gl.constexpr = tokens_ptr is not None
    WEIGHTS: gl.constexpr = [STAGES, weight_desc.block_type.shape[1], weight_desc.block_type.shape[2]]
    buffers = Buffers(
        create_pipeline(DTYPE, WEIGHTS, LAYOUT, 1 + _LOADER_THREADS if GATHERS else 1, 2),
        gl.allocate_shared_memory(DTYPE, [STAGES, TILE, STEP], LAYOUT),
        gl.allocate_shared_memory(DTYPE, [4, WARPGROUP_ROWS, _SLICE], LAYOUT),
        create_pipeline(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]), 1, 2),
    )
    fence_async_shared()
    tiles = gl.load(starts_ptr + EXPERTS) // TILE
    sources = (x, weight_desc, low_rank_desc, factor_desc, tokens_ptr, tile_experts_ptr, taken_ptr)
    gl.warp_specialize(
        [
            (_compute, (out_desc, buffers, tiles, INNER, COLUMNS, RANK, INNER_IS_DENSE, GATHERS, 0)),
            (_compute, (out_desc, buffers, tiles, INNER, COLUMNS, RANK, INNER_IS_DENSE, GATHERS, 1)),
            (_load, (sources, buffers, tiles, INNER, COLUMNS, RANK, INNER_IS_DENSE)),
        ],
        [4, 4],  # warps, and registers a thread, of all but the first role
        [216, 72],
    )
    buffers.weights.close()
    buffers.jobs.close()


@gluon.jit
def _load(
    sources: gl.tuple, buffers: Buffers, tiles: gl.tensor, INNER: gl.constexpr, COLUMNS: gl.constexpr,
    RANK: gl.constexpr, INNER_IS_DENSE: gl.constexpr,
) -> None:  # fmt: skip
    x, weight_desc, low_rank_desc, factor_desc, tokens_ptr, tile_experts_ptr, taken_ptr = sources
    COLUMN_BLOCKS: gl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])  # 16 bytes a thread
    pipeline = buffers.weights
    job, sent, item = gl.program_id(0), 0, 0
    while job < tiles * COLUMN_BLOCKS:
        tile, column_block = block_of(job, tiles, COLUMN_BLOCKS)
        expert, first_column = gl.load(tile_experts_ptr + tile), column_block * BLOCK_COLUMNS
        if tokens_ptr is not None:
            tokens = gl.load(tokens_ptr + tile * TILE + gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT)))[:, None]
            inner = gl.arange(0, STEP, gl.SliceLayout(0, LAYOUT))[None, :]
            x_ptrs = x + tokens.to(gl.int64) * INNER + inner
        _send_job(buffers.jobs, sent, job)
        sent += 1
        for first in range(0, INNER, STEP):
            pipeline.acquire(item)
            rows = buffers.rows.index(pipeline.slot(item))
            if tokens_ptr is None:
                arrival = pipeline.expect(item, weight_desc.block_type.nbytes + x.block_type.nbytes)
                tma_load(x, [tile * TILE, first], arrival, rows)
            else:
                arrival = pipeline.expect(item, weight_desc.block_type.nbytes)
            weights = pipeline.tile(item).reshape(weight_desc.block_type.shape)
            if INNER_IS_DENSE:
                tma_load(weight_desc, [expert, first_column, first], arrival, weights)
            else:
                tma_load(weight_desc, [expert, first, first_column], arrival, weights)
            if tokens_ptr is not None:  # what is masked becomes zeros
                _copy_to_shared(rows, x_ptrs + first, (tokens >= 0) & (inner < INNER - first))
                async_copy.mbarrier_arrive(arrival, increment_count=False)
            item += 1
        if low_rank_desc is not None:
            for first in range(0, RANK, RANK_STEP):
                pipeline.acquire(item)
                low_rank, factor = _as_update(buffers, item)
                arrival = pipeline.expect(item, low_rank_desc.block_type.nbytes + factor_desc.block_type.nbytes)
                tma_load(low_rank_desc, [tile * TILE, first], arrival, low_rank)
                factor = factor.reshape(factor_desc.block_type.shape)
                tma_load(factor_desc, [expert, first, first_column], arrival, factor)
                if tokens_ptr is not None:
                    async_copy.mbarrier_arrive(arrival, increment_count=False)
                item += 1
        job = gl.num_programs(0) + gl.atomic_add(taken_ptr, 1, sem="relaxed")
    _send_job(buffers.jobs, sent, -1)


@gluon.jit
def _compute(
    out_desc: tma.tensor_descriptor, buffers: Buffers, tiles: gl.tensor, INNER: gl.constexpr, COLUMNS: gl.constexpr,
    RANK: gl.constexpr, INNER_IS_DENSE: gl.constexpr, GATHERS: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup, which owns 64 of each job's rows."""
    pipeline = buffers.weights
    received, item = 0, 0
    job = _receive_job(buffers.jobs, received)
    while job >= 0:
        total = warpgroup_mma_init(accumulator(BLOCK_COLUMNS))
        for first in range(0, INNER, STEP):
            rows, weights = buffers.rows.index(pipeline.slot(item)), pipeline.tile(item)
            right = weights.permute((1, 0)) if INNER_IS_DENSE else weights
            total = _step(pipeline, item, rows, right, total, GATHERS, WARPGROUP)
            pipeline.release(item - 1, first > 0)
            item += 1
        if RANK > 0:
            for _ in range(0, RANK, RANK_STEP):
                low_rank, factor = _as_update(buffers, item)
                total = _step(pipeline, item, low_rank, factor, total, False, WARPGROUP)
                pipeline.release(item - 1)
                item += 1
        result = warpgroup_mma_wait(0, deps=[total])
        pipeline.release(item - 1)
        tile, column_block = block_of(job, tiles, (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS)
        first_row = tile * TILE + WARPGROUP * WARPGROUP_ROWS
        _store(out_desc, buffers.results, result.to(out_desc.dtype), first_row, column_block * BLOCK_COLUMNS, WARPGROUP)
        received += 1
        job = _receive_job(buffers.jobs, received)
    tma.store_wait(0)


@gluon.jit
def _step(
    pipeline: Pipeline, item: gl.tensor, left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor,
    total: gl.tensor, GATHERED: gl.constexpr, WARPGROUP: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Start an item's product once it has arrived, and wait for the one before it."""
    pipeline.wait(item)
    if GATHERED:  # by threads, whose writes the tensor cores see only after a fence
        fence_async_shared()
    total = warpgroup_mma(left.slice(WARPGROUP * WARPGROUP_ROWS, WARPGROUP_ROWS), right, total, is_async=True)
    return warpgroup_mma_init(warpgroup_mma_wait(1, deps=[total]))


@gluon.jit
def _as_update(buffers: Buffers, item: gl.tensor) -> tuple:
    """Return the start of an item's two tiles, in the shapes of a step of the low-rank update."""
    PARTS: gl.constexpr = STEP // RANK_STEP
    rows, weights = buffers.rows.index(buffers.weights.slot(item)), buffers.weights.tile(item)
    low_rank = reinterpret(rows, rows.dtype, [PARTS, TILE, RANK_STEP], tile_layout(16, RANK_STEP))
    factor = reinterpret(weights, rows.dtype, [PARTS, RANK_STEP, BLOCK_COLUMNS], tile_layout(16, BLOCK_COLUMNS))
    return low_rank.index(0), factor.index(0)


@gluon.jit
def _store(
    out_desc: tma.tensor_descriptor, results: gl.shared_memory_descriptor, result: gl.tensor, first_row: gl.tensor,
    first_column: gl.tensor, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Store a warpgroup's result in slices, since shared memory has no room for all of it beside the pipeline."""
    left, right = _halves(result)
    slices = _halves(left) + _halves(right)
    for i in gl.static_range(len(slices)):
        buffer = results.index(2 * WARPGROUP + i % 2)
        tma.store_wait(1)
        warpgroup_barrier()
        buffer.store(slices[i])
        fence_async_shared()
        warpgroup_barrier()
        tma_store(out_desc, [first_row, first_column + i * _SLICE], buffer)


@gluon.jit
def _halves(tile: gl.tensor) -> tuple:
    return gl.split(tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute((0, 2, 1)))


@gluon.jit
def _send_job(jobs: Pipeline, i: gl.tensor, job: gl.tensor) -> None:
    jobs.acquire(i)
    jobs.tile(i).store(gl.full([1], job, gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
    warpgroup_barrier()
    jobs.commit(i)


@gluon.jit
def _receive_job(jobs: Pipeline, i: gl.tensor) -> gl.tensor:
    jobs.wait(i)
    job = gl.max(jobs.tile(i).load(gl.BlockedLayout([1], [32], [4], [0])), 0)
    warpgroup_barrier()
    jobs.release(i)
    return job
