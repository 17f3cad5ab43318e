"""Backward: five matrix products a step, in one kernel.

A program owns 128 keys, 64 to each of two warpgroups, and walks the queries that see them, for every query head
of the group. Scores are computed transposed, so P and dS stay in registers for dV and dK. Only dS passes through
shared memory, for dQ: each warpgroup computes half of its columns, and the copy engine adds them up in float32.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.channel import Channel, open_channel
from longctx_kernels.attention.hopper.compat import tma_add, tma_load
from longctx_kernels.attention.hopper.query_sums import QUERIES, finish, prepare
from longctx_kernels.attention.hopper.tiles import (
    DIM,
    LAUNCH_OPTIONS,
    TILE_LAYOUT,
    WARPGROUP_ROWS,
    accumulator_layout,
    addressable,
    describe,
    load_tile,
    visible,
)
from longctx_kernels.attention.spans import queries_of_keys
from longctx_kernels.attention.tiling import LN_2, LOG2_E, blocks_seen

KEYS = gl.constexpr(128)
DQ_ROWS = gl.constexpr(32)  # a warpgroup's 64 x 64 part of dQ, as rows of the [*, 128] sum


def backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = Backward(out, lse, d_out, d_lse)
    dk, dv = gradients.add(problem)
    return gradients.query_gradient(problem.q, problem.scale), dk, dv


class Backward:
    """The backward of one set of queries, whose keys may come in several parts."""

    def __init__(self, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> None:
        self._d_out = addressable(d_out)
        self._sums = prepare(out, lse, self._d_out, d_lse)

    def add(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Add these keys' share to dQ, and return their dK and dV."""
        q, k, v = (addressable(t) for t in problem[:3])
        (tokens, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
        sums, key_tiles = self._sums, triton.cdiv(keys, KEYS.value)
        q_lo, q_hi = queries_of_keys(problem.lo, problem.hi, key_tiles * KEYS.value)
        dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
        _backward[key_tiles, kv_heads](
            describe(q, QUERIES.value), describe(k, KEYS.value), describe(v, KEYS.value),
            describe(self._d_out, QUERIES.value), _describe_sum(sums.lse, [QUERIES.value]),
            _describe_sum(sums.delta, [QUERIES.value]), _describe_sum(sums.dq, [DQ_ROWS.value, dim]),
            dk, dv, q_lo, q_hi, problem.scale * LOG2_E.value, triton.cdiv(tokens, QUERIES.value), keys,
            heads // kv_heads, **LAUNCH_OPTIONS,
        )  # fmt: skip
        return dk, dv

    def query_gradient(self, q: Tensor, scale: float) -> Tensor:
        return finish(self._sums, q, scale)


def _describe_sum(tensor: Tensor, tile: list[int]) -> TensorDescriptor:
    unswizzled = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=len(tile))
    return TensorDescriptor.from_tensor(tensor, tile, unswizzled)


class Work(NamedTuple):
    """Step i takes query block `first_block + i // GROUP`. Steps `whole_from:whole_to` need no mask."""

    first_key: gl.tensor
    kv_head: gl.tensor
    first_block: gl.tensor
    whole_from: gl.tensor
    whole_to: gl.tensor
    steps: gl.tensor


class Channels(NamedTuple):
    k: Channel  # one item
    v: Channel
    q: Channel  # releasing an item also frees that step's dO, LSE, delta and, for the step after next, dS
    do: Channel
    ds: Channel
    dq: Channel  # item 2 * i + w is warpgroup w's part of step i
    lse: gl.shared_memory_descriptor  # arrives with q
    delta: gl.shared_memory_descriptor  # arrives with do


