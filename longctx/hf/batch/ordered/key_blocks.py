"""Indexed attention over a batch that is packed, padded, sharded or branched."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from longctx.hf.batch.ordered.branches import Run
from longctx.hf.batch.ordered.segments import Segments, ranges
from longctx.parallel.exchange import Exchange
from longctx_kernels import Spans, select_keys
from longctx_kernels.attention.api import AttentionCall, add_sinks
from longctx_kernels.attention.contract import Options


class KeyBlocks:
    """The whole batch's keys in blocks of `size` that count from each document's start. Built once for a batch.

    Every trunk and branch begins a new block. A branch that forks inside a block begins with a copy of that block's
    keys up to the fork. Each rank keeps its own queries, and fetches all the keys.
    """

    def __init__(self, segments: Segments, size: int) -> None:
        self.segments, self.size = segments, size
        lengths, forks, device = segments.lengths, segments.forks, segments.device
        copied = forks % size
        blocks = (copied + lengths + size - 1) // size
        first_blocks = blocks.cumsum(0) - blocks
        places = ranges(first_blocks * size + copied, lengths)  # of each token's key
        tokens_by_place = torch.full((int(blocks.sum()) * size,), -1)
        tokens_by_place[places] = torch.arange(len(places))
        fork_tokens = segments.starts[segments.trunks] + forks
        tokens_by_place[ranges(first_blocks * size, copied)] = ranges(fork_tokens - copied, copied)

        is_in_place = segments.group.size == 1 and torch.equal(tokens_by_place, segments.tokens_by_slot)
        self.fetch: Callable[[Tensor], Tensor] = (
            (lambda x: x) if is_in_place else segments.fetch([tokens_by_place] * segments.group.size)
        )
        own_tokens, slots = segments.tokens_by_slot.view(-1, segments.held)[segments.group.rank].sort()
        own_tokens, slots = own_tokens[own_tokens >= 0], slots[own_tokens >= 0]
        self._slots = None if torch.equal(slots, torch.arange(segments.held)) else slots.to(device)

        # For each of this rank's real queries, in order.
        segment = torch.arange(len(lengths)).repeat_interleave(lengths)[own_tokens]
        first, end = first_blocks[segments.trunks][segment].to(device), (places[own_tokens] + 1).to(device)
        self._spans = Spans(first * size, end, len(tokens_by_place))
        self._complete_blocks = Spans(first, end // size, len(tokens_by_place) // size)
        self._incomplete_block = (end // size).where(end % size > 0, -1).int()
        self._gaps = None
        if segments.has_branches:  # a branch passes over the rest of its trunk, and over the earlier branches
            gaps = torch.stack([first_blocks[segments.trunks] + forks // size, first_blocks], 1)
            self._gaps = gaps[segment].to(device, torch.int32)

    def select(self, q: Tensor, k: Tensor, weights: Tensor | None, count: int, with_incomplete: bool) -> Tensor:
        """Return the blocks that each of this rank's slots sees: its `count` best, and perhaps its own incomplete one.

        `q` and `weights` are [slots, heads, ...], and `k` has a row for each block.
        """
        weights = None if weights is None else self._real(weights)
        best = select_keys(self._real(q), k, self._complete_blocks, count, weights=weights, gaps=self._gaps)
        if with_incomplete and self.size > 1:
            best = torch.cat([best, self._incomplete_block[:, None]], 1)
        return self._in_slots(best, -1)

    def attend(
        self, qkv: tuple[Tensor, Tensor, Tensor], selection: Tensor, options: Options, sinks: Tensor | None, run: Run
    ) -> Tensor:
        """Return attention's output for this rank's slots, on the blocks that `select` returned."""
        (q, k, v), group = qkv, self.segments.group
        if 1 < group.size <= k.shape[1]:  # with a KV head for each rank, no rank need hold all of K and V
            whole = self._fetch_in_order(selection)

            def attend_in_order(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
                return self._in_order.attend((q, k, v), whole, options, sinks, run)

            return self.segments.in_order(attend_in_order, q.shape[1], qkv, [sinks])
        call = AttentionCall.checked(self._real(q), self.fetch(k), self.fetch(v), self._spans, options)
        out, _ = add_sinks(*run(call.selecting(self._real(selection), self.size)), sinks)
        return self._in_slots(out, 0)

    @cached_property
    def _in_order(self) -> KeyBlocks:
        return KeyBlocks(self.segments.ordered(), self.size)

    @cached_property
    def _fetch_in_order(self) -> Exchange:
        return self.segments.fetch([torch.arange(len(self.segments.slots))] * self.segments.group.size)

    def _real(self, by_slot: Tensor) -> Tensor:
        return by_slot if self._slots is None else by_slot.index_select(0, self._slots)

    def _in_slots(self, real: Tensor, padding: int) -> Tensor:
        if self._slots is None:
            return real
        return real.new_full((self.segments.held, *real.shape[1:]), padding).index_copy(0, self._slots, real)
