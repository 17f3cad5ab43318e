"""Attention of the same queries over keys that come in parts, as they do around a ring. Sums are in float32."""

import torch
from torch import Tensor

from longctx_kernels.attention.api import AttentionCall
from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.dispatch import choose_backend
from longctx_kernels.attention.merge import merge_into
from longctx_kernels.attention.ops import attention_backward
from longctx_kernels.runtime import fuses, launching_on


class ForwardParts:
    """The running `out` and `lse` over the parts so far."""

    def __init__(self, q: Tensor, value_dim: int) -> None:
        tokens, heads, _ = q.shape
        exact = torch.promote_types(q.dtype, torch.float32)
        self._out = q.new_zeros(tokens, heads, value_dim, dtype=exact)
        self._lse = q.new_full((heads, tokens), -torch.inf, dtype=exact)
        self._dtype = q.dtype

    def add(self, call: AttentionCall) -> None:
        self._lse = merge_into(self._out, self._lse, *call.run())

    def result(self) -> tuple[Tensor, Tensor]:
        return self._out.to(self._dtype), self._lse


class BackwardParts:
    """Given the whole `out` and `lse`, each part's gradients are exact by themselves, and dQ is their sum."""

    def __init__(self, whole: AttentionCall, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> None:
        self._whole = whole
        self._results = out, lse, d_out, None if d_lse is None else d_lse.contiguous()
        self._hopper = None
        problem = Problem.of(*whole[:-1])
        if choose_backend(problem, whole.backend) == "hopper":
            from longctx_kernels.attention.hopper.backward import BackwardInParts

            if BackwardInParts.takes(problem):
                with launching_on(out.device):  # its own sum of dQ spares each part three passes over memory
                    self._hopper = BackwardInParts(problem, *self._results)
        if self._hopper is None:
            self._dq = whole.q.new_zeros(whole.q.shape, dtype=lse.dtype)

    def add(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        """The gradients of this part's keys and values."""
        if self._hopper is not None:
            with launching_on(call.q.device):
                return self._hopper.add(Problem.of(*call[:-1]))
        dq, dk, dv = attention_backward(*call[:5], *self._results, *call[5:])
        add_to_sum(self._dq, dq)
        return dk, dv

    def query_gradient(self) -> Tensor:
        if self._hopper is None:
            return self._dq.to(self._whole.q.dtype)
        with launching_on(self._whole.q.device):
            return self._hopper.query_gradient()


def add_to_sum(total: Tensor, part: Tensor) -> None:
    """total += part, where `total` is contiguous, of any shape, and at least as precise."""
    if fuses(part):
        from longctx_kernels.attention.triton.merge import accumulate

        with launching_on(part.device):
            accumulate(total, part.contiguous())
    else:
        total += part.reshape(total.shape)
