"""Convolutions and scans over a batch that is packed, padded, sharded or branched."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from longctx.hf.batch.ordered.rows import DocumentRows
from longctx.hf.batch.ordered.segments import Permutation, Segments, ranges
from longctx.parallel.exchange import Exchange
from longctx_kernels.recurrent import Boundaries, causal_conv1d

# Takes tensors by token, then by head, then `boundaries`, `initial_state` and `return_state`. Returns out and state.
Scan = Callable[..., tuple[Tensor, Tensor | None]]


class Recurrence:
    """Runs the mixers that go from token to token, on this rank's flat [slots, ...]. Built once for a batch.

    Attributes:
        boundaries: those of the documents, with padding as sequences of its own, if every document lies whole on this
            rank and has no branch. A kernel can then take the tokens as they lie. Otherwise None.
    """

    def __init__(self, segments: Segments) -> None:
        self.segments = segments
        slots, held, device = segments.slots, segments.held, segments.device
        if segments.group.size == 1 and len(slots) == held and not segments.has_branches:  # the GPU waits for this
            self._runs = Boundaries.of_lengths(segments.lengths.tolist(), device)
            self.boundaries: Boundaries | None = self._runs
            return
        before = torch.arange(len(slots)) - 1
        before[segments.starts] = (segments.starts[segments.trunks] + segments.forks - 1).where(segments.forks > 0, -1)
        # The slot of the token before, or -1. One more entry at the end makes -1 lead to -1.
        self._previous = torch.full((len(segments.tokens_by_slot) + 1,), -1)
        self._previous[slots] = slots[before].where(before >= 0, -1)

        # A run is a stretch of one rank's slots that continue each other, or that all hold padding.
        number, real, previous = (
            torch.arange(len(self._previous) - 1),
            segments.tokens_by_slot >= 0,
            self._previous[:-1],
        )
        self._opens_run = (number % held == 0) | torch.where(real, previous != number - 1, real.roll(1))
        own_starts = self._opens_run.view(-1, held)[segments.group.rank].nonzero()[:, 0]
        self._runs = Boundaries.of_lengths(own_starts.diff(append=torch.tensor([held])).tolist(), device)
        is_whole = segments.group.size == 1 and not (self._opens_run & (previous >= 0)).any()
        self.boundaries = self._runs if is_whole else None
        self._windows: dict[tuple[int, int], tuple[Tensor, Exchange]] = {}

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, dilation: int = 1) -> Tensor:
        """Return the causal depthwise convolution of [slots, channels] with [channels, width].

        Each run is convolved where it lies. Only the few tokens that reach back into another run fetch their windows.
        """
        out = causal_conv1d(x, weight, bias, self._runs, activation="silu" if silu else None, dilation=dilation)
        if self.boundaries is not None:
            return out
        width, exact = weight.shape[1], torch.promote_types(x.dtype, torch.float32)
        if (width, dilation) not in self._windows:
            self._windows[width, dilation] = self._find_windows(width, dilation)
        slots, fetch = self._windows[width, dilation]
        redone = (fetch(x).unflatten(0, (-1, width)).to(exact) * weight.T).sum(1) + (0 if bias is None else bias)
        return out.index_copy(0, slots, (functional.silu(redone) if silu else redone).to(out.dtype))

    def scan(self, scan: Scan, heads: int, by_token: Sequence[Tensor], by_head: Sequence[Tensor | None] = ()) -> Tensor:
        """Return the output of a scan whose state starts at zero in each document, and at its trunk's in a branch."""
        if self.boundaries is not None:
            return scan(*by_token, *by_head, boundaries=self.boundaries)[0]
        return self.segments.in_order(functools.partial(self._in_rounds, scan, len(by_token)), heads, by_token, by_head)

    @cached_property
    def rows(self) -> DocumentRows:
        """Whole documents as rows, dealt out among the ranks, for a module that knows of no edges."""
        return DocumentRows.dealt(self.segments)

    @cached_property
    def rows_in_step(self) -> DocumentRows:
        """The same, in equally many batches on every rank of the job. All of them must ask for it."""
        count = torch.tensor(len(self.rows.shapes), device=self.segments.device)
        dist.all_reduce(count, dist.ReduceOp.MAX)
        return DocumentRows.dealt(self.segments, int(count))

    @cached_property
    def rows_in_order(self) -> DocumentRows:
        """All the documents as rows, from and to the tensors that `Segments.in_order` hands out."""
        return DocumentRows.dealt(self.segments.ordered())

    def _find_windows(self, width: int, dilation: int) -> tuple[Tensor, Exchange]:
        """Return this rank's slots whose windows leave their run, and what fetches those windows."""
        segments, number = self.segments, torch.arange(len(self._opens_run))
        run_start = number.where(self._opens_run, 0).cummax(0).values
        leaves = (number - run_start < (width - 1) * dilation) & (self._previous[run_start] >= 0)
        leaves |= number % segments.held == 0  # so that every rank has a part in the backward's exchange
        chain = [leaves.nonzero()[:, 0]]
        for _ in range((width - 1) * dilation):
            chain.append(self._previous[chain[-1]])
        counts = leaves.view(-1, segments.held).sum(1).tolist()
        windows = torch.stack(chain[::dilation][::-1], 1).split(counts)
        held = [segments.held] * segments.group.size
        fetch = Exchange([rows.flatten() for rows in windows], held, segments.group, segments.device)
        return (windows[segments.group.rank][:, -1] % segments.held).to(segments.device), fetch

    def _in_rounds(self, scan: Scan, tensors_by_token: int, *tensors: Tensor) -> Tensor:
        order, rounds = self._rounds
        if len(rounds) == 1:
            return scan(*tensors, boundaries=rounds[0].boundaries)[0]
        sizes, by_head = [one.boundaries.tokens for one in rounds], tensors[tensors_by_token:]
        parts = zip(*(order(x).split(sizes) for x in tensors[:tensors_by_token]), strict=True)
        outs, states = list[Tensor](), list[Tensor]()
        for (boundaries, continued), by_token in zip(rounds, parts, strict=True):
            is_last = len(outs) == len(rounds) - 1
            # A piece of a trunk continues one of the round before, and a branch one of any round.
            initial = None if continued is None else (torch.cat(states) if is_last else states[-1])[continued]
            out, state = scan(
                *by_token, *by_head, boundaries=boundaries, initial_state=initial, return_state=not is_last
            )
            outs.append(out)
            states += [] if state is None else [state]
        return order.undo(torch.cat(outs))

    @cached_property
    def _rounds(self) -> tuple[Permutation, list[_Round]]:
        """Cut the trunks at their forks. Round r scans each trunk's r-th piece, and the last round all branches."""
        segments, lengths = self.segments, self.segments.lengths_in_order
        starts, forks = [*segments.starts.tolist(), len(segments.slots)], [*segments.forks.tolist(), 0]
        trunks = segments.trunks.tolist()
        cuts = {segment: {length} for segment, length in enumerate(lengths) if not forks[segment]}
        branches = [segment for segment in range(len(lengths)) if forks[segment]]
        for branch in branches:
            cuts[trunks[branch]].add(forks[branch])
        pieces: list[list[tuple[int, int, int]]] = [[] for _ in range(max(map(len, cuts.values())))]
        ending_at = {}  # the round of a trunk's piece, and its place in that round
        for trunk, ends in cuts.items():
            begin, before = 0, 0
            for level, end in enumerate(sorted(ends)):
                ending_at[trunk, end] = level, len(pieces[level])
                pieces[level].append((starts[trunk] + begin, end - begin, before))
                begin, before = end, len(pieces[level]) - 1
        if branches:
            firsts = [sum(map(len, pieces[:level])) for level in range(len(pieces))]
            forked = [ending_at[trunks[branch], forks[branch]] for branch in branches]
            pieces.append(
                [(starts[b], lengths[b], firsts[level] + i) for b, (level, i) in zip(branches, forked, strict=True)]
            )

        tables, device = [torch.tensor(one).T for one in pieces], segments.device
        order = Permutation(torch.cat([ranges(table[0], table[1]) for table in tables]), device)
        return order, [
            _Round(Boundaries.of_lengths(table[1].tolist(), device), table[2].to(device) if level else None)
            for level, table in enumerate(tables)
        ]


class _Round(NamedTuple):
    """The sequences of one call of a scan."""

    boundaries: Boundaries
    continued: Tensor | None  # the final state that each starts from
