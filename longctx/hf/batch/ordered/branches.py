"""Attention for branches. A branch sees itself, as a document does, and its trunk up to its fork: two masks, merged."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from longctx.hf.batch.ordered.segments import Segments, ranges
from longctx_kernels import Spans
from longctx_kernels.attention.api import AttentionCall
from longctx_kernels.attention.contract import Options

Run = Callable[[AttentionCall], tuple[Tensor, Tensor]]


class BranchSpans(NamedTuple):
    """Both masks, for tokens that lie in order."""

    own: Spans
    queries: Tensor  # those that see a trunk
    keys: Tensor | None  # with a window or chunks, each branch has a copy of the few keys that it reaches
    trunk: Spans  # of those queries, on those keys or else on all

    @staticmethod
    def of(segments: Segments, window: int | None, chunk: int | None) -> BranchSpans:
        branches, device = segments.forks.nonzero()[:, 0], segments.device
        firsts = segments.starts[segments.trunks]
        branches = branches[(firsts + segments.forks)[branches].argsort(stable=True)]  # spans may never step back
        starts, lengths = segments.starts[branches], segments.lengths[branches]
        firsts, forks, keys = firsts[branches], segments.forks[branches], None
        if chunk is not None:  # only the queries in the chunk of the fork see the trunk
            reached = forks % chunk
            lengths = torch.minimum(lengths, -forks % chunk)
            keys, ends = ranges(firsts + forks - reached, reached).to(device), reached.cumsum(0)
            lo, hi = (ends - reached).repeat_interleave(lengths), ends.repeat_interleave(lengths)
        elif window is None:
            lo, hi = firsts.repeat_interleave(lengths), (firsts + forks).repeat_interleave(lengths)
        else:
            lengths, reached = lengths.clamp(max=window), forks.clamp(max=window)
            keys, hi = (
                ranges(firsts + forks - reached, reached).to(device),
                reached.cumsum(0).repeat_interleave(lengths),
            )
            room = window - 1 - ranges(torch.zeros_like(lengths), lengths)
            lo = hi - torch.minimum(room, reached.repeat_interleave(lengths))
        count = sum(segments.lengths_in_order) if keys is None else len(keys)
        own = Spans.causal(_lengths_in_chunks(segments, chunk), window, device)
        return BranchSpans(own, ranges(starts, lengths).to(device), keys, Spans(lo.to(device), hi.to(device), count))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options, run: Run) -> tuple[Tensor, Tensor]:
        """Return `out` and `lse` over both masks."""
        out, lse = run(AttentionCall.checked(q, k, v, self.own, options))
        if self.keys is not None:
            k, v = k[self.keys], v[self.keys]
        queries = q.index_select(0, self.queries)
        trunk_out, trunk_lse = run(AttentionCall.checked(queries, k, v, self.trunk, options))
        own_out, own_lse = out.index_select(0, self.queries), lse.index_select(1, self.queries)
        share = torch.sigmoid(trunk_lse - own_lse).T[:, :, None]
        merged = torch.lerp(own_out.to(share.dtype), trunk_out.to(share.dtype), share).to(out.dtype)
        merged_lse = torch.logaddexp(own_lse, trunk_lse)
        return out.index_copy(0, self.queries, merged), lse.index_copy(1, self.queries, merged_lse)


def _lengths_in_chunks(segments: Segments, chunk: int | None) -> list[int]:
    """Return the segments' lengths in order, each cut wherever a chunk of its document ends."""
    if chunk is None:
        return segments.lengths_in_order
    begins = (ranges(segments.forks, segments.lengths) % chunk == 0).index_fill(0, segments.starts, True)
    lengths = begins.nonzero()[:, 0].diff(append=torch.tensor([len(begins)])).tolist()
    return lengths + segments.lengths_in_order[len(segments.lengths) :]
