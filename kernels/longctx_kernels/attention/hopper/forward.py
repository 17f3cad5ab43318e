"""Forward: on each multiprocessor one loader warp takes jobs from a counter, and feeds 2 or 3 warpgroups."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper import softmax, softmax_fp8
from longctx_kernels.attention.hopper.channel import Channel
from longctx_kernels.attention.hopper.compat import tma_load
from longctx_kernels.attention.hopper.jobs import (
    VECTOR_LAYOUT,
    Job,
    block_keys,
    count_jobs,
    find_job,
    kv_heads_together,
    open_job_channel,
    own_queries,
    persistent_programs,
    receive_job,
    send_job,
)
from longctx_kernels.attention.hopper.quantize import BLOCK, SLAB_DIMS, quantize_inputs, scales_of_head
from longctx_kernels.attention.hopper.scores import score_scales
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    WARPGROUP_ROWS,
    describe,
    load_item,
    load_rows,
    open_tile_channel,
    store_rows,
    tile_width,
    with_addressable_inputs,
)
from longctx_kernels.attention.hopper.wide import forward as wide


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    problem = with_addressable_inputs(problem)
    q, k, v = problem.q, problem.k, problem.v
    width, value_width, value_dim = tile_width(q), tile_width(v), v.shape[2]
    if max(width, value_width) > 256:
        return wide.forward(problem)
    if not problem.fp8:
        keys = block_keys(max(width, value_width))
        return _launch(problem, describe(k, keys, width), describe(v, keys, value_width), value_dim, (None,) * 3)

    q8, k8, v8 = quantize_inputs(problem, v_in_slabs=True)
    # A block's own sum and the running one leave registers for one slab of the values at a time.
    dims, k_desc = min(value_width, SLAB_DIMS.value), describe(k8.values, BLOCK.value, width)
    problem, scales = replace(problem, q=q8.values), (q8.scales, k8.scales, v8.scales)
    (out, lse), *others = (
        _launch(problem, k_desc, describe(slab, dims, BLOCK.value), min(dims, value_dim - index * dims), scales)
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
        describe(q, WARPGROUP_ROWS.value, tile_width(q)), k_desc, v_desc, out, lse, problem.lo, problem.hi, *scales,
        q.new_zeros(1, dtype=torch.int32), *score_scales(problem), tokens, keys, jobs, heads,
        kv_heads_together(jobs // kv_heads, kv_heads, q.device), heads // kv_heads, value_dim, warpgroups, **options,
    )  # fmt: skip
    return out, lse


class Channels(NamedTuple):
    q: Channel  # a slot for each warpgroup
    k: Channel
    v: Channel  # in 8 bits its tiles come and go with k's
    ballast: Any  # in 8 bits, that of `softmax_fp8.make_ballast`
    jobs: Channel
    lse: gl.shared_memory_descriptor  # goes back with a job, and is NaN if that has to be repeated


@gluon.jit(do_not_specialize=["tokens", "keys", "jobs", "heads", "together"])
def _forward(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor, out_ptr: gl.tensor,
    lse_ptr: gl.tensor, lo_ptr: gl.tensor, hi_ptr: gl.tensor, q_scales_ptr: gl.tensor, k_scales_ptr: gl.tensor,
    v_scales_ptr: gl.tensor, taken_ptr: gl.tensor, inner_scale: gl.tensor, scale: gl.float32, tokens: gl.int32,
    keys: gl.int32, jobs: gl.int32, heads: gl.int32, together: gl.int32, GROUP: gl.constexpr, VALUE_DIM: gl.constexpr,
    WARPGROUPS: gl.constexpr,
) -> None:  # fmt: skip
    STAGES: gl.constexpr = 2 if k_scales_ptr is None else 4 if k_desc.block_type.shape[2] <= 128 else 3
    channels = Channels(
        open_tile_channel(q_desc, WARPGROUPS, 1),
        open_tile_channel(k_desc, STAGES, WARPGROUPS),
        open_tile_channel(v_desc, STAGES, WARPGROUPS),
        None if k_scales_ptr is None else softmax_fp8.make_ballast(),
        open_job_channel(WARPGROUPS),
        gl.allocate_shared_memory(gl.float32, [2, 4 * WARPGROUP_ROWS], VECTOR_LAYOUT),
    )
    fence_async_shared()
    pointers = (out_ptr, lse_ptr, lo_ptr, hi_ptr, q_scales_ptr, k_scales_ptr, v_scales_ptr)
    scales, sizes = (inner_scale, scale), (tokens, keys, heads)
    sources = (q_desc, k_desc, v_desc, lo_ptr, hi_ptr, taken_ptr)
    if WARPGROUPS == 2:
        gl.warp_specialize(
            [
                (_attend, (pointers, scales, channels, sizes, GROUP, VALUE_DIM, 0)),
                (_attend, (pointers, scales, channels, sizes, GROUP, VALUE_DIM, 1)),
                (_load, (sources, channels, tokens, jobs, together, GROUP)),
            ],
            [4, 1],  # warps, and registers a thread, of all but the first role
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (pointers, scales, channels, sizes, GROUP, VALUE_DIM, 0)),
                (_attend, (pointers, scales, channels, sizes, GROUP, VALUE_DIM, 1)),
                (_attend, (pointers, scales, channels, sizes, GROUP, VALUE_DIM, 2)),
                (_load, (sources, channels, tokens, jobs, together, GROUP)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
    channels.q.close()
    channels.k.close()
    channels.v.close()
    channels.jobs.close()


@gluon.jit
def _load(
    sources: gl.tuple, channels: Channels, tokens: gl.tensor, jobs: gl.tensor, together: gl.tensor, GROUP: gl.constexpr
) -> None:
    q_desc, k_desc, v_desc, lo_ptr, hi_ptr, taken_ptr = sources
    WARPGROUPS: gl.constexpr = channels.q.tiles.shape[0]
    KEYS: gl.constexpr = k_desc.block_type.shape[1]
    V_ROWS: gl.constexpr = v_desc.block_type.shape[1]  # as many as keys, or in a slab as dims
    # After two empty jobs in a row, none is under way that could still come back.
    sent, q_items, blocks, empty_in_a_row = 0, 0, 0, 0
    # The numbers of the two jobs under way, or -1 for one that will not be repeated.
    older, newer = -1, -1
    upcoming = gl.program_id(0)
    while empty_in_a_row < 2:
        channels.jobs.acquire(sent)
        repeat = (older >= 0) & _has_nan(channels.lse.index(channels.jobs.slot(sent)), WARPGROUPS)
        number = gl.where(repeat, older, upcoming)
        job = find_job(number, lo_ptr, hi_ptr, tokens, together, GROUP, WARPGROUPS, k_desc)
        steps = gl.where(number < jobs, job.steps, 0)
        whole_to = gl.where(repeat, job.whole_from, job.whole_to)
        send_job(channels.jobs, sent, Job(job.first_row, job.first_head, job.last_key, job.whole_from, whole_to, steps))
        sent += 1
        older, newer = newer, gl.where(repeat | (steps == 0), -1, number)
        empty_in_a_row = gl.where(steps == 0, empty_in_a_row + 1, 0)
        if steps > 0:
            for warpgroup in gl.static_range(WARPGROUPS):
                first_row, head = own_queries(job, GROUP, WARPGROUPS, warpgroup)
                load_item(channels.q, q_items + warpgroup, q_desc, head, first_row)
            for i in range(steps):
                kv_head, key = job.first_head // GROUP, job.last_key - i * KEYS
                if channels.ballast is None:
                    load_item(channels.k, blocks + i, k_desc, kv_head, key)
                    load_item(channels.v, blocks + i, v_desc, kv_head, key)
                else:
                    arrival = load_item(channels.k, blocks + i, k_desc, kv_head, key, v_desc.block_type.nbytes)
                    slab = channels.v.tile(blocks + i).reshape(v_desc.block_type.shape)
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
    pointers: gl.tuple, scales: gl.tuple, channels: Channels, sizes: gl.tuple, GROUP: gl.constexpr,
    VALUE_DIM: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    out_ptr, lse_ptr, lo_ptr, hi_ptr, q_scales_ptr, k_scales_ptr, v_scales_ptr = pointers
    tokens, keys, heads = sizes
    WARPGROUPS: gl.constexpr = channels.q.tiles.shape[0]
    KEYS: gl.constexpr = channels.k.tiles.shape[1]
    received, q_item, blocks, empty_in_a_row = 0, WARPGROUP, 0, 0
    while empty_in_a_row < 2:
        job = receive_job(channels.jobs, received)
        if job.steps > 0:
            first_row, head = own_queries(job, GROUP, WARPGROUPS, WARPGROUP)
            if q_scales_ptr is None:
                lo, hi = load_rows(lo_ptr, first_row, tokens, KEYS), load_rows(hi_ptr, first_row, tokens, KEYS)
                out, lse = softmax.do_job(job, q_item, blocks, lo, hi, channels, scales)
            else:
                rounding = (
                    scales_of_head(q_scales_ptr, head, tokens),
                    scales_of_head(k_scales_ptr, head // GROUP, keys),
                    scales_of_head(v_scales_ptr, head // GROUP, keys),
                )
                spans = (lo_ptr, hi_ptr, first_row, tokens)
                out, lse = softmax_fp8.do_job(job, q_item, blocks, spans, channels, scales, rounding)
            store_rows(out_ptr, out, first_row, tokens, head, heads, VALUE_DIM)
            rows = first_row + gl.arange(0, WARPGROUP_ROWS, lse.type.layout)
            gl.store(lse_ptr + head * tokens + rows, lse, rows < tokens)
            returned = channels.lse.index(channels.jobs.slot(received))
            returned.slice(WARPGROUP * WARPGROUP_ROWS, WARPGROUP_ROWS).store(gl.where(rows < tokens, lse, 0.0))
            q_item += WARPGROUPS
            blocks += job.steps
        channels.jobs.release(received)
        received += 1
        empty_in_a_row = gl.where(job.steps == 0, empty_in_a_row + 1, 0)
