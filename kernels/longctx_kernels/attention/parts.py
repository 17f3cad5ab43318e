"""Attention of the same queries over keys that come in parts, as they do around a ring. Sums are in float32."""

import torch
from torch import Tensor

from longctx_kernels.attention.api import AttentionCall
from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.dispatch import choose_backward_in_parts
from longctx_kernels.attention.merge import add_to_sum, merge_into
from longctx_kernels.attention.ops import attention_backward
from longctx_kernels.runtime import launching_on


class ForwardParts:
    """The running `out` and `lse` over the parts so far."""

    def __init__(self, q: Tensor, value_dim: int) -> None:
        tokens, heads, _ = q.shape
        exact = torch.promote_types(q.dtype, torch.float32)
        self._out = q.new_zeros(tokens, heads, value_dim, dtype=exact)
        self._lse = q.new_full((heads, tokens), -torch.inf, dtype=exact)
        self._dtype = q.dtype

    def add(self, call: AttentionCall) -> None:
        """Run the call, and merge its results into the running ones."""
        self._lse = merge_into(self._out, self._lse, *call.run())

    def result(self) -> tuple[Tensor, Tensor]:
        """Return `out` and `lse` over all the parts."""
        return self._out.to(self._dtype), self._lse


class BackwardParts:
    """The gradients over the parts. Given the whole `out` and `lse`, each part's are exact, and dQ is their sum."""

    def __init__(self, whole: AttentionCall, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> None:
        self._device = out.device
        problem = whole.with_torch_settings()
        # A backend's own sum of dQ spares each part three passes over memory.
        kind = choose_backward_in_parts(problem) or _SeparateBackwards
        with launching_on(self._device):
            self._parts = kind(problem, out, lse, d_out, None if d_lse is None else d_lse.contiguous())

    def add(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        """Return the gradients of this part's keys and values."""
        with launching_on(self._device):
            return self._parts.add(call.with_torch_settings())

    def query_gradient(self) -> Tensor:
        """Return dQ, once all parts have been added."""
        with launching_on(self._device):
            return self._parts.query_gradient()


class _SeparateBackwards:
    """Runs a whole backward for each part, and adds up their dQ."""

    def __init__(self, problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> None:
        self._results = out, lse, d_out, d_lse
        self._dq, self._dtype = problem.q.new_zeros(problem.q.shape, dtype=lse.dtype), problem.q.dtype

    def add(self, part: Problem) -> tuple[Tensor, Tensor]:
        dq, dk, dv = attention_backward(*self._results, *part.tensors(), **part.keywords())
        add_to_sum(self._dq, dq)
        return dk, dv

    def query_gradient(self) -> Tensor:
        return self._dq.to(self._dtype)
