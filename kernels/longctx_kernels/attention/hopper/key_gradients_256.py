"""dK and dV in one kernel at head dims from 136 to 256, where a warpgroup's registers hold only one of them.

A program owns 64 keys, and walks the queries that see them. One warpgroup computes P and dV. It hands P through shared
memory to the other, which computes dP, dS and dK. Scores are transposed, so that P and dS feed their products from
registers.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.channel import Channel, open_channel
from longctx_kernels.attention.hopper.compat import tma_load
from longctx_kernels.attention.hopper.jobs import kv_heads_together
from longctx_kernels.attention.hopper.query_sums import QuerySums, load_columns
from longctx_kernels.attention.hopper.scores import hide, score_scales, squash
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    accumulator,
    accumulator_layout,
    describe,
    describe_sums,
    load_item,
    opaque_zero,
    open_tile_channel,
    operand,
    room_for_vectors,
    store_rows,
    tile_width,
)
from longctx_kernels.attention.hopper.walk import Walk, block_and_head, plan_walk, tell_position
from longctx_kernels.attention.spans import queries_of_keys
from longctx_kernels.runtime import cdiv

KEYS = gl.constexpr(64)
QUERIES = gl.constexpr(64)  # in a step
STAGES = gl.constexpr(2)
_SLICE = gl.constexpr(64)
_HELD_SLICES = gl.constexpr(2)  # of K or of V, as many as the registers have room for


def key_gradients_256(problem: Problem, d_out: Tensor, sums: QuerySums) -> tuple[Tensor, Tensor]:
    """Return dK and dV. TMA must be able to address q, k, v and `d_out`."""
    q, k, v = problem.q, problem.k, problem.v
    (tokens, heads, dim), (keys, kv_heads, value_dim) = q.shape, v.shape
    dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
    key_tiles = cdiv(keys, KEYS.value)
    together = kv_heads_together(key_tiles, kv_heads, q.device)
    _key_gradients_256[key_tiles * together, kv_heads // together](
        *(describe(t, KEYS.value, tile_width(t)) for t in (q, k, v, d_out)),
        describe_sums(sums.lse, [QUERIES.value]), describe_sums(sums.minus_delta, [QUERIES.value]), dk, dv,
        *queries_of_keys(problem.lo, problem.hi, key_tiles * KEYS.value),
        None if problem.deterministic else problem.lo.new_zeros(kv_heads, key_tiles),
        *score_scales(problem), problem.scale, cdiv(tokens, QUERIES.value), keys, together, heads // kv_heads, dim,
        value_dim, **LAUNCH_OPTIONS,
    )  # fmt: skip
    return dk, dv


class Channels(NamedTuple):
    k: Channel  # one item
    v: Channel
    q: Channel
    do: Channel
    weights: Channel  # P in float32, times the softcap's slope if there is one
    lse: gl.shared_memory_descriptor  # arrives with q
    minus_delta: gl.shared_memory_descriptor  # arrives with do


@gluon.jit(do_not_specialize=["query_blocks", "keys", "together"])
def _key_gradients_256(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    do_desc: tma.tensor_descriptor, lse_desc: tma.tensor_descriptor, delta_desc: tma.tensor_descriptor,
    dk_ptr: gl.tensor, dv_ptr: gl.tensor, q_lo_ptr: gl.tensor, q_hi_ptr: gl.tensor, position_ptr: gl.tensor,
    inner_scale: gl.tensor, scale: gl.float32, dk_scale: gl.float32, query_blocks: gl.int32, keys: gl.int32,
    together: gl.int32, GROUP: gl.constexpr, DIM: gl.constexpr, VALUE_DIM: gl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head = gl.program_id(0) // together, gl.program_id(1) * together + gl.program_id(0) % together
    if position_ptr is not None:
        position_ptr += kv_head * gl.cdiv(keys, KEYS) + tile
    walk = plan_walk(tile * KEYS, kv_head, q_lo_ptr, q_hi_ptr, position_ptr, GROUP, QUERIES, KEYS)
    channels = Channels(
        open_tile_channel(k_desc, 1, 1),
        open_tile_channel(v_desc, 1, 1),
        open_tile_channel(q_desc, STAGES, 2),
        open_tile_channel(do_desc, STAGES, 2),
        open_channel(gl.float32, [STAGES, 8, 512], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]), 1, 1),
        room_for_vectors(lse_desc, STAGES),
        room_for_vectors(delta_desc, STAGES),
    )
    fence_async_shared()
    sizes, sources = (keys, gl.num_programs(1) * together), (q_desc, k_desc, v_desc, do_desc, lse_desc, delta_desc)
    scales = (inner_scale, scale)
    gl.warp_specialize(
        [
            (_key_gradient, (dk_ptr, sizes, dk_scale, channels, walk, DIM)),
            (_value_gradient, (dv_ptr, q_lo_ptr, q_hi_ptr, sizes, scales, channels, walk, GROUP, VALUE_DIM)),
            (_load, (sources, position_ptr, channels, walk, query_blocks, GROUP)),
        ],
        [4, 1],  # warps, and registers a thread, of all but the first role
        [240, 24],
    )
    for i in gl.static_range(5):  # the others are plain buffers
        channels[i].close()


@gluon.jit
def _load(
    sources: gl.tuple, position_ptr: gl.tensor, channels: Channels, walk: Walk, query_blocks: gl.tensor,
    GROUP: gl.constexpr,
) -> None:  # fmt: skip
    q_desc, k_desc, v_desc, do_desc, lse_desc, delta_desc = sources
    load_item(channels.k, 0, k_desc, walk.kv_head, walk.first_key)
    load_item(channels.v, 0, v_desc, walk.kv_head, walk.first_key)
    for i in range(walk.steps):
        block, head = block_and_head(walk, i, GROUP)
        padded_row = (head * query_blocks + block) * QUERIES
        arrival = load_item(channels.q, i, q_desc, head, block * QUERIES, lse_desc.block_type.nbytes)
        tma_load(lse_desc, [padded_row], arrival, channels.lse.index(channels.q.slot(i)))
        arrival = load_item(channels.do, i, do_desc, head, block * QUERIES, delta_desc.block_type.nbytes)
        tma_load(delta_desc, [padded_row], arrival, channels.minus_delta.index(channels.do.slot(i)))
        tell_position(position_ptr, walk, i, GROUP)


@gluon.jit
def _value_gradient(
    dv_ptr: gl.tensor, q_lo_ptr: gl.tensor, q_hi_ptr: gl.tensor, sizes: gl.tuple, scales: gl.tuple, channels: Channels,
    walk: Walk, GROUP: gl.constexpr, VALUE_DIM: gl.constexpr,
) -> None:  # fmt: skip
    keys, kv_heads = sizes
    given = (_hold(channels.k), q_lo_ptr, q_hi_ptr, scales, channels, walk)
    dv = _value_steps(0, walk.whole_from, accumulator(channels.do.tiles.shape[2]), given, GROUP, True)
    dv = _value_steps(walk.whole_from, walk.whole_to, dv, given, GROUP, False)
    dv = _value_steps(walk.whole_to, walk.steps, dv, given, GROUP, True)
    store_rows(dv_ptr, dv, walk.first_key, keys, walk.kv_head, kv_heads, VALUE_DIM)


@gluon.jit
def _value_steps(
    start: gl.tensor, stop: gl.tensor, dv: gl.tensor, given: gl.tuple, GROUP: gl.constexpr, MASKED: gl.constexpr
) -> gl.tensor:
    held, q_lo_ptr, q_hi_ptr, scales, channels, walk = given
    inner_scale, scale = scales
    if MASKED:
        own_keys = walk.first_key + gl.arange(0, KEYS, gl.SliceLayout(1, accumulator_layout(QUERIES)))
        q_lo, q_hi = gl.load(q_lo_ptr + own_keys), gl.load(q_hi_ptr + own_keys)
    for i in range(start, stop):
        k, q, do = channels.k.tiles.index(opaque_zero(i)), channels.q.tile(i), channels.do.tile(i)
        channels.q.wait(i)
        lse = load_columns(channels.lse.index(channels.q.slot(i)))
        scores = _start_products(held, k, q, accumulator(QUERIES), False)
        channels.do.wait(i)
        channels.weights.acquire(i)
        squashed = squash(warpgroup_mma_wait(0, deps=[scores]), inner_scale)
        p = gl.exp2(squashed * scale - lse)
        if MASKED:
            p = hide(p, q_lo, q_hi, (walk.last_block - i // GROUP) * QUERIES, 0.0)
        p_operand = operand(p, do.dtype, dv.shape[1])
        if inner_scale is not None:
            p *= 1.0 - squashed * squashed
        channels.weights.tile(i).store(_in_register_order(p))
        dv = warpgroup_mma(p_operand, do, dv, is_async=True)
        channels.weights.publish(i)
        channels.q.release(i)
        dv, p_operand = warpgroup_mma_wait(0, deps=[dv, p_operand])
        channels.do.release(i)
    return dv


@gluon.jit
def _key_gradient(
    dk_ptr: gl.tensor, sizes: gl.tuple, dk_scale: gl.tensor, channels: Channels, walk: Walk, DIM: gl.constexpr
) -> None:
    keys, kv_heads = sizes
    held, dk = _hold(channels.v), accumulator(channels.q.tiles.shape[2])
    for i in range(walk.steps):
        v, q, do = channels.v.tiles.index(opaque_zero(i)), channels.q.tile(i), channels.do.tile(i)
        channels.do.wait(i)
        minus_delta = load_columns(channels.minus_delta.index(channels.do.slot(i)))
        dp = _start_products(held, v, do, minus_delta.broadcast_to(KEYS, QUERIES), True)
        channels.q.wait(i)
        channels.weights.wait(i)
        p = _from_register_order(channels.weights.tile(i).load(_REGISTER_ORDER))
        ds = operand(p * warpgroup_mma_wait(0, deps=[dp]), q.dtype, dk.shape[1])
        dk = warpgroup_mma(ds, q, dk, is_async=True)
        channels.do.release(i)
        channels.weights.release(i)
        dk, ds = warpgroup_mma_wait(0, deps=[dk, ds])
        channels.q.release(i)
    store_rows(dk_ptr, dk * dk_scale, walk.first_key, keys, walk.kv_head, kv_heads, DIM)


@gluon.jit
def _hold(channel: Channel) -> tuple:
    """Wait for K or V, and return its first slices of dims in registers, where each step need not read them again."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(QUERIES), 2)
    channel.wait(0)
    held = ()
    for n in gl.static_range(_HELD_SLICES):
        if n * _SLICE < channel.tiles.shape[2]:
            held += (channel.tiles.index(0).slice(n * _SLICE, _SLICE, dim=1).load(LAYOUT),)  # type: ignore[assignment]
    return held


