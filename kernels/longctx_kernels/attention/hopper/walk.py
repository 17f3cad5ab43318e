"""The order in which a tile of keys walks the queries that see it.

A step reads Q and dO and adds to dQ, far more bytes than memory could deliver, so programs must find them in L2. Each
therefore starts where the program of the previous key tile is just then, and they go on together.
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
    GROUP: gl.constexpr, QUERIES: gl.constexpr,
) -> Walk:  # fmt: skip
    """`position_ptr` is this tile's entry among those of `tell_position`. With None, the order is always the same."""
    start, whole_start, whole_stop, stop = blocks_seen(q_lo_ptr, q_hi_ptr, first_key, first_key + KEYS - 1, QUERIES)
    skipped = 0
    if position_ptr is not None:
        position = gl.load(position_ptr - 1, first_key > 0, 0, volatile=True)
        skipped = gl.where(whole_start < position, gl.maximum(whole_stop - position, 0), 0) * GROUP
    whole_from, whole_to = (stop - whole_stop) * GROUP, (stop - whole_start) * GROUP
    return Walk(first_key, kv_head, stop - 1, skipped, whole_from, whole_to, (stop - start) * GROUP)


@gluon.jit
def tell_position(position_ptr: gl.tensor, walk: Walk, i: gl.tensor, block: gl.tensor) -> None:
    """A position is the block's end, or 0 for a program that is not running."""
    if position_ptr is not None:
        gl.store(position_ptr, gl.where(i + 1 < walk.steps, block + 1, 0))


@gluon.jit
def block_and_head(walk: Walk, i: gl.tensor, GROUP: gl.constexpr) -> tuple:
    if walk.whole_from <= i and i < walk.whole_to:
        i += walk.skipped
        i = gl.where(i < walk.whole_to, i, i - walk.whole_to + walk.whole_from)
    return walk.last_block - i // GROUP, walk.kv_head * GROUP + i % GROUP
