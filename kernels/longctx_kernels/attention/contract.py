"""What every backend implements."""

from typing import NamedTuple, Protocol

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


class Backend(Protocol):
    """All results are contiguous. `lse` is [heads, tokens], in natural log, and -inf where no key is seen."""

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Return `out` and `lse`."""

    def backward(
        self, problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of q, k and v. `out`, `lse` and `d_lse` are contiguous."""
