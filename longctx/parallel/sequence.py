"""One sequence, spread over a sequence-parallel group: attention across it, and gathering from it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from longctx.parallel.groups import Groups
from longctx.parallel.layout import ring_spans, zigzag_indices
from longctx.parallel.ring import RingCall
from longctx.parallel.ulysses import split_heads, split_tokens
from longctx_kernels import Spans
from longctx_kernels.attention.api import AttentionCall, add_sinks
from longctx_kernels.attention.contract import Options

Call = AttentionCall | RingCall

_DEFAULTS = Options()


class ShardedSequence:
    """A sequence whose blocks zigzag over a ring's ranks. Each one's share is cut among its Ulysses group."""

    def __init__(self, tokens: int, groups: Groups, device: torch.device) -> None:
        self.tokens, self.groups = tokens, groups
        self._ring_indices = zigzag_indices(tokens, groups.ring.size, groups.ulysses.size, device)
        self._local_indices = self._ring_indices.view(groups.sequence.size, -1)[groups.sequence.rank]
        self.held = len(self._local_indices)  # by each rank, padding included

    def slots(self) -> Tensor:
        """Return where each token lies, among all the ranks' rows in order."""
        return self._ring_indices.flatten().argsort()[: self.tokens]

    def local_part(self, whole: Tensor, padding: float = 0) -> Tensor:
        """Return this rank's rows of a tensor of [tokens, ...]. All ranks get equally many, padded if need be."""
        surplus = whole.new_full((self._ring_indices.numel() - self.tokens, *whole.shape[1:]), padding)
        return torch.cat([whole, surplus])[self._local_indices]

    def whole(self, local_part: Tensor) -> Tensor:
        """Gather what `local_part` has cut, on every rank. All ranks must use the result in the same way."""
        return _Gather.apply(local_part, self.groups)[self.slots()]

    def local_spans(self, spans: Spans) -> list[Spans | None]:
        """Return the whole sequence's spans as `attend` takes them: this rank's against each rank's keys."""
        return ring_spans(spans, self._ring_indices, self.groups.ring.rank)

    def attend(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],
        spans: list[Spans | None],
        options: Options = _DEFAULTS,
        *,
        sinks: Tensor | None = None,
        run: Callable[[Call], tuple[Tensor, Tensor]] = lambda call: call.run(),
    ) -> Tensor:
        """Return this rank's part of the whole sequence's attention, from its parts of q, k and v."""
        _, sequence, ring, ulysses = self.groups
        if qkv[1].shape[1] % ulysses.size:
            raise ValueError(f"{qkv[1].shape[1]} KV heads do not divide among {ulysses.size} Ulysses ranks")
        q, k, v = (split_heads(x, ulysses) for x in qkv)
        local_spans = spans[ring.rank]
        if local_spans is None:  # this rank holds only padding
            nothing = torch.zeros(len(q), dtype=torch.int32, device=q.device)
            local_spans = Spans(nothing, nothing, len(k))
        local = AttentionCall.checked(q, k, v, local_spans, options)
        local = local.as_part(sequence.rank * ring.size)  # ranks may have been seeded alike
        out, lse = run(local if ring.size == 1 else RingCall(local, spans, ring))
        out, _ = add_sinks(out, lse, None if sinks is None else sinks.chunk(ulysses.size)[ulysses.rank])
        return split_tokens(out, ulysses)


class _Gather(torch.autograd.Function):
    """An all-gather along the first dimension, for a result that every rank uses in the same way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups) -> Tensor:
        ctx.group = group = groups.sequence
        if group.size == 1:
            return x.clone()
        gathered = x.new_empty(group.size * len(x), *x.shape[1:])
        dist.all_gather(list(gathered.chunk(group.size)), x.contiguous(), group=group.handle)
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Every rank has this same gradient, so their sum needs no message.
        return gradient.chunk(ctx.group.size)[ctx.group.rank] * ctx.group.size, None