@gluon.jit(do_not_specialize=["query_blocks", "keys"])
def _backward(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    do_desc: tma.tensor_descriptor, lse_desc: tma.tensor_descriptor, delta_desc: tma.tensor_descriptor,
    dq_desc: tma.tensor_descriptor, dk_ptr: gl.tensor, dv_ptr: gl.tensor, q_lo_ptr: gl.tensor, q_hi_ptr: gl.tensor,
    scale: gl.float32, query_blocks: gl.int32, keys: gl.int32, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    first_key = gl.program_id(0) * KEYS
    start, whole_start, whole_stop, stop = blocks_seen(q_lo_ptr, q_hi_ptr, first_key, first_key + KEYS - 1, QUERIES)
    whole_from, whole_to = (whole_start - start) * GROUP, (whole_stop - start) * GROUP
    work = Work(first_key, gl.program_id(1), start, whole_from, whole_to, (stop - start) * GROUP)
    channels = Channels(
        open_channel(q_desc.dtype, [1, KEYS, DIM], TILE_LAYOUT, 1, 2),
        open_channel(q_desc.dtype, [1, KEYS, DIM], TILE_LAYOUT, 1, 2),
        open_channel(q_desc.dtype, [2, QUERIES, DIM], TILE_LAYOUT, 1, 2),
        open_channel(q_desc.dtype, [2, QUERIES, DIM], TILE_LAYOUT, 1, 2),
        open_channel(q_desc.dtype, [2, KEYS, QUERIES], TILE_LAYOUT, 2, 2),
        open_channel(gl.float32, [2, DQ_ROWS, DIM], gl.constexpr(dq_desc.layout), 1, 1),
        gl.allocate_shared_memory(gl.float32, [2, QUERIES], lse_desc.layout),
        gl.allocate_shared_memory(gl.float32, [2, QUERIES], delta_desc.layout),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_differentiate, (dk_ptr, dv_ptr, q_lo_ptr, q_hi_ptr, channels, work, scale, keys, GROUP, 0)),
            (_differentiate, (dk_ptr, dv_ptr, q_lo_ptr, q_hi_ptr, channels, work, scale, keys, GROUP, 1)),
            (_load, (q_desc, k_desc, v_desc, do_desc, lse_desc, delta_desc, channels, work, query_blocks, GROUP)),
            (_add_dq, (dq_desc, channels.dq, work, query_blocks, GROUP)),
        ],
        [4, 1, 1],  # warps, and registers a thread, of all but the first role
        [240, 24, 24],
    )
    for i in gl.static_range(len(channels) - 2):  # the last two are plain buffers
        channels[i].close()


@gluon.jit
def _block_and_head(work: Work, i: gl.tensor, GROUP: gl.constexpr) -> tuple:
    return work.first_block + i // GROUP, work.kv_head * GROUP + i % GROUP


@gluon.jit
def _load(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    do_desc: tma.tensor_descriptor, lse_desc: tma.tensor_descriptor, delta_desc: tma.tensor_descriptor,
    channels: Channels, work: Work, query_blocks: gl.tensor, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    load_tile(k_desc, work.kv_head, work.first_key, channels.k.expect(0, k_desc.block_type.nbytes), channels.k.tile(0))
    load_tile(v_desc, work.kv_head, work.first_key, channels.v.expect(0, v_desc.block_type.nbytes), channels.v.tile(0))
    BYTES: gl.constexpr = q_desc.block_type.nbytes + lse_desc.block_type.nbytes
    for i in range(work.steps):
        block, head = _block_and_head(work, i, GROUP)
        padded_row = (head * query_blocks + block) * QUERIES
        channels.q.acquire(i)
        arrival = channels.q.expect(i, BYTES)
        load_tile(q_desc, head, block * QUERIES, arrival, channels.q.tile(i))
        tma_load(lse_desc, [padded_row], arrival, channels.lse.index(channels.q.slot(i)))
        arrival = channels.do.expect(i, BYTES)
        load_tile(do_desc, head, block * QUERIES, arrival, channels.do.tile(i))
        tma_load(delta_desc, [padded_row], arrival, channels.delta.index(channels.do.slot(i)))


@gluon.jit
def _add_dq(
    dq_desc: tma.tensor_descriptor, dq: Channel, work: Work, query_blocks: gl.tensor, GROUP: gl.constexpr
) -> None:
    for i in range(work.steps):
        block, head = _block_and_head(work, i, GROUP)
        padded_row = (head * query_blocks + block) * QUERIES
        for warpgroup in gl.static_range(2):
            dq.wait(2 * i + warpgroup)
            tma_add(dq_desc, [padded_row + warpgroup * DQ_ROWS, 0], dq.tile(warpgroup))
        for warpgroup in gl.static_range(2):
            tma.store_wait(1 - warpgroup)
            dq.release(warpgroup)


@gluon.jit
def _differentiate(
    dk_ptr: gl.tensor, dv_ptr: gl.tensor, q_lo_ptr: gl.tensor, q_hi_ptr: gl.tensor, channels: Channels, work: Work,
    scale: gl.tensor, keys: gl.tensor, GROUP: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    GRADIENT: gl.constexpr = accumulator_layout(DIM)
    first_key = work.first_key + WARPGROUP * WARPGROUP_ROWS
    own_keys = first_key + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, accumulator_layout(QUERIES)))
    q_lo, q_hi = gl.load(q_lo_ptr + own_keys), gl.load(q_hi_ptr + own_keys)
    dk = gl.zeros([WARPGROUP_ROWS, DIM], gl.float32, GRADIENT)
    dv = gl.zeros([WARPGROUP_ROWS, DIM], gl.float32, GRADIENT)
    channels.k.wait(0)
    channels.v.wait(0)
    dk, dv = _steps(0, work.whole_from, dk, dv, q_lo, q_hi, channels, work, scale, GROUP, WARPGROUP, True)
    dk, dv = _steps(work.whole_from, work.whole_to, dk, dv, q_lo, q_hi, channels, work, scale, GROUP, WARPGROUP, False)
    dk, dv = _steps(work.whole_to, work.steps, dk, dv, q_lo, q_hi, channels, work, scale, GROUP, WARPGROUP, True)

    rows = (first_key + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, GRADIENT)))[:, None]
    dims = gl.arange(0, DIM, gl.SliceLayout(0, GRADIENT))[None, :]
    offsets = (rows.to(gl.int64) * gl.num_programs(1) + work.kv_head) * DIM + dims
    gl.store(dk_ptr + offsets, (dk * (scale * LN_2)).to(dk_ptr.dtype.element_ty), rows < keys)
    gl.store(dv_ptr + offsets, dv.to(dv_ptr.dtype.element_ty), rows < keys)


