"""Where the sequences of a packed batch lie."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from longctx_kernels.runtime import cdiv


class Chunks(NamedTuple):
    """The sequences, cut into chunks of one size. Each sequence starts a new chunk, and its last may be short."""

    indices: Tensor  # [chunks, 2]: each chunk's sequence, and its number within that sequence
    offsets: Tensor  # [sequences + 1]: the count of chunks before each sequence
    slots: Tensor  # [tokens], int64: each token's place, were all chunks full


@dataclass(frozen=True, eq=False)
class Boundaries:
    """Sequences that lie end to end. Build it once for a batch: it caches the index tensors that layers ask for.

    The lengths are known on the host, so nothing here waits for the device.
    """

    lengths: tuple[int, ...]
    cu_seqlens: Tensor  # [sequences + 1], int32
    tokens: int
    _chunks: dict[int, Chunks] = field(default_factory=dict, repr=False)
    _elsewhere: dict[torch.device, Boundaries] = field(default_factory=dict, repr=False)

    @classmethod
    def of_lengths(cls, lengths: Sequence[int], device: torch.device | str) -> Boundaries:
        if min(lengths, default=0) < 1:
            raise ValueError("there must be at least one sequence, and each must have at least one token")
        return cls(tuple(lengths), _running_total(lengths, torch.device(device)), sum(lengths))

    @cached_property
    def positions(self) -> Tensor:
        """Return each token's position within its sequence, as int32."""
        return _members(self.cu_seqlens, self.tokens)[1]

    def chunks(self, size: int) -> Chunks:
        """Return the sequences' chunks of `size` tokens."""
        if size not in self._chunks:
            counts = [cdiv(length, size) for length in self.lengths]
            offsets = _running_total(counts, self.cu_seqlens.device)
            sequences, positions = _members(self.cu_seqlens, self.tokens)
            slots = offsets[sequences].long() * size + positions
            self._chunks[size] = Chunks(torch.stack(_members(offsets, sum(counts)), 1), offsets, slots)
        return self._chunks[size]

    def beside(self, x: Tensor) -> Boundaries:
        """Return these boundaries on the device of `x`, whose rows must be their tokens."""
        if len(x) != self.tokens:
            raise ValueError(f"the boundaries describe {self.tokens} tokens, but there are {len(x)}")
        if x.device == self.cu_seqlens.device:
            return self
        if x.device not in self._elsewhere:  # a model's layers may lie on several GPUs
            self._elsewhere[x.device] = Boundaries.of_lengths(self.lengths, x.device)
        return self._elsewhere[x.device]


def _running_total(counts: Sequence[int], device: torch.device) -> Tensor:
    on_host = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device="cpu")
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host.to(device)


def _members(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Return, for each of `total` items, the group that `offsets` puts it in and its place in that group."""
    items = torch.arange(total, dtype=torch.int32, device=offsets.device)
    groups = torch.searchsorted(offsets, items, right=True, out_int32=True) - 1
    return groups, items - offsets[groups]
