"""The arithmetic that a step needs, for MFU and for the plan's step time. Recomputation is not counted."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from torch import nn

from longctx.hf.mixers.finding import find_mixers
from longctx.hf.model_info import ModelInfo
from longctx.models.projections import expert_stacks


class Products(NamedTuple):
    """The FLOPs that one token takes in some matrices."""

    forward: float
    backward: float


class ModelFlops:
    """Called with the lengths of a step's documents, it returns that step's FLOPs.

    Attributes:
        dense: the products of the decoder's matrices that every token goes through.
        experts: those of the experts that a token is routed to, and of their adapters.
        expert_weights: the number of weights in all those experts.
        head: those of the output head.
        stream_values: a token's values in all layers that have several residual streams.
        mixers: attention and the other token mixers, which give their own FLOPs.
    """

    def __init__(self, info: ModelInfo) -> None:
        shares = _routed_shares(info)
        self.dense = _products(Counter(weight for weight in _multiplied_weights(info) if weight not in shares))
        self.experts, self.expert_weights = _products(shares), sum(weight.numel() for weight in shares)
        self.head = _products(dict.fromkeys(info.head.parameters(), 1))
        self.stream_values = sum(shape.hidden_size * shape.streams for shape in info.shapes if shape.streams > 1)
        self.mixers = find_mixers(info).all
        self.per_token = sum(map(sum, (self.dense, self.experts, self.head)))

    def __call__(self, lengths: np.ndarray) -> float:
        return self.per_token * int(lengths.sum()) + sum(mixer.flops(lengths) for mixer in self.mixers)


def _products(uses: Mapping[nn.Parameter, float]) -> Products:
    """Return the FLOPs of weights that a token uses so often. One that trains has a second product in the backward."""
    forward = {weight: 2 * weight.numel() * count for weight, count in uses.items()}
    return Products(sum(forward.values()), sum(flops * (1 + weight.requires_grad) for weight, flops in forward.items()))


def _multiplied_weights(info: ModelInfo) -> Iterator[nn.Parameter]:
    """Yield the decoder's weights without its lookup tables, each as often as layers hold it."""
    decoder = info.decoder
    tables = [decoder.get_input_embeddings(), *(m for m in decoder.modules() if isinstance(m, nn.Embedding))]
    lookups = {weight for table in tables for weight in table.parameters()}
    return (weight for module in decoder.modules() for weight in module.parameters(False) if weight not in lookups)


def _routed_shares(info: ModelInfo) -> dict[nn.Parameter, float]:
    """Return each weight of the routed experts, with the share of it that one token uses."""
    shares, chosen = dict[nn.Parameter, float](), info.experts_per_token
    for name, stack in expert_stacks(info).items():
        if chosen and "shared_expert" not in name:
            experts = info.model.get_submodule(name.rpartition(".")[0])  # with PEFT's wrappers
            shares |= dict.fromkeys(experts.parameters(), chosen / len(stack))
    return shares
