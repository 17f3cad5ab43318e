"""The activations that LoRA's dropout and DoRA add to a layer. Plain LoRA adds too few to count."""

import dataclasses
import re

from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn

from longctx.hf.model_info import ModelInfo
from longctx.memory.layer_plan import Costs
from longctx.models.lora.dora import dora_layers

_IN_MLP = re.compile("mlp|feed_forward|expert")  # in a module's path


def with_adapter_costs(costs: Costs, info: ModelInfo, tokens: int, size: int) -> Costs:
    """Return `costs` with those of the layer whose adapters save the most, in a dtype of `size` bytes."""
    in_mlp = others = 0.0
    for layer in info.layers:
        adapters = {path: module for path, module in layer.named_modules() if isinstance(module, LoraLayer)}
        saved = {path: tokens * _saved_bytes(adapter, info, size) for path, adapter in adapters.items()}
        own_mlp = sum(part for path, part in saved.items() if _IN_MLP.search(path))
        in_mlp, others = max(in_mlp, own_mlp), max(others, sum(saved.values()) - own_mlp)
    return dataclasses.replace(
        costs,
        rest=costs.rest + in_mlp + others,
        in_attention=costs.in_attention + others,
        around_mlp=costs.around_mlp + others,
        in_mlp=costs.in_mlp + in_mlp,
        shared=costs.shared + max(map(_dora_workspace, dora_layers(info.decoder)), default=0),
    )


def _saved_bytes(adapter: LoraLayer, info: ModelInfo, size: int) -> float:
    """Return the bytes for one token: dropout's output and mask, and DoRA's input and three copies of its output."""
    is_routed = isinstance(adapter, ParamWrapper) and adapter.parameter_name == "down_proj"
    inputs = adapter.in_features * (info.experts_per_token if is_routed else 1)
    drops = any(isinstance(dropout, nn.Dropout) for dropout in adapter.lora_dropout.values())
    dora = size * (inputs + 3 * adapter.out_features) if adapter.lora_magnitude_vector else 0
    return drops * (size + 1) * inputs + dora


def _dora_workspace(adapter: LoraLayer) -> float:
    """Return the bytes with which PEFT finds a weight's norms: an identity matrix, and copies of the weight."""
    return 6 * adapter.in_features * (adapter.in_features + 2 * adapter.out_features)
