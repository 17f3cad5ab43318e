"""Which ranks share a sequence, and how they divide into Ulysses groups and rings."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

import torch.distributed as dist


class Group(NamedTuple):
    """One rank's view of a group. A group of one has no handle."""

    rank: int
    size: int
    handle: dist.ProcessGroup | None = None


class Groups(NamedTuple):
    """Neighbouring ranks form a Ulysses group, so that its all-to-all stays within a node."""

    data: Group
    sequence: Group
    ring: Group
    ulysses: Group

    @staticmethod
    def create(size: int, kv_heads: int, ring_size: int | None = None) -> Groups:
        """Every rank must call this, with the same arguments."""
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        ulysses = ulysses_size(size, world, kv_heads, ring_size)
        starts = range(0, world, size)
        return Groups(
            data=Group(rank // size, world // size),
            sequence=_own_group(rank, [range(start, start + size) for start in starts]),
            ring=_own_group(rank, [range(s + u, s + size, ulysses) for s in starts for u in range(ulysses)]),
            ulysses=_own_group(rank, [range(start, start + ulysses) for start in range(0, world, ulysses)]),
        )


def ulysses_size(size: int, world: int, kv_heads: int, ring_size: int | None) -> int:
    """Ulysses sends less, so it takes as much of `size` as the heads and a node allow. The ring takes the rest."""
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


def _own_group(rank: int, partition: list[range]) -> Group:
    members = next(members for members in partition if rank in members)
    if len(members) == 1:
        return Group(0, 1)
    handle, _ = dist.new_subgroups_by_enumeration([list(members) for members in partition])
    return Group(members.index(rank), len(members), handle)
