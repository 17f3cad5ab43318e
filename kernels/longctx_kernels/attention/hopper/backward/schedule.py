"""The order in which a tile of keys goes through the queries that see it.

A step reads Q and dO and adds to dQ, far more bytes than memory could deliver, so programs must find them in L2. Each
therefore starts where the program of the previous key tile is just then, and they go on together. Under a sliding
window all programs have equally many steps and begin at once, so they agree on a start without being told.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longctx_kernels.attention.tiling import blocks_seen

KEYS = gl.constexpr(128)


class Schedule(NamedTuple):
    """A key tile's steps, which go down the query blocks from `last_block`, with one step for each head of the group.

    Steps `unmasked_start:unmasked_stop` need no mask. They leave out their first `skipped`, and make those up at their
    end.
    """

    first_key: gl.tensor
    kv_head: gl.tensor
    last_block: gl.tensor
    skipped: gl.tensor
    unmasked_start: gl.tensor
    unmasked_stop: gl.tensor
    steps: gl.tensor


@gluon.jit
def plan_schedule(
    first_key: gl.tensor, kv_head: gl.tensor, q_lo_ptr: gl.tensor, q_hi_ptr: gl.tensor, position_ptr: gl.tensor,
    GROUP: gl.constexpr, QUERIES: gl.constexpr, KEYS: gl.constexpr,
) -> Schedule:  # fmt: skip
    """Return the schedule of the tile that starts at `first_key`.

    `position_ptr` is this tile's entry among those of `report_position`. With None, the order is always the same.
    """
    start, whole_start, whole_stop, stop = blocks_seen(q_lo_ptr, q_hi_ptr, first_key, first_key + KEYS - 1, QUERIES)
    position = 0
    if position_ptr is not None:
        # It may change between two warps' reads, and all must agree on it.
        each_warp = gl.zeros([128], gl.int32, gl.BlockedLayout([1], [32], [4], [0]))
        position = gl.max(gl.load(position_ptr - 1 + each_warp, first_key > 0, 0, volatile=True), 0)
    sliding = gl.load(q_hi_ptr + first_key) < gl.load(q_hi_ptr + first_key + KEYS - 1)
    unmasked_start, unmasked_stop = (stop - whole_stop) * GROUP, (stop - whole_start) * GROUP
    skipped = (whole_stop * GROUP - position) % gl.maximum(unmasked_stop - unmasked_start, 1)
    skipped = gl.where(sliding | (whole_start * GROUP < position), skipped, 0)
    return Schedule(first_key, kv_head, stop - 1, skipped, unmasked_start, unmasked_stop, (stop - start) * GROUP)


@gluon.jit
def report_position(position_ptr: gl.tensor, schedule: Schedule, i: gl.tensor, GROUP: gl.constexpr) -> None:
    """Publish where this program will be once one that starts now is through its masked steps, or 0 at its end.

    A position counts the steps that are left down to query 0. It is never above the next tile's unmasked blocks.
    """
    if position_ptr is not None:
        done = schedule.unmasked_start + (i + schedule.skipped) % gl.maximum(
            schedule.unmasked_stop - schedule.unmasked_start, 1
        )
        gl.store(position_ptr, gl.where(i + 1 < schedule.steps, (schedule.last_block + 1) * GROUP - done, 0))


@gluon.jit
def block_and_head(schedule: Schedule, i: gl.tensor, GROUP: gl.constexpr) -> tuple:
    """Return the query block and the head of step i."""
    later = i + schedule.skipped
    later = gl.where(later < schedule.unmasked_stop, later, later - schedule.unmasked_stop + schedule.unmasked_start)
    i = gl.where((schedule.unmasked_start <= i) & (schedule.unmasked_stop > i), later, i)
    return schedule.last_block - i // GROUP, schedule.kv_head * GROUP + i % GROUP
