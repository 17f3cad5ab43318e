"""Ring attention: queries stay, while keys and values, and in the backward their gradients, go around."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx.parallel.groups import Group
from longctx.parallel.overlap import TRANSFER_SMS
from longctx_kernels import Spans
from longctx_kernels.attention.api import AttentionCall
from longctx_kernels.attention.merge import add_to_sum
from longctx_kernels.attention.parts import BackwardParts, ForwardParts


class RingCall(NamedTuple):
    """Attention around a ring, which runs and replays as an AttentionCall does. `local` has this rank's tensors."""

    local: AttentionCall
    spans: list[Spans | None]  # against each rank's keys
    ring: Group

    def run(self) -> tuple[Tensor, Tensor]:
        return _RingAttention.apply(self, None, self.local.q, self.local.k, self.local.v)

    def replay(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        return _RingAttention.apply(self, (out, lse), self.local.q, self.local.k, self.local.v)

    def steps(self, caller_sends: bool = False) -> Iterator[AttentionCall | None]:
        """Yield the call against each rank's keys, this rank's first, or None where it would see no key.

        The next keys arrive while the caller works, so a call leaves room for a transfer. The last one does so only if
        the caller has transfers of its own.
        """
        dims = self.local.k.shape[2], self.local.v.shape[2]
        visiting = torch.cat([self.local.k, self.local.v], 2)
        for step in range(self.ring.size):
            transfer = RingTransfer(visiting, self.ring, tag=0) if step + 1 < self.ring.size else None
            spans = self.spans[(self.ring.rank - step) % self.ring.size]
            k, v = visiting.split(dims, 2)
            if spans is None:
                yield None
            else:
                margin = TRANSFER_SMS if transfer is not None or caller_sends else 0
                yield replace(self.local, k=k, v=v, lo=spans.lo, hi=spans.hi, sm_margin=margin).as_part(step)
            if transfer is not None:
                visiting = transfer.wait()


class RingTransfer:
    """A transfer under way: a tensor goes to the next rank, and one like it arrives from the rank before."""

    def __init__(self, tensor: Tensor, ring: Group, tag: int) -> None:
        self._device = tensor.device
        # gloo sends only from the host.
        self._sent = tensor.cpu() if dist.get_backend(ring.handle) == "gloo" else tensor
        self._received = torch.empty_like(self._sent)
        after, before = (ring.rank + 1) % ring.size, (ring.rank - 1) % ring.size
        self._requests = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, self._sent, group=ring.handle, tag=tag, group_peer=after),
                dist.P2POp(dist.irecv, self._received, group=ring.handle, tag=tag, group_peer=before),
            ]
        )

    def wait(self) -> Tensor:
        """Return the tensor that arrives, once both transfers are done."""
        for request in self._requests:
            request.wait()
        return self._received.to(self._device)


class _RingAttention(torch.autograd.Function):
    """Attention over all the ring's keys. Given the `saved` (out, lse) of an earlier forward, it only replays."""

    @staticmethod
    def forward(ctx: Any, call: RingCall, saved: tuple[Tensor, Tensor] | None, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        if saved is None:
            parts = ForwardParts(call.local.q, call.local.v.shape[2])
            for step in filter(None, call.steps()):
                parts.add(step)
            saved = parts.result()
        out, lse = (result.detach() for result in saved)
        # Tensors go through save_for_backward alone, so that checkpointing can drop them.
        ctx.save_for_backward(*qkv, out, lse)
        ctx.mask, ctx.options = call.local.tensors()[len(qkv) :], call.local.keywords()
        ctx.spans, ctx.ring = call.spans, call.ring
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        call = RingCall(AttentionCall(q, k, v, *ctx.mask, **ctx.options), ctx.spans, ctx.ring)
        parts = BackwardParts(call.local, out, lse, d_out, d_lse)
        sizes = k.numel(), v.numel()
        # The float32 sums of dK and dV follow their keys a step behind, and one more hop brings them home.
        transfer = None
        for step in call.steps(caller_sends=True):
            gradients = None if step is None else parts.add(step)
            sums = lse.new_zeros(sum(sizes)) if transfer is None else transfer.wait()
            if gradients is not None:
                for total, gradient in zip(sums.split(sizes), gradients, strict=True):
                    add_to_sum(total, gradient)
            transfer = RingTransfer(sums, call.ring, tag=1)
        dq = parts.query_gradient()
        assert transfer is not None
        dk, dv = transfer.wait().split(sizes)
        return None, None, dq, dk.view(k.shape).to(k.dtype), dv.view(v.shape).to(v.dtype)
