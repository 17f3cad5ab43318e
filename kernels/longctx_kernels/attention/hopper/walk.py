"""The order in which a tile of keys walks the queries that see it.

A step reads Q and dO and adds to dQ, far more bytes than memory could deliver, so programs must find them in L2. Each
therefore starts where the program of the previous key tile is just then, and they go on together.
Under a sliding window all walks are equally long and begin at once, so they agree on a start without being told.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longctx_kernels.attention.tiling import blocks_seen

KEYS = gl.constexpr(128)


class Walk(NamedTuple):
    """Steps go down the query blocks from `last_block`, and take a step for each head of the group.

    Steps `whole_from:whole_to` need no mask. They leave out their first `skipped`, and make those up at their end.
    """

    first_key: gl.tensor
    kv_head: gl.tensor
    last_block: gl.tensor
    skipped: gl.tensor
    whole_from: gl.tensor
    whole_to: gl.tensor
    steps: gl.tensor


@gluon.jit
def plan_walk(
    first_key: gl.tensor, kv_head: gl.tensor, q_lo_ptr: gl.tensor, q_hi_ptr: gl.tensor, position_ptr: gl.tensor,
    GROUP: gl.constexpr, QUERIES: gl.constexpr, KEYS: gl.constexpr,
) -> Walk:  # fmt: skip
    """`position_ptr` is this tile's entry among those of `tell_position`. With None, the order is always the same."""
    start, whole_start, whole_stop, stop = blocks_seen(q_lo_ptr, q_hi_ptr, first_key, first_key + KEYS - 1, QUERIES)
    position = 0
    if position_ptr is not None:
        # It may change between two warps' reads, and all must agree on it.
        each_warp = gl.zeros([128], gl.int32, gl.BlockedLayout([1], [32], [4], [0]))
        position = gl.max(gl.load(position_ptr - 1 + each_warp, first_key > 0, 0, volatile=True), 0)
    sliding = gl.load(q_hi_ptr + first_key) < gl.load(q_hi_ptr + first_key + KEYS - 1)
    whole_from, whole_to = (stop - whole_stop) * GROUP, (stop - whole_start) * GROUP
    skipped = (whole_stop * GROUP - position) % gl.maximum(whole_to - whole_from, 1)
    skipped = gl.where(sliding | (whole_start * GROUP < position), skipped, 0)
    return Walk(first_key, kv_head, stop - 1, skipped, whole_from, whole_to, (stop - start) * GROUP)


@gluon.jit
def tell_position(position_ptr: gl.tensor, walk: Walk, i: gl.tensor, GROUP: gl.constexpr) -> None:
    """Where this walk will be once one that starts now is through its masked steps, or 0 if it is not running.

    A position counts the steps that are left down to query 0. It is never above the next tile's whole blocks.
    """
    if position_ptr is not None:
        done = walk.whole_from + (i + walk.skipped) % gl.maximum(walk.whole_to - walk.whole_from, 1)
        gl.store(position_ptr, gl.where(i + 1 < walk.steps, (walk.last_block + 1) * GROUP - done, 0))


@gluon.jit
def block_and_head(walk: Walk, i: gl.tensor, GROUP: gl.constexpr) -> tuple:
    later = i + walk.skipped
    later = gl.where(later < walk.whole_to, later, later - walk.whole_to + walk.whole_from)
    i = gl.where((walk.whole_from <= i) & (walk.whole_to > i), later, i)
    return walk.last_block - i // GROUP, walk.kv_head * GROUP + i % GROUP
