"""A stand-in for an indexer's scores, which records what the indexer does to them and computes nothing.

transformers has helpers before and after the scoring, but each family writes the scoring itself inline. All of them
come to `sum over heads of weight * relu(q . k)`, which `select_keys` computes in tiles. Anything else is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True, eq=False)
class Scores:
    """Stands for [batch, tokens, heads, keys], or for its sum over the heads."""

    q: Tensor  # [batch, tokens, heads, dim]
    k: Tensor  # [batch, keys, dim]
    weights: Tensor | None = None  # [batch, tokens, heads]
    is_rectified: bool = False
    is_summed: bool = False

    def __mul__(self, factor: float) -> Scores:
        """Return the scores as they are: a positive factor commutes with ReLU, and changes no ranking."""
        return self if isinstance(factor, float | int) and factor > 0 else _refuse("a factor that is no constant")

    __truediv__ = __mul__

    def relu(self) -> Scores:
        return _refuse("ReLU after the sum") if self.is_summed else replace(self, is_rectified=True)

    def sum(self, dim: int, weights: Tensor | None = None) -> Scores:
        if dim != -2 or self.is_summed or not self.is_rectified:
            _refuse("another sum than that of the heads' ReLUs")
        return replace(self, weights=weights, is_summed=True)

    def squeeze(self, dim: int) -> Scores:
        return self if dim == -2 and self.is_summed else _refuse("squeeze")

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Scores:
        if func in (functional.relu, torch.relu):
            return args[0].relu()
        return _refuse(func.__name__)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(name)


class TorchWithoutScores:
    """Takes the place of `torch` among an indexer's globals."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def matmul(left: Tensor, right: Tensor | Scores) -> Scores:
        """Record the product of the queries and the keys, or that of the heads' weights and their scores."""
        if isinstance(right, Scores) and left.shape == (*right.q.shape[:2], 1, right.q.shape[2]):
            return right.sum(-2, left.squeeze(2))
        if isinstance(right, Tensor) and left.ndim == right.ndim == 4 and right.shape[1] == 1:
            return Scores(left, right.squeeze(1).mT)
        return _refuse("another matrix product")


def _refuse(operation: str) -> NoReturn:
    raise NotImplementedError(f"longctx cannot run this model: its indexer scores keys with {operation}")
