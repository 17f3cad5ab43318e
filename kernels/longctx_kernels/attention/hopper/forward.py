"""Forward: on each multiprocessor one loader warp takes jobs from a counter, and feeds two warpgroups.

Key blocks are walked from last to first, so the causal diagonal, which needs a mask, comes first. In bfloat16 the
maximum found there then stays fixed through the unmasked blocks: a weight may exceed 1, and loses no precision by it.
In the rare job where a sum grows too large that way, the loader hands the job out again, to be done with a running
maximum throughout.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.channel import Channel
from longctx_kernels.attention.hopper.jobs import (
    VECTOR_LAYOUT,
    Job,
    block_keys,
    count_jobs,
    find_job,
    kv_heads_together,
    open_job_channel,
    own_queries,
    receive_job,
    send_job,
)
from longctx_kernels.attention.hopper.scores import computed_by_now, hide, score_scales, squash
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    WARPGROUP_ROWS,
    accumulator,
    accumulator_layout,
    addressable,
    describe,
    from_pairs,
    load_item,
    open_tile_channel,
    operand,
    start_products,
    store_rows,
    tile_width,
    to_pairs,
)
from longctx_kernels.attention.tiling import LN_2, LOWEST
from longctx_kernels.runtime import multiprocessors

LARGEST_TOTAL = gl.constexpr(2.0**64)  # leaves as much of float32's range again for the values


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    q, k, v = (addressable(t) for t in problem[:3])
    (tokens, heads, _), (_, kv_heads, value_dim) = q.shape, v.shape
    out = q.new_empty(tokens, heads, value_dim)
    lse = q.new_empty(heads, tokens, dtype=torch.float32)
    width, value_width, group = tile_width(q), tile_width(v), heads // kv_heads
    keys, jobs = block_keys(max(width, value_width)), count_jobs(tokens, heads, group)
    _forward[(min(jobs, multiprocessors(q.device)),)](
        describe(q, WARPGROUP_ROWS.value, width), describe(k, keys, width), describe(v, keys, value_width), out, lse,
        problem.lo, problem.hi, q.new_zeros(1, dtype=torch.int32), *score_scales(problem), tokens, jobs, heads,
        kv_heads_together(jobs // kv_heads, kv_heads, q.device), group, value_dim, **LAUNCH_OPTIONS,
    )  # fmt: skip
    return out, lse


class Channels(NamedTuple):
    q: Channel  # item 2 * n + w is warpgroup w's part of job n
    k: Channel
    v: Channel
    jobs: Channel
    lse: gl.shared_memory_descriptor  # goes back with a job, and is NaN if that has to be repeated


@gluon.jit(do_not_specialize=["tokens", "jobs", "heads", "together"])
def _forward(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor, out_ptr: gl.tensor,
    lse_ptr: gl.tensor, lo_ptr: gl.tensor, hi_ptr: gl.tensor, taken_ptr: gl.tensor, inner_scale: gl.tensor,
    scale: gl.float32, tokens: gl.int32, jobs: gl.int32, heads: gl.int32, together: gl.int32, GROUP: gl.constexpr,
    VALUE_DIM: gl.constexpr,
) -> None:  # fmt: skip
    channels = Channels(
        open_tile_channel(q_desc, 2, 1),
        open_tile_channel(k_desc, 2, 2),
        open_tile_channel(v_desc, 2, 2),
        open_job_channel(),
        gl.allocate_shared_memory(gl.float32, [2, 2 * WARPGROUP_ROWS], VECTOR_LAYOUT),
    )
    fence_async_shared()
    pointers, scales = (out_ptr, lse_ptr, lo_ptr, hi_ptr), (inner_scale, scale)
    gl.warp_specialize(
        [
            (_attend, (pointers, scales, channels, tokens, heads, GROUP, VALUE_DIM, 0)),
            (_attend, (pointers, scales, channels, tokens, heads, GROUP, VALUE_DIM, 1)),
            (_load, (q_desc, k_desc, v_desc, lo_ptr, hi_ptr, taken_ptr, channels, tokens, jobs, together, GROUP)),
        ],
        [4, 1],  # warps, and registers a thread, of all but the first role
        [232, 40],
    )
    for i in gl.static_range(len(channels) - 1):  # the last is a plain buffer
        channels[i].close()


@gluon.jit
def _load(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor, lo_ptr: gl.tensor,
    hi_ptr: gl.tensor, taken_ptr: gl.tensor, channels: Channels, tokens: gl.tensor, jobs: gl.tensor,
    together: gl.tensor, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    KEYS: gl.constexpr = k_desc.block_type.shape[1]
    # After two empty jobs in a row, none is under way that could still come back.
    sent, q_items, blocks, empty_in_a_row = 0, 0, 0, 0
    # The numbers of the two jobs under way, or -1 for one that will not be repeated.
    older, newer = -1, -1
    upcoming = gl.program_id(0)
    while empty_in_a_row < 2:
        channels.jobs.acquire(sent)
        lse = channels.lse.index(channels.jobs.slot(sent)).load(gl.BlockedLayout([4], [32], [1], [0]))
        repeat = (older >= 0) & (gl.max((lse != lse).to(gl.int32), 0) != 0)
        number = gl.where(repeat, older, upcoming)
        job = find_job(number, lo_ptr, hi_ptr, tokens, together, GROUP, KEYS)
        steps = gl.where(number < jobs, job.steps, 0)
        whole_to = gl.where(repeat, job.whole_from, job.whole_to)
        send_job(channels.jobs, sent, Job(job.first_row, job.first_head, job.last_key, job.whole_from, whole_to, steps))
        sent += 1
        older, newer = newer, gl.where(repeat | (steps == 0), -1, number)
        empty_in_a_row = gl.where(steps == 0, empty_in_a_row + 1, 0)
        if steps > 0:
            for warpgroup in gl.static_range(2):
                first_row, head = own_queries(job, GROUP, warpgroup)
                load_item(channels.q, q_items + warpgroup, q_desc, head, first_row)
            for i in range(steps):
                load_item(channels.k, blocks + i, k_desc, job.first_head // GROUP, job.last_key - i * KEYS)
                load_item(channels.v, blocks + i, v_desc, job.first_head // GROUP, job.last_key - i * KEYS)
            q_items += 2
            blocks += steps
            if not repeat:
                upcoming = gl.num_programs(0) + gl.atomic_add(taken_ptr, 1, sem="relaxed")


@gluon.jit
def _attend(
    pointers: gl.tuple, scales: gl.tuple, channels: Channels, tokens: gl.tensor, heads: gl.tensor,
    GROUP: gl.constexpr, VALUE_DIM: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    out_ptr, lse_ptr, lo_ptr, hi_ptr = pointers
    KEYS: gl.constexpr = channels.k.tiles.shape[1]
    received, q_item, blocks, empty_in_a_row = 0, WARPGROUP, 0, 0
    while empty_in_a_row < 2:
        job = receive_job(channels.jobs, received)
        if job.steps > 0:
            first_row, head = own_queries(job, GROUP, WARPGROUP)
            rows = first_row + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, accumulator_layout(KEYS)))
            lo, hi = gl.load(lo_ptr + rows, rows < tokens, 0), gl.load(hi_ptr + rows, rows < tokens, 0)
            out, lse = _do_job(job, q_item, blocks, lo, hi, channels, scales)
            store_rows(out_ptr, out, first_row, tokens, head, heads, VALUE_DIM)
            gl.store(lse_ptr + head * tokens + rows, lse, rows < tokens)
            returned = channels.lse.index(channels.jobs.slot(received))
            returned.slice(WARPGROUP * WARPGROUP_ROWS, WARPGROUP_ROWS).store(gl.where(rows < tokens, lse, 0.0))
            q_item += 2
            blocks += job.steps
        channels.jobs.release(received)
        received += 1
        empty_in_a_row = gl.where(job.steps == 0, empty_in_a_row + 1, 0)


@gluon.jit
def _do_job(
    job: Job, q_item: gl.tensor, blocks: gl.tensor, lo: gl.tensor, hi: gl.tensor, channels: Channels, scales: gl.tuple
) -> tuple:
    """A warpgroup's `out` and `lse`. `blocks` of keys went through the channels before this job's."""
    inner_scale, scale = scales
    WIDTH: gl.constexpr = channels.v.tiles.shape[2]
    q = channels.q.tile(q_item)
    channels.q.wait(q_item)
    channels.k.wait(blocks)
    scores = warpgroup_mma_wait(0, deps=[start_products(q, channels.k.tile(blocks))])
    channels.k.release(blocks)
    scores = hide(squash(scores, inner_scale), lo, hi, job.last_key, -float("inf"))
    top = gl.maximum(gl.max(scores, 1) * scale, LOWEST)
    weights = gl.exp2(scores * scale - top[:, None])
    channels.v.wait(blocks)

    given = (job, blocks, q, lo, hi, channels, inner_scale, scale)
    state = _steps(
        1,
        job.whole_from,
        (accumulator(WIDTH), to_pairs(weights, q.dtype), top, _threads_sums(weights)),
        given,
        True,
        False,
    )
    out, pairs, top, totals = _steps(job.whole_from, job.whole_to, state, given, False, q.dtype == gl.bfloat16)
    totals = gl.where(totals < LARGEST_TOTAL, totals, float("nan"))
    out, pairs, top, totals = _steps(job.whole_to, job.steps, (out, pairs, top, totals), given, True, False)
    channels.q.release(q_item)

    last = blocks + job.steps - 1
    pending_out = warpgroup_mma(
        operand(from_pairs(pairs, q.dtype), q.dtype, WIDTH), channels.v.tile(last), out, is_async=True
    )
    total = gl.convert_layout(gl.sum(totals, 1), top.type.layout)
    out = warpgroup_mma_wait(0, deps=[pending_out])
    channels.v.release(last)
    return _times_rows(out, gl.where(total == 0, 0.0, 1.0 / total)), (top + gl.log2(total)) * LN_2


@gluon.jit
def _steps(
    start: gl.tensor, stop: gl.tensor, state: gl.tuple, given: gl.tuple, MASKED: gl.constexpr, FIXED_TOP: gl.constexpr
) -> tuple:
    """Step i takes the softmax of key block i, in base 2, while the weights of block i - 1 multiply its values."""
    job, blocks, q, lo, hi, channels, inner_scale, scale = given
    out, pairs, top, totals = state
    for i in range(blocks + start, blocks + stop):
        p = operand(from_pairs(pairs, q.dtype), q.dtype, out.shape[1])
        k, v = channels.k.tile(i), channels.v.tile(i - 1)
        channels.k.wait(i)
        pending_scores = start_products(q, k)
        pending_out = warpgroup_mma(p, v, out, is_async=True)
        scores = squash(warpgroup_mma_wait(1, deps=[pending_scores]), inner_scale)
        channels.k.release(i)
        if MASKED:
            scores = hide(scores, lo, hi, job.last_key - (i - blocks) * scores.shape[1], -float("inf"))
        if not FIXED_TOP:
            new_top = gl.maximum(top, gl.max(scores, 1) * scale)
            decay, top = gl.exp2(top - new_top), new_top
            totals = _times_rows(totals, decay)
        weights = gl.exp2(scores * scale - top[:, None])
        totals = computed_by_now(totals + _threads_sums(weights))
        channels.v.wait(i)
        out = warpgroup_mma_wait(0, deps=[pending_out])
        channels.v.release(i - 1)
        pairs = to_pairs(weights, q.dtype)
        if not FIXED_TOP:
            out = _times_rows(out, decay)
    return out, pairs, top, totals


@gluon.jit
def _threads_sums(weights: gl.tensor) -> gl.tensor:
    """[64, 4]: each of the four threads that share a row sums its own columns."""
    return gl.sum(gl.sum(weights.reshape([WARPGROUP_ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _times_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return tile * gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout))[:, None]
