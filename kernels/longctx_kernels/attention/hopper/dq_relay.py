"""How the key kernel also computes dQ, which needs the dS of both warpgroups.

They put dS in shared memory, and take turns to compute the previous step's dQ from it. The turns keep them half a step
apart, so that one multiplies while the other takes exponentials. One more warp has the copy engine add dQ to its sum.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.hopper.channel import Channel, open_channel
from longctx_kernels.attention.hopper.compat import tma_add
from longctx_kernels.attention.hopper.tiles import WARPGROUP_ROWS, accumulator_layout, tile_layout
from longctx_kernels.attention.hopper.walk import KEYS, Walk, block_and_head

SUM_ROWS = gl.constexpr(64)  # a step's dQ, as rows of the [*, 128] sum


class Relay(NamedTuple):
    """Item i of each is step i's."""

    ds: Channel  # needs no release: a warpgroup publishes a step's dS only after it has used the previous one's
    dq: Channel


@gluon.jit
def open_relay(dq_desc: tma.tensor_descriptor, DTYPE: gl.constexpr, QUERIES: gl.constexpr) -> Relay:
    return Relay(
        open_channel(DTYPE, [2, QUERIES, KEYS], tile_layout(16, KEYS), 2, 2),
        open_channel(gl.float32, [1, SUM_ROWS, 128], gl.constexpr(dq_desc.layout), 1, 1),
    )


@gluon.jit
def store_ds(relay: Relay, i: gl.tensor, ds: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    relay.ds.wait(i - 1)  # by then the slot is free; step 0 passes at once
    relay.ds.tile(i).slice(WARPGROUP * WARPGROUP_ROWS, WARPGROUP_ROWS, dim=1).store(ds.permute((1, 0)))


@gluon.jit
def end_step(relay: Relay, i: gl.tensor, k: gl.shared_memory_descriptor, WARPGROUP: gl.constexpr) -> None:
    """Publish this step's dS, after the previous one's dQ if it is this warpgroup's turn."""
    if (i & 1 == WARPGROUP) & (i > 0):
        finish_dq(relay, i - 1, start_dq(relay, i - 1, k))
    else:
        fence_async_shared()
    relay.ds.publish(i)


@gluon.jit
def end_walk(relay: Relay, steps: gl.tensor, k: gl.shared_memory_descriptor, WARPGROUP: gl.constexpr) -> None:
    if (steps & 1 == WARPGROUP) & (steps > 0):
        relay.ds.wait(steps - 1)
        finish_dq(relay, steps - 1, start_dq(relay, steps - 1, k))


@gluon.jit
def start_dq(relay: Relay, i: gl.tensor, k: gl.shared_memory_descriptor) -> gl.tensor:
    ds = relay.ds.tile(i)
    QUERIES: gl.constexpr = ds.shape[0]
    WIDTH: gl.constexpr = k.shape[1]
    unused = gl.zeros([QUERIES, WIDTH], gl.float32, accumulator_layout(WIDTH))
    return warpgroup_mma(ds, k, unused, use_acc=False, is_async=True)


@gluon.jit
def finish_dq(relay: Relay, i: gl.tensor, pending: gl.tensor) -> None:
    """Hand step i's dQ to the warp that adds it up. The fence covers the dS that was stored before, too."""
    relay.dq.acquire(i)
    dq = warpgroup_mma_wait(0, deps=[pending])
    # In register order, which stores without bank conflicts; `finish` undoes it.
    if dq.shape[1] == 64:
        dq = dq.reshape([2, 4, 2, 8, 8, 4, 2]).permute([0, 1, 4, 3, 5, 2, 6])
    else:
        dq = dq.reshape([4, 2, 8, 2, 8, 4, 2]).permute([3, 0, 4, 2, 5, 1, 6])
    relay.dq.tile(0).store(dq.reshape([SUM_ROWS, 128]))
    fence_async_shared()
    relay.dq.publish(0)


@gluon.jit
def add_up(
    dq_desc: tma.tensor_descriptor, relay: Relay, walk: Walk, query_blocks: gl.tensor, GROUP: gl.constexpr
) -> None:
    if relay is not None:
        for i in range(walk.steps):
            block, head = block_and_head(walk, i, GROUP)
            relay.dq.wait(i)
            tma_add(dq_desc, [(head * query_blocks + block) * SUM_ROWS, 0], relay.dq.tile(0))
            tma.store_wait(0)
            relay.dq.release(0)
