"""The terms in which an engine reports its memory to the plan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn


class ParameterCounts(NamedTuple):
    """How many values a model's weights hold."""

    total: int
    trained: int
    largest_layer: int
    outside_layers: int  # embeddings, the head and the last norm

    @staticmethod
    def of(model: nn.Module, layers: Sequence[nn.Module]) -> ParameterCounts:
        total = count_values(model.parameters())
        return ParameterCounts(
            total,
            count_values(p for p in model.parameters() if p.requires_grad),
            max((count_values(layer.parameters()) for layer in layers), default=0),
            total - count_values({p for layer in layers for p in layer.parameters()}),
        )

    @property
    def frozen(self) -> int:
        return self.total - self.trained

    @property
    def trained_share(self) -> float:
        return self.trained / self.total


class Parts(NamedTuple):
    """Bytes that one rank holds throughout a step, by what they are for."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    buffers: float = 0  # gathered or cast weights, and gradients on their way


class Footprint(NamedTuple):
    """An engine's memory on one rank, in bytes and without activations."""

    gpu: Parts
    host: Parts = Parts()
    in_step: float = 0  # more on the GPU while the optimizer steps, when the activations are gone
    layer_casts: float = 0  # 16-bit copies of a layer's weights, which one that recomputes nothing saves


def count_values(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
