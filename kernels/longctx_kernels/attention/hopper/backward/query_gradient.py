"""The kernel that computes dQ alone, in a fixed order. A program takes one job of the forward's kind."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.backward.operands import Operands, allocate_originals, load_operand
from longctx_kernels.attention.hopper.backward.row_stats import RowStats, thread_order
from longctx_kernels.attention.hopper.jobs import Job, block_keys, count_jobs, find_job, kv_heads_together, own_queries
from longctx_kernels.attention.hopper.pipeline import Pipeline
from longctx_kernels.attention.hopper.quantize import scales_of_head, scales_seen
from longctx_kernels.attention.hopper.scores import (
    apply_mask,
    apply_selection,
    apply_softcap,
    apply_softcap_scaled,
    optimization_barrier,
    score_scales,
)
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    WARPGROUP_ROWS,
    accumulator,
    create_tile_pipeline,
    load_rows,
    load_tile,
    opaque_zero,
    operand,
    start_matmul,
    store_rows,
    tile_descriptor,
    tile_width,
    wait_matmul,
)
from longctx_kernels.attention.sparse.bits import Bits, bits_of_queries, words_of_queries

WARPGROUPS = gl.constexpr(2)


def query_gradient(problem: Problem, operands: Operands, stats: RowStats) -> Tensor:
    """Return dQ."""
    q, k, v, d_out, scales = operands
    (tokens, heads, dim), kv_heads = problem.q.shape, k.shape[1]
    dq = problem.q.new_empty(problem.q.shape)
    width, value_width, group = tile_width(q), tile_width(v), heads // kv_heads
    keys, jobs = block_keys(max(width, value_width)), count_jobs(tokens, heads, group, WARPGROUPS.value)
    together = kv_heads_together(jobs // kv_heads, kv_heads, q.device)
    _query_gradient[(jobs,)](
        tile_descriptor(q, WARPGROUP_ROWS.value, width), tile_descriptor(k, keys, width),
        tile_descriptor(v, keys, value_width), tile_descriptor(d_out, WARPGROUP_ROWS.value, value_width),
        tile_descriptor(problem.k, keys, width) if problem.fp8 else None, *scales, stats.lse, stats.minus_delta, dq,
        problem.lo, problem.hi, bits_of_queries(problem), *score_scales(problem), problem.scale,
        tokens, len(stats.lse) // heads, len(k), heads,
        together, group, dim, 1 if width == value_width == 256 else 2, **LAUNCH_OPTIONS,
    )  # fmt: skip
    return dq


class Pipelines(NamedTuple):
    q: Pipeline  # item w belongs to warpgroup w
    do: Pipeline
    k: Pipeline
    v: Pipeline
    k_originals: Any  # a buffer that arrives with k, or None


@gluon.jit(do_not_specialize=["tokens", "padded_tokens", "keys", "heads", "together"])
def _query_gradient(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    do_desc: tma.tensor_descriptor, original_k_desc: tma.tensor_descriptor, q_scales_ptr: gl.tensor,
    k_scales_ptr: gl.tensor, v_scales_ptr: gl.tensor, do_scales_ptr: gl.tensor, lse_ptr: gl.tensor,
    minus_delta_ptr: gl.tensor, dq_ptr: gl.tensor, lo_ptr: gl.tensor, hi_ptr: gl.tensor, bits: Bits,
    inner_scale: gl.tensor,
    scale: gl.float32, dq_scale: gl.float32, tokens: gl.int32, padded_tokens: gl.int32, keys: gl.int32, heads: gl.int32,
    together: gl.int32, GROUP: gl.constexpr, DIM: gl.constexpr, V_STAGES: gl.constexpr,
) -> None:  # fmt: skip
    job = find_job(gl.program_id(0), lo_ptr, hi_ptr, tokens, together, GROUP, WARPGROUPS, k_desc, bits is not None)
    pipelines = Pipelines(
        create_tile_pipeline(q_desc, WARPGROUPS, 1),
        create_tile_pipeline(do_desc, WARPGROUPS, 1),
        create_tile_pipeline(k_desc, 2, WARPGROUPS),
        create_tile_pipeline(v_desc, V_STAGES, WARPGROUPS),
        None if original_k_desc is None else allocate_originals(original_k_desc, 2),
    )
    fence_async_shared()
    scale_pointers = (q_scales_ptr, k_scales_ptr, v_scales_ptr, do_scales_ptr)
    pointers = (lse_ptr, minus_delta_ptr, dq_ptr, lo_ptr, hi_ptr, bits, scale_pointers)
    sizes = (tokens, padded_tokens, keys, heads)
    gl.warp_specialize(
        [
            (_compute, (pointers, sizes, pipelines, job, inner_scale, scale, dq_scale, GROUP, DIM, 0)),
            (_compute, (pointers, sizes, pipelines, job, inner_scale, scale, dq_scale, GROUP, DIM, 1)),
            (_load, (q_desc, k_desc, v_desc, do_desc, original_k_desc, pipelines, job, GROUP)),
        ],
        [4, 1],  # warps, and registers a thread, of all but the first role
        [240, 24],
    )
    for i in gl.static_range(4):  # the last is a plain buffer
        pipelines[i].close()


@gluon.jit
def _load(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    do_desc: tma.tensor_descriptor, original_k_desc: tma.tensor_descriptor, pipelines: Pipelines, job: Job,
    GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Run the loader warp: Q and dO once, then K and V for each step."""
    for warpgroup in gl.static_range(WARPGROUPS):
        first_row, head = own_queries(job, GROUP, WARPGROUPS, warpgroup)
        load_tile(pipelines.q, warpgroup, q_desc, head, first_row)
        load_tile(pipelines.do, warpgroup, do_desc, head, first_row)
    for i in range(job.steps):
        key = job.last_key - i * k_desc.block_type.shape[1]
        load_operand(pipelines.k, pipelines.k_originals, i, k_desc, original_k_desc, job.first_head // GROUP, key)
        load_tile(pipelines.v, i, v_desc, job.first_head // GROUP, key)


@gluon.jit
def _compute(
    pointers: gl.tuple, sizes: gl.tuple, pipelines: Pipelines, job: Job, inner_scale: gl.tensor, scale: gl.tensor,
    dq_scale: gl.tensor, GROUP: gl.constexpr, DIM: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup, and store its queries' dQ."""
    lse_ptr, minus_delta_ptr, dq_ptr, lo_ptr, hi_ptr, bits, scale_pointers = pointers
    q_scales_ptr, k_scales_ptr, v_scales_ptr, do_scales_ptr = scale_pointers
    tokens, padded_tokens, keys, heads = sizes
    first_row, head = own_queries(job, GROUP, WARPGROUPS, WARPGROUP)
    KEYS: gl.constexpr = pipelines.k.tiles.shape[1]
    lo, hi = load_rows(lo_ptr, first_row, tokens, KEYS), load_rows(hi_ptr, first_row, tokens, KEYS)
    rows = first_row + gl.arange(0, WARPGROUP_ROWS, lo.type.layout)
    lse = gl.load(lse_ptr + head * padded_tokens + thread_order(rows), rows < tokens, float("inf"))
    minus_delta = gl.load(minus_delta_ptr + head * padded_tokens + thread_order(rows), rows < tokens, 0.0)
    if q_scales_ptr is None:
        quant_scales: gl.constexpr = None
    else:
        quant_scales = (
            gl.load(scales_of_head(q_scales_ptr, head, tokens) + rows),
            gl.load(scales_of_head(do_scales_ptr, head, tokens) + rows),
            scales_of_head(k_scales_ptr, head // GROUP, keys),
            scales_of_head(v_scales_ptr, head // GROUP, keys),
        )
    pipelines.q.wait(WARPGROUP)
    pipelines.do.wait(WARPGROUP)
    context = (lo, hi, bits, rows, lse, minus_delta, pipelines, job, inner_scale, scale, quant_scales)
    dq = _steps(0, job.unmasked_start, accumulator(pipelines.k.tiles.shape[2]), context, WARPGROUP, True)
    dq = _steps(job.unmasked_start, job.unmasked_stop, dq, context, WARPGROUP, False)
    dq = _steps(job.unmasked_stop, job.steps, dq, context, WARPGROUP, True)
    store_rows(dq_ptr, dq * dq_scale, first_row, tokens, head, heads, DIM)


@gluon.jit
def _steps(
    start: gl.tensor, stop: gl.tensor, dq: gl.tensor, context: gl.tuple, WARPGROUP: gl.constexpr, MASKED: gl.constexpr
) -> gl.tensor:
    """Return `dq` plus the share of the key blocks `start:stop`."""
    lo, hi, bits, rows, lse, minus_delta, pipelines, job, inner_scale, scale, quant_scales = context
    KEYS: gl.constexpr = pipelines.k.tiles.shape[1]
    for i in range(start, stop):
        own, key = WARPGROUP + opaque_zero(i), job.last_key - i * KEYS
        if quant_scales is not None:
            q_scales, do_scales, k_scales_ptr, v_scales_ptr = quant_scales
            k_scales = scales_seen(k_scales_ptr, key, lo, hi, MASKED)
            v_scales = scales_seen(v_scales_ptr, key, lo, hi, MASKED)
        if bits is not None:
            words = words_of_queries(bits, rows, key, KEYS)
        q, do, k = pipelines.q.tiles.index(own), pipelines.do.tiles.index(own), pipelines.k.tile(i)
        pipelines.k.wait(i)
        scores = start_matmul(q, k)
        pipelines.v.wait(i)
        dp = start_matmul(do, pipelines.v.tile(i))
        if quant_scales is None:
            capped, outer_scales = apply_softcap(wait_matmul(scores, 1), inner_scale), scale
        else:
            capped, outer_scales = apply_softcap_scaled(wait_matmul(scores, 1), q_scales * k_scales, inner_scale, scale)
        p = gl.exp2(capped * outer_scales - lse[:, None])
        if MASKED:
            p = apply_mask(p, lo, hi, key, 0.0)
        if bits is not None:
            p = apply_selection(p, words, 0.0)
        if inner_scale is not None:
            p *= 1.0 - capped * capped
        p = optimization_barrier(p)
        pipelines.q.wait(WARPGROUP)  # passes at once
        dp = wait_matmul(dp, 0)
        if quant_scales is not None:
            dp *= (do_scales * v_scales)[:, None]
        ds = p * (dp + minus_delta[:, None])
        pipelines.v.release(i)
        if pipelines.k_originals is not None:
            k = pipelines.k_originals.index(pipelines.k.slot(i))
        dq = warpgroup_mma_wait(0, deps=[warpgroup_mma(operand(ds, k.dtype, dq.shape[1]), k, dq, is_async=True)])
        pipelines.k.release(i)
    return dq
