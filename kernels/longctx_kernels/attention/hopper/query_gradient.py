"""dQ by itself, with no sum shared between programs. A program does one job of the forward's kind."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.channel import Channel
from longctx_kernels.attention.hopper.factors import Factors, load_factor, room_for_originals
from longctx_kernels.attention.hopper.jobs import Job, block_keys, count_jobs, find_job, kv_heads_together, own_queries
from longctx_kernels.attention.hopper.quantize import scales_of_head, scales_seen
from longctx_kernels.attention.hopper.query_sums import QuerySums, place_of
from longctx_kernels.attention.hopper.scores import computed_by_now, hide, score_scales, squash, squash_scaled
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    WARPGROUP_ROWS,
    accumulator,
    describe,
    finish_products,
    load_item,
    load_rows,
    opaque_zero,
    open_tile_channel,
    operand,
    start_products,
    store_rows,
    tile_width,
)

WARPGROUPS = gl.constexpr(2)


def query_gradient(problem: Problem, factors: Factors, sums: QuerySums) -> Tensor:
    q, k, v, d_out, scales = factors
    (tokens, heads, dim), kv_heads = problem.q.shape, k.shape[1]
    dq = problem.q.new_empty(problem.q.shape)
    width, value_width, group = tile_width(q), tile_width(v), heads // kv_heads
    keys, jobs = block_keys(max(width, value_width)), count_jobs(tokens, heads, group, WARPGROUPS.value)
    together = kv_heads_together(jobs // kv_heads, kv_heads, q.device)
    _query_gradient[(jobs,)](
        describe(q, WARPGROUP_ROWS.value, width), describe(k, keys, width), describe(v, keys, value_width),
        describe(d_out, WARPGROUP_ROWS.value, value_width), describe(problem.k, keys, width) if problem.fp8 else None,
        *scales, sums.lse, sums.minus_delta, dq, problem.lo, problem.hi, *score_scales(problem), problem.scale, tokens,
        len(sums.lse) // heads, len(k), heads, together, group, dim,
        1 if width == value_width == 256 else 2, **LAUNCH_OPTIONS,
    )  # fmt: skip
    return dq


class Channels(NamedTuple):
    q: Channel  # item w belongs to warpgroup w
    do: Channel
    k: Channel
    v: Channel
    k_originals: Any  # a buffer that arrives with k, or None


@gluon.jit(do_not_specialize=["tokens", "padded_tokens", "keys", "heads", "together"])
def _query_gradient(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    do_desc: tma.tensor_descriptor, original_k_desc: tma.tensor_descriptor, q_scales_ptr: gl.tensor,
    k_scales_ptr: gl.tensor, v_scales_ptr: gl.tensor, do_scales_ptr: gl.tensor, lse_ptr: gl.tensor,
    minus_delta_ptr: gl.tensor, dq_ptr: gl.tensor, lo_ptr: gl.tensor, hi_ptr: gl.tensor, inner_scale: gl.tensor,
    scale: gl.float32, dq_scale: gl.float32, tokens: gl.int32, padded_tokens: gl.int32, keys: gl.int32, heads: gl.int32,
    together: gl.int32, GROUP: gl.constexpr, DIM: gl.constexpr, V_STAGES: gl.constexpr,
) -> None:  # fmt: skip
    job = find_job(gl.program_id(0), lo_ptr, hi_ptr, tokens, together, GROUP, WARPGROUPS, k_desc)
    channels = Channels(
        open_tile_channel(q_desc, WARPGROUPS, 1),
        open_tile_channel(do_desc, WARPGROUPS, 1),
        open_tile_channel(k_desc, 2, WARPGROUPS),
        open_tile_channel(v_desc, V_STAGES, WARPGROUPS),
        None if original_k_desc is None else room_for_originals(original_k_desc, 2),
    )
    fence_async_shared()
    pointers = (
        lse_ptr,
        minus_delta_ptr,
        dq_ptr,
        lo_ptr,
        hi_ptr,
        q_scales_ptr,
        k_scales_ptr,
        v_scales_ptr,
        do_scales_ptr,
    )
    sizes = (tokens, padded_tokens, keys, heads)
    gl.warp_specialize(
        [
            (_differentiate, (pointers, sizes, channels, job, inner_scale, scale, dq_scale, GROUP, DIM, 0)),
            (_differentiate, (pointers, sizes, channels, job, inner_scale, scale, dq_scale, GROUP, DIM, 1)),
            (_load, (q_desc, k_desc, v_desc, do_desc, original_k_desc, channels, job, GROUP)),
        ],
        [4, 1],  # warps, and registers a thread, of all but the first role
        [240, 24],
    )
    for i in gl.static_range(4):  # the last is a plain buffer
        channels[i].close()


@gluon.jit
def _load(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    do_desc: tma.tensor_descriptor, original_k_desc: tma.tensor_descriptor, channels: Channels, job: Job,
    GROUP: gl.constexpr,
) -> None:  # fmt: skip
    for warpgroup in gl.static_range(WARPGROUPS):
        first_row, head = own_queries(job, GROUP, WARPGROUPS, warpgroup)
        load_item(channels.q, warpgroup, q_desc, head, first_row)
        load_item(channels.do, warpgroup, do_desc, head, first_row)
    for i in range(job.steps):
        key = job.last_key - i * k_desc.block_type.shape[1]
        load_factor(channels.k, channels.k_originals, i, k_desc, original_k_desc, job.first_head // GROUP, key)
        load_item(channels.v, i, v_desc, job.first_head // GROUP, key)


@gluon.jit
def _differentiate(
    pointers: gl.tuple, sizes: gl.tuple, channels: Channels, job: Job, inner_scale: gl.tensor, scale: gl.tensor,
    dq_scale: gl.tensor, GROUP: gl.constexpr, DIM: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    lse_ptr, minus_delta_ptr, dq_ptr, lo_ptr, hi_ptr, q_scales_ptr, k_scales_ptr, v_scales_ptr, do_scales_ptr = pointers
    tokens, padded_tokens, keys, heads = sizes
    first_row, head = own_queries(job, GROUP, WARPGROUPS, WARPGROUP)
    KEYS: gl.constexpr = channels.k.tiles.shape[1]
    lo, hi = load_rows(lo_ptr, first_row, tokens, KEYS), load_rows(hi_ptr, first_row, tokens, KEYS)
    rows = first_row + gl.arange(0, WARPGROUP_ROWS, lo.type.layout)
    lse = gl.load(lse_ptr + head * padded_tokens + place_of(rows), rows < tokens, float("inf"))
    minus_delta = gl.load(minus_delta_ptr + head * padded_tokens + place_of(rows), rows < tokens, 0.0)
    if q_scales_ptr is None:
        rounding: gl.constexpr = None
    else:
        rounding = (
            gl.load(scales_of_head(q_scales_ptr, head, tokens) + rows),
            gl.load(scales_of_head(do_scales_ptr, head, tokens) + rows),
            scales_of_head(k_scales_ptr, head // GROUP, keys),
            scales_of_head(v_scales_ptr, head // GROUP, keys),
        )
    channels.q.wait(WARPGROUP)
    channels.do.wait(WARPGROUP)
    given = (lo, hi, lse, minus_delta, channels, job, inner_scale, scale, rounding)
    dq = _steps(0, job.whole_from, accumulator(channels.k.tiles.shape[2]), given, WARPGROUP, True)
    dq = _steps(job.whole_from, job.whole_to, dq, given, WARPGROUP, False)
    dq = _steps(job.whole_to, job.steps, dq, given, WARPGROUP, True)
    store_rows(dq_ptr, dq * dq_scale, first_row, tokens, head, heads, DIM)


@gluon.jit
def _steps(
    start: gl.tensor, stop: gl.tensor, dq: gl.tensor, given: gl.tuple, WARPGROUP: gl.constexpr, MASKED: gl.constexpr
) -> gl.tensor:
    lo, hi, lse, minus_delta, channels, job, inner_scale, scale, rounding = given
    KEYS: gl.constexpr = channels.k.tiles.shape[1]
    for i in range(start, stop):
        own, key = WARPGROUP + opaque_zero(i), job.last_key - i * KEYS
        if rounding is not None:
            q_scales, do_scales, k_scales_ptr, v_scales_ptr = rounding
            k_scales = scales_seen(k_scales_ptr, key, lo, hi, MASKED)
            v_scales = scales_seen(v_scales_ptr, key, lo, hi, MASKED)
        q, do, k = channels.q.tiles.index(own), channels.do.tiles.index(own), channels.k.tile(i)
        channels.k.wait(i)
        scores = start_products(q, k)
        channels.v.wait(i)
        dp = start_products(do, channels.v.tile(i))
        if rounding is None:
            squashed, outer_scales = squash(finish_products(scores, 1), inner_scale), scale
        else:
            squashed, outer_scales = squash_scaled(finish_products(scores, 1), q_scales * k_scales, inner_scale, scale)
        p = gl.exp2(squashed * outer_scales - lse[:, None])
        if MASKED:
            p = hide(p, lo, hi, key, 0.0)
        if inner_scale is not None:
            p *= 1.0 - squashed * squashed
        p = computed_by_now(p)
        channels.q.wait(WARPGROUP)  # passes at once
        dp = finish_products(dp, 0)
        if rounding is not None:
            dp *= (do_scales * v_scales)[:, None]
        ds = p * (dp + minus_delta[:, None])
        channels.v.release(i)
        if channels.k_originals is not None:
            k = channels.k_originals.index(channels.k.slot(i))
        dq = warpgroup_mma_wait(0, deps=[warpgroup_mma(operand(ds, k.dtype, dq.shape[1]), k, dq, is_async=True)])
        channels.k.release(i)
    return dq
