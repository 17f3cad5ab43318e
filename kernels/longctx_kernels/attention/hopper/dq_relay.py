"""How the key kernel also computes dQ, which needs the dS of both warpgroups.

They put dS in shared memory. A step later, so that neither waits for the other, each computes half of that step's dQ.
One more warp has the copy engine add the halves to the float32 sum.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from longctx_kernels.attention.hopper.channel import Channel, open_channel
from longctx_kernels.attention.hopper.compat import tma_add
from longctx_kernels.attention.hopper.tiles import WARPGROUP_ROWS, accumulator, tile_layout
from longctx_kernels.attention.hopper.walk import KEYS, Walk, block_and_head

HALF_ROWS = gl.constexpr(32)  # a half of 64 x 64, as rows of the [*, 128] sum


class Relay(NamedTuple):
    """Round i turns the dS of step i - 1 into dQ. Round 0 has none, and its result is dropped."""

    ds: Channel  # needs no release: a warpgroup publishes a round's dS only after it has used the previous one's
    dq: Channel  # item 2 * i + w is warpgroup w's half in round i


@gluon.jit
def open_relay(dq_desc: tma.tensor_descriptor, DTYPE: gl.constexpr, QUERIES: gl.constexpr) -> Relay:
    return Relay(
        open_channel(DTYPE, [2, QUERIES, KEYS], tile_layout(16, KEYS), 2, 2),
        open_channel(gl.float32, [2, HALF_ROWS, 128], gl.constexpr(dq_desc.layout), 1, 1),
    )


@gluon.jit
def start_half(relay: Relay, i: gl.tensor, k: gl.shared_memory_descriptor, WARPGROUP: gl.constexpr) -> gl.tensor:
    """A half is 64 of the queries at head dim 64, and otherwise 64 of the columns."""
    relay.ds.wait(i)
    ds = relay.ds.tile(i)
    if k.shape[1] == 64:
        half = warpgroup_mma(ds.slice(WARPGROUP * 64, 64), k, accumulator(64), use_acc=False, is_async=True)
    else:
        half = warpgroup_mma(ds, k.slice(WARPGROUP * 64, 64, dim=1), accumulator(64), use_acc=False, is_async=True)
    return half


@gluon.jit
def store_ds(relay: Relay, i: gl.tensor, ds: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    """Step i's, for the next round. `hand_over` publishes it."""
    relay.ds.tile(i + 1).slice(WARPGROUP * WARPGROUP_ROWS, WARPGROUP_ROWS, dim=1).store(ds.permute((1, 0)))


@gluon.jit
def hand_over(relay: Relay, i: gl.tensor, half: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    relay.dq.acquire(2 * i + WARPGROUP)
    # In register order, which stores without bank conflicts; `finish` undoes it.
    relay.dq.tile(WARPGROUP).store(
        half.reshape([4, 2, 8, 8, 4, 2]).permute([0, 3, 2, 4, 1, 5]).reshape([HALF_ROWS, 128])
    )
    fence_async_shared()
    relay.ds.publish(i + 1)
    relay.dq.publish(WARPGROUP)


@gluon.jit
def add_halves(
    dq_desc: tma.tensor_descriptor, relay: Relay, walk: Walk, query_blocks: gl.tensor, GROUP: gl.constexpr
) -> None:
    if relay is not None:
        for i in range(walk.steps + 1):
            block, head = block_and_head(walk, i - 1, GROUP)
            for warpgroup in gl.static_range(2):
                relay.dq.wait(2 * i + warpgroup)
                if i > 0:
                    first_row = ((head * query_blocks + block) * 2 + warpgroup) * HALF_ROWS
                    tma_add(dq_desc, [first_row, 0], relay.dq.tile(warpgroup))
                    tma.store_wait(0)
                relay.dq.release(warpgroup)
