"""A warpgroup's part of a forward job, in 16 bits.

Key blocks are walked from last to first, so the causal diagonal, which needs a mask, comes first. In bfloat16 the
maximum found there then stays fixed through the unmasked blocks: a weight may exceed 1, and loses no precision by it.
In the rare job where a sum grows too large that way the LSE comes out NaN, and the loader hands the job out again, to
be done with a running maximum throughout.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.hopper.jobs import Job
from longctx_kernels.attention.hopper.scores import computed_by_now, hide, squash
from longctx_kernels.attention.hopper.tiles import (
    accumulator,
    finish_products,
    from_pairs,
    operand,
    start_products,
    threads_sums,
    times_rows,
    to_pairs,
)
from longctx_kernels.attention.tiling import LN_2, LOWEST

LARGEST_TOTAL = gl.constexpr(2.0**64)  # leaves as much of float32's range again for the values


@gluon.jit
def do_job(
    job: Job, q_item: gl.tensor, blocks: gl.tensor, lo: gl.tensor, hi: gl.tensor, channels: gl.tuple, scales: gl.tuple
) -> tuple:
    """A warpgroup's `out` and `lse`. `blocks` of keys went through the channels before this job's."""
    inner_scale, scale = scales
    WIDTH: gl.constexpr = channels.v.tiles.shape[2]
    q = channels.q.tile(q_item)
    channels.q.wait(q_item)
    channels.k.wait(blocks)
    scores = finish_products(start_products(q, channels.k.tile(blocks)), 0)
    channels.k.release(blocks)
    scores = hide(squash(scores, inner_scale), lo, hi, job.last_key, -float("inf"))
    top = gl.maximum(gl.max(scores, 1) * scale, LOWEST)
    weights = gl.exp2(scores * scale - top[:, None])
    channels.v.wait(blocks)

    given = (job, blocks, q, lo, hi, channels, inner_scale, scale)
    state = (accumulator(WIDTH), to_pairs(weights, q.dtype), top, threads_sums(weights))
    state = _steps(1, job.whole_from, state, given, True, False)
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
    return times_rows(out, gl.where(total == 0, 0.0, 1.0 / total)), (top + gl.log2(total)) * LN_2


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
        scores = squash(finish_products(pending_scores, 1), inner_scale)
        channels.k.release(i)
        if MASKED:
            scores = hide(scores, lo, hi, job.last_key - (i - blocks) * scores.shape[1], -float("inf"))
        if not FIXED_TOP:
            new_top = gl.maximum(top, gl.max(scores, 1) * scale)
            decay, top = gl.exp2(top - new_top), new_top
            totals = times_rows(totals, decay)
        weights = gl.exp2(scores * scale - top[:, None])
        totals = computed_by_now(totals + threads_sums(weights))
        channels.v.wait(i)
        out = warpgroup_mma_wait(0, deps=[pending_out])
        channels.v.release(i - 1)
        pairs = to_pairs(weights, q.dtype)
        if not FIXED_TOP:
            out = times_rows(out, decay)
    return out, pairs, top, totals
