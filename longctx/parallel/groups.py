"""Which ranks share a sequence, and how they divide into Ulysses groups and rings."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

import torch.distributed as dist

from longctx._compat.distributed import get_timeout
from longctx.parallel.overlap import transfer_options


class Group(NamedTuple):
    """One rank's view of a group. A group of one has no handle."""

    rank: int
    size: int
    handle: dist.ProcessGroup | None = None


class Groups(NamedTuple):
    """This rank's groups. The ranks of `sequence` share a sequence, and form a grid of `ring` by `ulysses`.

    Neighbouring ranks form a Ulysses group, so that its all-to-all stays within a node.
    """

    data: Group
    sequence: Group
    ring: Group
    ulysses: Group

    @staticmethod
    def create(size: int, kv_heads: int, ring_size: int | None = None) -> Groups:
        """Create the groups in which `size` ranks share a sequence. All ranks call it with the same arguments."""
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        ulysses = ulysses_size(size, world, kv_heads, ring_size)
        starts = range(0, world, size)
        rings = [range(start + u, start + size, ulysses) for start in starts for u in range(ulysses)]
        return Groups(
            data=Group(rank // size, world // size),
            sequence=_create_groups(rank, [range(start, start + size) for start in starts]),
            ring=_create_groups(rank, rings, overlaps=True),
            ulysses=_create_groups(rank, [range(start, start + ulysses) for start in range(0, world, ulysses)]),
        )


def ulysses_size(size: int, world: int, kv_heads: int, ring_size: int | None) -> int:
    """Return Ulysses' share of `size`. It sends less than the ring, so it takes all that the heads and a node allow."""
    if size < 1 or world % size:
        raise ValueError(f"sequence_parallel_size {size} must divide the number of processes, which is {world}")
    if ring_size is None:
        on_this_node = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")  # the second is DeepSpeed's
        return math.gcd(size, kv_heads, int(on_this_node or world))
    if ring_size < 1 or size % ring_size:
        raise ValueError(f"ring_size {ring_size} must divide sequence_parallel_size {size}")
    if kv_heads % (size // ring_size):
        raise ValueError(
            f"ring_size {ring_size} leaves {size // ring_size} ranks to share {kv_heads} KV heads; "
            "leave it unset, and the ring takes what does not divide"
        )
    return size // ring_size


def _create_groups(rank: int, partition: list[range], *, overlaps: bool = False) -> Group:
    """Create a group for each range, and return this rank's. One that `overlaps` sends while attention computes."""
    members = next(members for members in partition if rank in members)
    if len(members) == 1:
        return Group(0, 1)
    timeout = get_timeout()  # a new group would not inherit the default group's
    options = transfer_options(timeout) if overlaps else None
    handle, _ = dist.new_subgroups_by_enumeration([list(members) for members in partition], timeout, pg_options=options)
    return Group(members.index(rank), len(members), handle)
