"""The persistent forward. In each program a loader warp takes jobs from a counter, and feeds 2 or 3 warpgroups."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.compat import tma_load
from longctx_kernels.attention.hopper.forward import softmax, softmax_fp8
from longctx_kernels.attention.hopper.jobs import (
    VECTOR_LAYOUT,
    Job,
    block_keys,
    count_jobs,
    create_job_pipeline,
    find_job,
    kv_heads_together,
    own_queries,
    persistent_programs,
    receive_job,
    send_job,
)
from longctx_kernels.attention.hopper.pipeline import Pipeline
from longctx_kernels.attention.hopper.quantize import BLOCK, SLAB_DIMS, quantize_inputs, scales_of_head
from longctx_kernels.attention.hopper.scores import score_scales
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    WARPGROUP_ROWS,
    create_tile_pipeline,
    load_rows,
    load_tile,
    store_rows,
    tile_descriptor,
    tile_width,
    with_tma_aligned_inputs,
)
from longctx_kernels.attention.hopper.wide import forward as wide
from longctx_kernels.attention.sparse.bits import Bits, bits_of_queries


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse`."""
    problem = with_tma_aligned_inputs(problem)
    q, k, v = problem.q, problem.k, problem.v
    width, value_width, value_dim = tile_width(q), tile_width(v), v.shape[2]
    if max(width, value_width) > 256:
        return wide.forward(problem)
    if not problem.fp8:
        keys = block_keys(max(width, value_width))
        return _launch(
            problem, tile_descriptor(k, keys, width), tile_descriptor(v, keys, value_width), value_dim, (None,) * 3
        )

    q8, k8, v8 = quantize_inputs(problem, v_in_slabs=True)
    # A block's own sum and the running one leave registers for one slab of the values at a time.
    dims, k_desc = min(value_width, SLAB_DIMS.value), tile_descriptor(k8.values, BLOCK.value, width)
    problem, scales = replace(problem, q=q8.values), (q8.scales, k8.scales, v8.scales)
    (out, lse), *others = (
        _launch(problem, k_desc, tile_descriptor(slab, dims, BLOCK.value), min(dims, value_dim - index * dims), scales)
        for index, slab in enumerate(v8.values)
    )
    return torch.cat([out, others[0][0]], 2) if others else out, lse


