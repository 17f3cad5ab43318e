"""A warpgroup's part of a forward job, in 16 bits.

Key blocks are walked from last to first, so the causal diagonal, which needs a mask, comes first. In bfloat16 the
maximum found there then stays fixed through the unmasked blocks: a weight may exceed 1, and loses no precision by it.
In the rare job where a sum grows too large that way the LSE comes out NaN, and the loader hands the job out again, to
be done with a running maximum throughout. So is every job with a selection, whose diagonal may hold none of its keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.hopper.jobs import Job
from longctx_kernels.attention.hopper.scores import (
    apply_mask,
    apply_selection,
    apply_softcap,
    optimization_barrier,
    row_numbers,
)
from longctx_kernels.attention.hopper.tiles import (
    accumulator,
    from_pairs,
    operand,
    scale_rows,
    start_matmul,
    thread_row_sums,
    to_pairs,
    wait_matmul,
)
from longctx_kernels.attention.sparse.bits import words_of_queries
from longctx_kernels.attention.tiling import LN_2, LOWEST

MAX_ROW_SUM = gl.constexpr(2.0**64)  # leaves as much of float32's range again for the values


@gluon.jit
def run_job(
    job: Job, q_item: gl.tensor, blocks: gl.tensor, masks: gl.tuple, pipelines: gl.tuple, scales: gl.tuple
) -> tuple:
    """Return a warpgroup's `out` and `lse`. `blocks` of keys went through the pipelines before this job's."""
    inner_scale, scale = scales
    lo, hi, bits, first_row = masks
    KEYS: gl.constexpr = pipelines.k.tiles.shape[1]
    WIDTH: gl.constexpr = pipelines.v.tiles.shape[2]
    q = pipelines.q.tile(q_item)
    if bits is not None:
        words = words_of_queries(bits, row_numbers(first_row, KEYS), job.last_key, KEYS)
    pipelines.q.wait(q_item)
    pipelines.k.wait(blocks)
    scores = wait_matmul(start_matmul(q, pipelines.k.tile(blocks)), 0)
    pipelines.k.release(blocks)
    scores = apply_mask(apply_softcap(scores, inner_scale), lo, hi, job.last_key, -float("inf"))
    if bits is not None:
        scores = apply_selection(scores, words, -float("inf"))
    row_max = gl.maximum(gl.max(scores, 1) * scale, LOWEST)
    weights = gl.exp2(scores * scale - row_max[:, None])
    pipelines.v.wait(blocks)

    context = (job, blocks, q, masks, pipelines, inner_scale, scale)
    state = (accumulator(WIDTH), to_pairs(weights, q.dtype), row_max, thread_row_sums(weights))
    state = _steps(1, job.unmasked_start, state, context, True, False)
    out, pairs, row_max, row_sums = _steps(
        job.unmasked_start, job.unmasked_stop, state, context, False, q.dtype == gl.bfloat16 and bits is None
    )
    row_sums = gl.where(row_sums < MAX_ROW_SUM, row_sums, float("nan"))
    out, pairs, row_max, row_sums = _steps(
        job.unmasked_stop, job.steps, (out, pairs, row_max, row_sums), context, True, False
    )
    pipelines.q.release(q_item)

    last = blocks + job.steps - 1
    pending_out = warpgroup_mma(
        operand(from_pairs(pairs, q.dtype), q.dtype, WIDTH), pipelines.v.tile(last), out, is_async=True
    )
    row_sum = gl.convert_layout(gl.sum(row_sums, 1), row_max.type.layout)
    out = warpgroup_mma_wait(0, deps=[pending_out])
    pipelines.v.release(last)
    return scale_rows(out, gl.where(row_sum == 0, 0.0, 1.0 / row_sum)), (row_max + gl.log2(row_sum)) * LN_2


@gluon.jit
def _steps(
    start: gl.tensor, stop: gl.tensor, state: gl.tuple, context: gl.tuple, MASKED: gl.constexpr, FIXED_MAX: gl.constexpr
) -> tuple:
    """Run the steps `start:stop`.

    Step i takes the softmax of key block i, in base 2, while the weights of block i - 1 multiply its values.
    """
    job, blocks, q, masks, pipelines, inner_scale, scale = context
    out, pairs, row_max, row_sums = state
    lo, hi, bits, first_row = masks
    KEYS: gl.constexpr = pipelines.k.tiles.shape[1]
    for i in range(blocks + start, blocks + stop):
        if bits is not None:
            words = words_of_queries(bits, row_numbers(first_row, KEYS), job.last_key - (i - blocks) * KEYS, KEYS)
        p = operand(from_pairs(pairs, q.dtype), q.dtype, out.shape[1])
        k, v = pipelines.k.tile(i), pipelines.v.tile(i - 1)
        pipelines.k.wait(i)
        pending_scores = start_matmul(q, k)
        pending_out = warpgroup_mma(p, v, out, is_async=True)
        scores = apply_softcap(wait_matmul(pending_scores, 1), inner_scale)
        pipelines.k.release(i)
        if MASKED:
            scores = apply_mask(scores, lo, hi, job.last_key - (i - blocks) * scores.shape[1], -float("inf"))
        if bits is not None:
            scores = apply_selection(scores, words, -float("inf"))
        if not FIXED_MAX:
            new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
            decay, row_max = gl.exp2(row_max - new_max), new_max
            row_sums = scale_rows(row_sums, decay)
        weights = gl.exp2(scores * scale - row_max[:, None])
        row_sums = optimization_barrier(row_sums + thread_row_sums(weights))
        pipelines.v.wait(i)
        out = warpgroup_mma_wait(0, deps=[pending_out])
        pipelines.v.release(i - 1)
        pairs = to_pairs(weights, q.dtype)
        if not FIXED_MAX:
            out = scale_rows(out, decay)
    return out, pairs, row_max, row_sums
