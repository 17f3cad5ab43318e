"""The activations that the experts' kernels compute."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Activation:
    """`function(gate) * (up + up_offset)`, or `function(gate)` alone if the layout is "ungated".

    With a `limit`, `up` is clamped to it on both sides, and `gate` from above, before or after the function.
    """

    function: Literal["swish", "gelu_tanh", "relu2"] = "swish"  # swish is x * sigmoid(alpha * x)
    layout: Literal["halves", "interleaved", "ungated"] = "halves"  # of gate and up among the columns, gate first
    alpha: float = 1.0
    up_offset: float = 0.0
    limit: float | None = None
    clamps_after: bool = False

    def __call__(self, projected: Tensor) -> Tensor:
        """Compute the activation in plain PyTorch."""
        if self.layout == "ungated":
            return self._of_gate(projected)
        gate, up = projected.chunk(2, -1) if self.layout == "halves" else (projected[..., ::2], projected[..., 1::2])
        if self.limit is not None:
            up = up.clamp(-self.limit, self.limit)
        return self._of_gate(gate) * (up + self.up_offset if self.up_offset else up)

    def _of_gate(self, gate: Tensor) -> Tensor:
        if self.limit is None:
            return self._function(gate)
        if self.clamps_after:
            return self._function(gate).clamp(max=self.limit)
        return self._function(gate.clamp(max=self.limit))

    def _function(self, x: Tensor) -> Tensor:
        if self.function == "relu2":
            return functional.relu(x).square()
        if self.function == "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        return functional.silu(x) if self.alpha == 1 else x * torch.sigmoid(self.alpha * x)
