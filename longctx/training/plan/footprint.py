"""The terms in which an engine reports its memory to the plan."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from longctx.hf.layers.experts import is_fused_experts
from longctx.models.weights.four_bit import four_bit_scale_bytes


class ParameterCounts(NamedTuple):
    """How many values a model's weights hold."""

    total: int
    trained: int
    largest_layer: int
    outside_layers: int  # embeddings, the head and the last norm
    trained_in_layer: int  # the most that train in any one layer
    four_bit: int
    four_bit_in_layer: int
    dequantized_in_layer: int  # the most that a layer saves dequantized for its backward
    dequantized_stack: int  # the largest stack of fused experts, which is dequantized for each product and not saved
    scale_bytes: float  # of the 4-bit weights' scales, which no engine shards

    @staticmethod
    def of(model: nn.Module, layers: Sequence[nn.Module]) -> ParameterCounts:
        def most_in_a_layer(among: Container[Tensor]) -> int:
            return max((count_values(p for p in layer.parameters() if p in among) for layer in layers), default=0)

        every, scales = set(model.parameters()), four_bit_scale_bytes(model)
        trained = {p for p in every if p.requires_grad}
        stacks = {p for m in model.modules() if is_fused_experts(m) for p in m.parameters(False) if p in scales}
        return ParameterCounts(
            total=count_values(every),
            trained=count_values(trained),
            largest_layer=most_in_a_layer(every),
            outside_layers=count_values(every - {p for layer in layers for p in layer.parameters()}),
            trained_in_layer=most_in_a_layer(trained),
            four_bit=count_values(scales),
            four_bit_in_layer=most_in_a_layer(scales),
            dequantized_in_layer=most_in_a_layer(scales.keys() - stacks),
            dequantized_stack=max((stack.numel() for stack in stacks), default=0),
            scale_bytes=sum(scales.values()),
        )

    def frozen_bytes(self, value_bytes: int) -> float:
        """Return the bytes of the frozen weights without `scale_bytes`, in a dtype of `value_bytes` bytes."""
        return value_bytes * (self.frozen - self.four_bit) + 0.5 * self.four_bit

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