@gluon.jit
def _start_products(
    held: gl.tuple, rows: gl.shared_memory_descriptor, columns: gl.shared_memory_descriptor, initial: gl.tensor,
    ADD: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Start rows @ columns.T, on top of `initial` if ADD. The first slices of `rows` are `held` in registers."""
    SLICES: gl.constexpr = rows.shape[1] // _SLICE
    products = initial
    for n in gl.static_range(SLICES):
        right = columns.slice(n * _SLICE, _SLICE, dim=1).permute((1, 0))
        if n < len(held):
            products = warpgroup_mma(held[n], right, products, use_acc=ADD or n > 0, is_async=True)
        else:
            left = rows.slice(n * _SLICE, _SLICE, dim=1)
            products = warpgroup_mma(left, right, products, use_acc=ADD or n > 0, is_async=True)
    return products


# Each thread has four consecutive numbers of every row, so P crosses in 16-byte accesses without bank conflicts.
_REGISTER_ORDER = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0]))


@gluon.jit
def _in_register_order(tile: gl.tensor) -> gl.tensor:
    return tile.reshape([4, 2, 8, 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([8, 512])


@gluon.jit
def _from_register_order(tile: gl.tensor) -> gl.tensor:
    tile = tile.reshape([8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([KEYS, QUERIES])
    return gl.convert_layout(tile, accumulator_layout(QUERIES), assert_trivial=True)
