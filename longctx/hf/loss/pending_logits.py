"""Placeholder logits that record what a model does to them.

Its scaling and softcap are so kept without knowing which model it is, and anything else is refused.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from longctx_kernels.layers.cross_entropy import LogitMap


@dataclass(frozen=True)
class PendingLogits:
    """Logits that are not computed: the head's input, and what the model has done to its output so far."""

    hidden: Tensor
    logit_map: LogitMap

    def __mul__(self, factor: float) -> PendingLogits:
        if not isinstance(factor, int | float):
            refuse_chunking("multiplies its logits by a tensor")
        scale, softcap = self.logit_map
        scaled = LogitMap(scale * factor) if softcap is None else LogitMap(scale, softcap * factor)
        return replace(self, logit_map=scaled)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> PendingLogits:
        return self * (1 / divisor)

    def tanh(self) -> PendingLogits:
        if self.logit_map.softcap is not None:
            refuse_chunking("caps its logits twice")
        return replace(self, logit_map=LogitMap(self.logit_map.scale, 1.0))

    def float(self) -> PendingLogits:
        return self

    contiguous = float

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> PendingLogits:
        return args[0].tanh() if func is torch.tanh else refuse_chunking(f"applies {func.__name__} to its logits")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse_chunking(f"uses its logits' {name}")

    def _refuse_operator(self, *_: Any) -> NoReturn:
        refuse_chunking("slices or shifts its logits")

    __getitem__ = __setitem__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse_operator


class PlaceholderHead(nn.Module):
    """Stands in for a model's head, and returns `PendingLogits`."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        vars(self)["head"] = head

    def forward(self, hidden: Tensor) -> PendingLogits:
        return PendingLogits(hidden, LogitMap())

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["head"], name)


def refuse_chunking(what_the_model_does: str) -> NoReturn:
    raise NotImplementedError(
        f"longctx cannot compute the loss in chunks: this model {what_the_model_does}; "
        "return_logits=True computes it from the whole logits"
    )
