"""dK, dV or both, and with both on request dQ as well.

A program owns 128 keys, 64 to each of two warpgroups, and walks the queries that see them, for every query head
of the group. The steps of that walk are in `key_steps.py`.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper import dq_relay
from longctx_kernels.attention.hopper.channel import Channel
from longctx_kernels.attention.hopper.compat import tma_load
from longctx_kernels.attention.hopper.factors import Factors, load_factor, room_for_originals
from longctx_kernels.attention.hopper.jobs import kv_heads_together
from longctx_kernels.attention.hopper.key_steps import walk_queries
from longctx_kernels.attention.hopper.quantize import scales_of_head
from longctx_kernels.attention.hopper.query_sums import QuerySums, block_queries
from longctx_kernels.attention.hopper.scores import score_scales
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    WARPGROUP_ROWS,
    accumulator,
    accumulator_layout,
    describe,
    describe_sums,
    load_item,
    open_tile_channel,
    room_for_vectors,
    store_rows,
    tile_width,
)
from longctx_kernels.attention.hopper.walk import KEYS, Walk, block_and_head, plan_walk, tell_position
from longctx_kernels.attention.spans import queries_of_keys
from longctx_kernels.runtime import cdiv

STAGES = gl.constexpr(2)


def key_gradients(
    problem: Problem, d_out: Tensor, factors: Factors, sums: QuerySums, dk: Tensor | None, dv: Tensor | None
) -> None:
    """Write those of `dk` and `dv` that are given, and add to `sums.dq` if there is one."""
    q, k, v = problem.q, problem.k, problem.v
    (tokens, heads, dim), (keys, kv_heads, value_dim) = q.shape, v.shape
    width, value_width = tile_width(q), tile_width(v)
    widest = max(width, value_width)
    if sums.dq is not None:
        width = value_width = widest
    queries, key_tiles = block_queries(widest), cdiv(keys, KEYS.value)
    together = kv_heads_together(key_tiles, kv_heads, q.device)
    originals = (
        describe(q, queries, width) if problem.fp8 and dk is not None else None,
        describe(k, KEYS.value, width) if problem.fp8 and sums.dq is not None else None,
        describe(d_out, queries, value_width) if problem.fp8 and dk is not None and dv is not None else None,
    )
    q_scales, _, _, do_scales = factors.scales
    query_scales = [  # with larger blocks, shared memory has no room for them
        describe_sums(scales.flatten(), [queries]) if scales is not None and queries == 64 else None
        for scales in (q_scales, do_scales)
    ]
    _key_gradients[key_tiles * together, kv_heads // together](
        describe(factors.q, queries, width), describe(factors.k, KEYS.value, width),
        None if dk is None else describe(factors.v, KEYS.value, value_width),
        describe(d_out if dk is None else factors.d_out, queries, value_width), *originals, *factors.scales,
        *query_scales, describe_sums(sums.lse, [queries]), describe_sums(sums.minus_delta, [queries]),
        None if sums.dq is None else describe_sums(sums.dq, [dq_relay.SUM_ROWS.value, 128]), dk, dv,
        *queries_of_keys(problem.lo, problem.hi, key_tiles * KEYS.value),
        None if problem.deterministic else problem.lo.new_zeros(kv_heads, key_tiles),
        *score_scales(problem), problem.scale, cdiv(tokens, queries), keys, together, heads // kv_heads, dim,
        value_dim, **LAUNCH_OPTIONS,
    )  # fmt: skip


class Channels(NamedTuple):
    k: Channel  # one item
    v: Any  # a Channel, or None without dK
    q: Channel
    do: Channel
    lse: gl.shared_memory_descriptor  # arrives with q
    minus_delta: gl.shared_memory_descriptor  # arrives with do
    relay: Any  # a Relay, or None without dQ
    q_originals: Any  # buffers, or None; each arrives with its factor
    k_originals: Any
    do_originals: Any
    q_scales: Any
    do_scales: Any


@gluon.jit(do_not_specialize=["query_blocks", "keys", "together"])
def _key_gradients(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    do_desc: tma.tensor_descriptor, original_q_desc: tma.tensor_descriptor, original_k_desc: tma.tensor_descriptor,
    original_do_desc: tma.tensor_descriptor, q_scales_ptr: gl.tensor, k_scales_ptr: gl.tensor, v_scales_ptr: gl.tensor,
    do_scales_ptr: gl.tensor, q_scales_desc: tma.tensor_descriptor, do_scales_desc: tma.tensor_descriptor,
    lse_desc: tma.tensor_descriptor, delta_desc: tma.tensor_descriptor,
    dq_desc: tma.tensor_descriptor, dk_ptr: gl.tensor, dv_ptr: gl.tensor, q_lo_ptr: gl.tensor, q_hi_ptr: gl.tensor,
    position_ptr: gl.tensor, inner_scale: gl.tensor, scale: gl.float32, dk_scale: gl.float32, query_blocks: gl.int32,
    keys: gl.int32, together: gl.int32, GROUP: gl.constexpr, DIM: gl.constexpr, VALUE_DIM: gl.constexpr,
) -> None:  # fmt: skip
    QUERIES: gl.constexpr = q_desc.block_type.shape[1]
    # With K and V at their widest, shared memory has room for only three more tiles.
    DO_STAGES: gl.constexpr = 1 if dv_ptr is None and DIM > 128 and VALUE_DIM > 128 else STAGES
    tile, kv_head = gl.program_id(0) // together, gl.program_id(1) * together + gl.program_id(0) % together
    if position_ptr is not None:
        position_ptr += kv_head * gl.cdiv(keys, KEYS) + tile
    walk = plan_walk(tile * KEYS, kv_head, q_lo_ptr, q_hi_ptr, position_ptr, GROUP, QUERIES, KEYS)
    channels = Channels(
        open_tile_channel(k_desc, 1, 2),
        None if v_desc is None else open_tile_channel(v_desc, 1, 2),
        open_tile_channel(q_desc, STAGES, 2),
        open_tile_channel(do_desc, DO_STAGES, 2),
        room_for_vectors(lse_desc, STAGES),
        room_for_vectors(delta_desc, DO_STAGES),
        None if dq_desc is None else dq_relay.open_relay(dq_desc, dk_ptr.dtype.element_ty, QUERIES),
        None if original_q_desc is None else room_for_originals(original_q_desc, STAGES),
        None if original_k_desc is None else room_for_originals(original_k_desc, 1),
        None if original_do_desc is None else room_for_originals(original_do_desc, DO_STAGES),
        None if q_scales_desc is None else room_for_vectors(q_scales_desc, STAGES),
        None if do_scales_desc is None else room_for_vectors(do_scales_desc, DO_STAGES),
    )
    fence_async_shared()
    pointers = (dk_ptr, dv_ptr, q_lo_ptr, q_hi_ptr, q_scales_ptr, k_scales_ptr, v_scales_ptr, do_scales_ptr)
    scales, sizes = (inner_scale, scale, dk_scale), (query_blocks * QUERIES, keys, gl.num_programs(1) * together)
    sources = (
        (q_desc, k_desc, v_desc, do_desc),
        (original_q_desc, original_k_desc, original_do_desc),
        (lse_desc, delta_desc, q_scales_desc, do_scales_desc),
    )
    gl.warp_specialize(
        [
            (_differentiate, (pointers, sizes, scales, channels, walk, GROUP, DIM, VALUE_DIM, 0)),
            (_differentiate, (pointers, sizes, scales, channels, walk, GROUP, DIM, VALUE_DIM, 1)),
            (_load, (sources, position_ptr, channels, walk, query_blocks, GROUP)),
            (dq_relay.add_up, (dq_desc, channels.relay, walk, query_blocks, GROUP)),
        ],
        [4, 1, 1],  # warps, and registers a thread, of all but the first role
        [240, 24, 24],
    )
    for i in gl.static_range(4):  # the others are plain buffers
        if channels[i] is not None:
            channels[i].close()
    if channels.relay is not None:
        channels.relay.ds.close()
        channels.relay.dq.close()


@gluon.jit
def _load(
    sources: gl.tuple, position_ptr: gl.tensor, channels: Channels, walk: Walk, query_blocks: gl.tensor,
    GROUP: gl.constexpr,
) -> None:  # fmt: skip
    q_desc, k_desc, v_desc, do_desc = sources[0]
    original_q_desc, original_k_desc, original_do_desc = sources[1]
    lse_desc, delta_desc, q_scales_desc, do_scales_desc = sources[2]
    QUERIES: gl.constexpr = q_desc.block_type.shape[1]
    MORE_BYTES: gl.constexpr = 4 * QUERIES * (1 if q_scales_desc is None else 2)
    load_factor(channels.k, channels.k_originals, 0, k_desc, original_k_desc, walk.kv_head, walk.first_key)
    if v_desc is not None:
        load_item(channels.v, 0, v_desc, walk.kv_head, walk.first_key)
    for i in range(walk.steps):
        block, head = block_and_head(walk, i, GROUP)
        first, padded_row = block * QUERIES, (head * query_blocks + block) * QUERIES
        arrival = load_factor(channels.q, channels.q_originals, i, q_desc, original_q_desc, head, first, MORE_BYTES)
        tma_load(lse_desc, [padded_row], arrival, channels.lse.index(channels.q.slot(i)))
        if q_scales_desc is not None:
            first_scale = scales_of_head(first, head, query_blocks * QUERIES)
            tma_load(q_scales_desc, [first_scale], arrival, channels.q_scales.index(channels.q.slot(i)))
        arrival = load_factor(channels.do, channels.do_originals, i, do_desc, original_do_desc, head, first, MORE_BYTES)
        tma_load(delta_desc, [padded_row], arrival, channels.minus_delta.index(channels.do.slot(i)))
        if do_scales_desc is not None:
            tma_load(do_scales_desc, [first_scale], arrival, channels.do_scales.index(channels.do.slot(i)))
        tell_position(position_ptr, walk, i, GROUP)


@gluon.jit
def _differentiate(
    pointers: gl.tuple, sizes: gl.tuple, scales: gl.tuple, channels: Channels, walk: Walk,
    GROUP: gl.constexpr, DIM: gl.constexpr, VALUE_DIM: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    dk_ptr, dv_ptr, q_lo_ptr, q_hi_ptr, q_scales_ptr, k_scales_ptr, v_scales_ptr, do_scales_ptr = pointers
    tokens, keys, kv_heads = sizes
    inner_scale, scale, dk_scale = scales
    first_key = walk.first_key + WARPGROUP * WARPGROUP_ROWS
    own_keys = first_key + gl.arange(
        0, WARPGROUP_ROWS, gl.SliceLayout(1, accumulator_layout(channels.q.tiles.shape[1]))
    )
    if k_scales_ptr is None:
        rounding: gl.constexpr = None
    else:
        k_scales = gl.load(scales_of_head(k_scales_ptr, walk.kv_head, keys) + own_keys)
        v_scales = gl.load(scales_of_head(v_scales_ptr, walk.kv_head, keys) + own_keys)
        rounding = (k_scales, v_scales, q_scales_ptr, do_scales_ptr, tokens)
    given = (gl.load(q_lo_ptr + own_keys), gl.load(q_hi_ptr + own_keys), channels, walk, inner_scale, scale, rounding)
    dk, dv = accumulator(channels.q.tiles.shape[2]), accumulator(channels.do.tiles.shape[2])
    channels.k.wait(0)
    if dk_ptr is not None:
        channels.v.wait(0)

    dk, dv = walk_queries(dk, dv, given, GROUP, WARPGROUP, dv_ptr is not None)

    if channels.relay is not None:
        k = channels.k.tile(0) if channels.k_originals is None else channels.k_originals.index(0)
        dq_relay.end_walk(channels.relay, walk.steps, k, WARPGROUP)
    if dk_ptr is not None:
        store_rows(dk_ptr, dk * dk_scale, first_key, keys, walk.kv_head, kv_heads, DIM)
    if dv_ptr is not None:
        store_rows(dv_ptr, dv, first_key, keys, walk.kv_head, kv_heads, VALUE_DIM)
