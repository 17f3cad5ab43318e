"""What every backend implements."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Problem(NamedTuple):
    """One checked attention call, with at least one query and one key. Any strides are allowed."""

    q: Tensor  # [tokens, heads, dim]
    k: Tensor  # [keys, kv_heads, dim]
    v: Tensor  # [keys, kv_heads, value_dim]
    lo: Tensor  # [tokens], int32
    hi: Tensor
    scale: float
    softcap: float | None
    deterministic: bool
    fp8: bool
    dropout: float = 0.0
    seed: Tensor | None = None  # with dropout: two int32, which settle its mask
    slopes: Tensor | None = None  # ALiBi: [heads, tokens] in float32, and a score loses slope * |diagonal - key|
    diagonal: Tensor | None = None  # with slopes: [tokens], int32

    @staticmethod
    def of(*fields: Any) -> Problem:
        """From a call's own settings and PyTorch's, which can also ask for determinism."""
        problem = Problem(*fields)
        return problem._replace(deterministic=problem.deterministic or torch.are_deterministic_algorithms_enabled())


class Backend(Protocol):
    """All results are contiguous. `lse` is [heads, tokens], in natural log, and -inf where no key is seen."""

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Return `out` and `lse`."""

    def backward(
        self, problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of q, k and v. `out`, `lse` and `d_lse` are contiguous."""
