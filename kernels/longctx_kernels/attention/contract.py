"""What an attention call consists of, and what every backend implements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """The settings of an attention call. The custom ops take each field as a keyword argument."""

    scale: float | None = None  # multiplies the scores; dim ** -0.5 by default
    softcap: float | None = None
    deterministic: bool = False
    fp8: bool = False
    dropout: float = 0.0
    block_size: int = 1  # the keys that one of a problem's `indices` stands for
    sm_margin: int = 0  # multiprocessors that a persistent kernel leaves free, so that transfers can overlap it
    backend: str | None = None  # the backend to insist on; by default the fastest that can run the call

    def keywords(self) -> dict[str, Any]:
        """Return the options by name, without the tensors that a subclass adds."""
        return {name: getattr(self, name) for name in _OPTION_NAMES}


_OPTION_NAMES = tuple(option.name for option in fields(Options))


@dataclass(frozen=True, eq=False)
class Problem(Options):
    """One checked attention call. A backend gets at least one query and one key, and any strides."""

    q: Tensor  # [tokens, heads, dim]
    k: Tensor  # [keys, kv_heads, dim]
    v: Tensor  # [keys, kv_heads, value_dim]
    lo: Tensor  # [tokens], int32
    hi: Tensor
    seed: Tensor | None = None  # with dropout: two int32, which settle its mask
    slopes: Tensor | None = None  # ALiBi: [heads, tokens] in float32, and a score loses slope * |diagonal - key|
    diagonal: Tensor | None = None  # with slopes: [tokens], int32
    # [tokens, count], int32: the blocks of keys that a query sees within its span, each once. Below 0 is none.
    indices: Tensor | None = None
    _: KW_ONLY
    scale: float = field()

    def tensors(self) -> tuple[Any, ...]:
        """Return the tensors, in the order in which the constructor and the custom ops take them."""
        return self.q, self.k, self.v, self.lo, self.hi, self.seed, self.slopes, self.diagonal, self.indices

    def with_torch_settings(self) -> Problem:
        """Return this problem, made deterministic if `torch.use_deterministic_algorithms` is on."""
        return replace(self, deterministic=True) if torch.are_deterministic_algorithms_enabled() else self


class BackwardInParts(Protocol):
    """A backward over keys that arrive in parts, which keeps one running sum of dQ."""

    def __init__(self, problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> None: ...

    @staticmethod
    def takes(problem: Problem) -> bool:
        """Return whether it can run this problem. Otherwise each part gets a whole `backward`."""

    def add(self, part: Problem) -> tuple[Tensor, Tensor]:
        """Add these keys' share to dQ, and return their dK and dV."""

    def query_gradient(self) -> Tensor:
        """Return dQ, once all parts have been added."""


class Kernels(NamedTuple):
    """A backend's entry points. Their results are contiguous, and so are the `out`, `lse` and `d_lse` they get.

    `forward(problem)` returns `out` and `lse`, which is [heads, tokens], in natural log, and -inf where no key is
    seen. `backward(problem, out, lse, d_out, d_lse)` returns the gradients of q, k and v.
    """

    forward: Callable[[Problem], tuple[Tensor, Tensor]]
    backward: Callable[[Problem, Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor, Tensor]]
    backward_in_parts: type[BackwardInParts] | None = None


class Backend(Protocol):
    """A backend's module. Importing it needs neither Triton nor a GPU."""

    def is_default_on(self, device: torch.device) -> bool:
        """Return whether calls on this device may use it without asking for it by name."""

    def why_not(self, problem: Problem) -> str | None:
        """Return the reason that it cannot run `problem`, or None if it can. Tensors' contents are not read."""

    def load(self) -> Kernels:
        """Import the kernels and return them."""