def _launch(
    problem: Problem, k_desc: TensorDescriptor, v_desc: TensorDescriptor, value_dim: int, scales: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    q, (tokens, heads, _), (keys, kv_heads, _) = problem.q, problem.q.shape, problem.k.shape
    out = problem.v.new_empty(tokens, heads, value_dim)
    lse = q.new_empty(heads, tokens, dtype=torch.float32)
    warpgroups, options = (3, LAUNCH_OPTIONS | {"maxnreg": 128}) if problem.fp8 else (2, LAUNCH_OPTIONS)
    jobs = count_jobs(tokens, heads, heads // kv_heads, warpgroups)
    _forward[(min(jobs, persistent_programs(problem)),)](
        tile_descriptor(q, WARPGROUP_ROWS.value, tile_width(q)), k_desc, v_desc, out, lse, problem.lo, problem.hi,
        bits_of_queries(problem), *scales, q.new_zeros(1, dtype=torch.int32), *score_scales(problem),
        tokens, keys, jobs, heads,
        kv_heads_together(jobs // kv_heads, kv_heads, q.device), heads // kv_heads, value_dim, warpgroups, **options,
    )  # fmt: skip
    return out, lse


class Pipelines(NamedTuple):
    q: Pipeline  # a slot for each warpgroup
    k: Pipeline
    v: Pipeline  # in 8 bits its tiles come and go with k's
    magic: Any  # in 8 bits, that of `softmax_fp8.make_magic_tile`
    jobs: Pipeline
    lse: gl.shared_memory_descriptor  # goes back with a job, and is NaN if that has to be repeated


@gluon.jit(do_not_specialize=["tokens", "keys", "jobs", "heads", "together"])
def _forward(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor, out_ptr: gl.tensor,
    lse_ptr: gl.tensor, lo_ptr: gl.tensor, hi_ptr: gl.tensor, bits: Bits,
    q_scales_ptr: gl.tensor, k_scales_ptr: gl.tensor,
    v_scales_ptr: gl.tensor, taken_ptr: gl.tensor, inner_scale: gl.tensor, scale: gl.float32, tokens: gl.int32,
    keys: gl.int32, jobs: gl.int32, heads: gl.int32, together: gl.int32, GROUP: gl.constexpr, VALUE_DIM: gl.constexpr,
    WARPGROUPS: gl.constexpr,
) -> None:  # fmt: skip
    STAGES: gl.constexpr = 2 if k_scales_ptr is None else 4 if k_desc.block_type.shape[2] <= 128 else 3
    pipelines = Pipelines(
        create_tile_pipeline(q_desc, WARPGROUPS, 1),
        create_tile_pipeline(k_desc, STAGES, WARPGROUPS),
        create_tile_pipeline(v_desc, STAGES, WARPGROUPS),
        None if k_scales_ptr is None else softmax_fp8.make_magic_tile(),
        create_job_pipeline(WARPGROUPS),
        gl.allocate_shared_memory(gl.float32, [2, 4 * WARPGROUP_ROWS], VECTOR_LAYOUT),
    )
    fence_async_shared()
    pointers = (out_ptr, lse_ptr, lo_ptr, hi_ptr, bits, q_scales_ptr, k_scales_ptr, v_scales_ptr)
    scales, sizes = (inner_scale, scale), (tokens, keys, heads)
    sources = (q_desc, k_desc, v_desc, lo_ptr, hi_ptr, taken_ptr)
    ALIGNED: gl.constexpr = bits is not None
    if WARPGROUPS == 2:
        gl.warp_specialize(
            [
                (_attend, (pointers, scales, pipelines, sizes, GROUP, VALUE_DIM, 0)),
                (_attend, (pointers, scales, pipelines, sizes, GROUP, VALUE_DIM, 1)),
                (_load, (sources, pipelines, tokens, jobs, together, GROUP, ALIGNED)),
            ],
            [4, 1],  # warps, and registers a thread, of all but the first role
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (pointers, scales, pipelines, sizes, GROUP, VALUE_DIM, 0)),
                (_attend, (pointers, scales, pipelines, sizes, GROUP, VALUE_DIM, 1)),
                (_attend, (pointers, scales, pipelines, sizes, GROUP, VALUE_DIM, 2)),
                (_load, (sources, pipelines, tokens, jobs, together, GROUP, ALIGNED)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
    pipelines.q.close()
    pipelines.k.close()
    pipelines.v.close()
    pipelines.jobs.close()


@gluon.jit
def _load(
    sources: gl.tuple,
    pipelines: Pipelines,
    tokens: gl.tensor,
    jobs: gl.tensor,
    together: gl.tensor,
    GROUP: gl.constexpr,
    ALIGNED: gl.constexpr,
) -> None:
    """Run the loader warp. It hands a job out again, with every step masked, if its LSE comes back as NaN."""
    q_desc, k_desc, v_desc, lo_ptr, hi_ptr, taken_ptr = sources
    WARPGROUPS: gl.constexpr = pipelines.q.tiles.shape[0]
    KEYS: gl.constexpr = k_desc.block_type.shape[1]
    V_ROWS: gl.constexpr = v_desc.block_type.shape[1]  # as many as keys, or in a slab as dims
    # After two empty jobs in a row, none is under way that could still come back.
    sent, q_items, blocks, empty_in_a_row = 0, 0, 0, 0
    # The numbers of the two jobs under way, or -1 for one that will not be repeated.
    older, newer = -1, -1
    upcoming = gl.program_id(0)
    while empty_in_a_row < 2:
        pipelines.jobs.acquire(sent)
        repeat = (older >= 0) & _has_nan(pipelines.lse.index(pipelines.jobs.slot(sent)), WARPGROUPS)
        number = gl.where(repeat, older, upcoming)
        job = find_job(number, lo_ptr, hi_ptr, tokens, together, GROUP, WARPGROUPS, k_desc, ALIGNED)
        steps = gl.where(number < jobs, job.steps, 0)
        unmasked_stop = gl.where(repeat, job.unmasked_start, job.unmasked_stop)
        send_job(
            pipelines.jobs,
            sent,
            Job(job.first_row, job.first_head, job.last_key, job.unmasked_start, unmasked_stop, steps),
        )
        sent += 1
        older, newer = newer, gl.where(repeat | (steps == 0), -1, number)
        empty_in_a_row = gl.where(steps == 0, empty_in_a_row + 1, 0)
        if steps > 0:
            for warpgroup in gl.static_range(WARPGROUPS):
                first_row, head = own_queries(job, GROUP, WARPGROUPS, warpgroup)
                load_tile(pipelines.q, q_items + warpgroup, q_desc, head, first_row)
            for i in range(steps):
                kv_head, key = job.first_head // GROUP, job.last_key - i * KEYS
                if pipelines.magic is None:
                    load_tile(pipelines.k, blocks + i, k_desc, kv_head, key)
                    load_tile(pipelines.v, blocks + i, v_desc, kv_head, key)
                else:
                    arrival = load_tile(pipelines.k, blocks + i, k_desc, kv_head, key, v_desc.block_type.nbytes)
                    slab = pipelines.v.tile(blocks + i).reshape(v_desc.block_type.shape)
                    tma_load(v_desc, [kv_head, key // (KEYS // V_ROWS), 0], arrival, slab)
            q_items += WARPGROUPS
            blocks += steps
            if not repeat:
                upcoming = gl.num_programs(0) + gl.atomic_add(taken_ptr, 1, sem="relaxed")


@gluon.jit
def _has_nan(returned: gl.shared_memory_descriptor, WARPGROUPS: gl.constexpr) -> gl.tensor:
    found = gl.zeros([WARPGROUP_ROWS], gl.int32, gl.BlockedLayout([2], [32], [1], [0]))
    for warpgroup in gl.static_range(WARPGROUPS):
        lse = returned.slice(warpgroup * WARPGROUP_ROWS, WARPGROUP_ROWS).load(found.type.layout)
        found |= (lse != lse).to(gl.int32)
    return gl.max(found, 0) != 0


@gluon.jit
def _attend(
    pointers: gl.tuple, scales: gl.tuple, pipelines: Pipelines, sizes: gl.tuple, GROUP: gl.constexpr,
    VALUE_DIM: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup: take jobs from the loader, and store their results."""
    out_ptr, lse_ptr, lo_ptr, hi_ptr, bits, q_scales_ptr, k_scales_ptr, v_scales_ptr = pointers
    tokens, keys, heads = sizes
    WARPGROUPS: gl.constexpr = pipelines.q.tiles.shape[0]
    KEYS: gl.constexpr = pipelines.k.tiles.shape[1]
    received, q_item, blocks, empty_in_a_row = 0, WARPGROUP, 0, 0
    while empty_in_a_row < 2:
        job = receive_job(pipelines.jobs, received)
        if job.steps > 0:
            first_row, head = own_queries(job, GROUP, WARPGROUPS, WARPGROUP)
            if q_scales_ptr is None:
                lo, hi = load_rows(lo_ptr, first_row, tokens, KEYS), load_rows(hi_ptr, first_row, tokens, KEYS)
                out, lse = softmax.run_job(job, q_item, blocks, (lo, hi, bits, first_row), pipelines, scales)
            else:
                quant_scales = (
                    scales_of_head(q_scales_ptr, head, tokens),
                    scales_of_head(k_scales_ptr, head // GROUP, keys),
                    scales_of_head(v_scales_ptr, head // GROUP, keys),
                )
                spans = (lo_ptr, hi_ptr, first_row, tokens)
                out, lse = softmax_fp8.run_job(job, q_item, blocks, spans, pipelines, scales, quant_scales)
            store_rows(out_ptr, out, first_row, tokens, head, heads, VALUE_DIM)
            rows = first_row + gl.arange(0, WARPGROUP_ROWS, lse.type.layout)
            gl.store(lse_ptr + head * tokens + rows, lse, rows < tokens)
            returned = pipelines.lse.index(pipelines.jobs.slot(received))
            returned.slice(WARPGROUP * WARPGROUP_ROWS, WARPGROUP_ROWS).store(gl.where(rows < tokens, lse, 0.0))
            q_item += WARPGROUPS
            blocks += job.steps
        pipelines.jobs.release(received)
        received += 1
        empty_in_a_row = gl.where(job.steps == 0, empty_in_a_row + 1, 0)