@gluon.jit
def _steps(
    start: gl.tensor, stop: gl.tensor, dk: gl.tensor, dv: gl.tensor, q_lo: gl.tensor, q_hi: gl.tensor,
    channels: Channels, work: Work, scale: gl.tensor, GROUP: gl.constexpr, WARPGROUP: gl.constexpr,
    MASKED: gl.constexpr,
) -> tuple:  # fmt: skip
    SCORES: gl.constexpr = accumulator_layout(QUERIES)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, dk.type.layout, 2)
    OWN: gl.constexpr = WARPGROUP * WARPGROUP_ROWS
    zeros = gl.zeros([WARPGROUP_ROWS, QUERIES], gl.float32, SCORES)
    for i in range(start, stop):
        only = i >> 30  # always 0, but the compiler would otherwise hoist 24 descriptors and spill
        k, v = channels.k.tiles.index(only), channels.v.tiles.index(only)
        q, do = channels.q.tile(i), channels.do.tile(i)

        channels.q.wait(i)
        scores = warpgroup_mma(k.slice(OWN, WARPGROUP_ROWS), q.permute((1, 0)), zeros, use_acc=False, is_async=True)
        lse = channels.lse.index(channels.q.slot(i)).load(gl.SliceLayout(0, SCORES))
        channels.do.wait(i)
        dp = warpgroup_mma(v.slice(OWN, WARPGROUP_ROWS), do.permute((1, 0)), zeros, use_acc=False, is_async=True)
        p = gl.exp2(warpgroup_mma_wait(1, deps=[scores]) * scale - lse[None, :])
        if MASKED:
            p = gl.where(visible(q_lo, q_hi, _block_and_head(work, i, GROUP)[0] * QUERIES, p), p, 0.0)
        delta = channels.delta.index(channels.do.slot(i)).load(gl.SliceLayout(0, SCORES))
        p_operand = gl.convert_layout(p.to(q.dtype), OPERAND)
        ds = (p * (warpgroup_mma_wait(0, deps=[dp]) - delta[None, :])).to(q.dtype)
        dv = warpgroup_mma(p_operand, do, dv, is_async=True)

        channels.ds.tile(i).slice(OWN, WARPGROUP_ROWS).store(ds)
        fence_async_shared()
        channels.ds.publish(i)
        ds_operand = gl.convert_layout(ds, OPERAND)
        channels.ds.wait(i)
        all_ds = channels.ds.tile(i).permute((1, 0))
        dq = warpgroup_mma(all_ds, k.slice(OWN, DIM // 2, dim=1), zeros, use_acc=False, is_async=True)
        dk = warpgroup_mma(ds_operand, q, dk, is_async=True)

        channels.dq.acquire(2 * i + WARPGROUP)
        dq, dv, p_operand = warpgroup_mma_wait(1, deps=[dq, dv, p_operand])
        # dQ is summed in register order, which stores without bank conflicts; `finish` undoes it.
        dq = dq.reshape([4, 2, 8, 8, 4, 2]).permute([0, 3, 2, 4, 1, 5]).reshape([DQ_ROWS, DIM])
        channels.dq.tile(WARPGROUP).store(dq)
        fence_async_shared()
        channels.dq.publish(WARPGROUP)
        dk, ds_operand = warpgroup_mma_wait(0, deps=[dk, ds_operand])
        channels.q.release(i)
    return dk, dv
