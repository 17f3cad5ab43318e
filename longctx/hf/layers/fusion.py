"""The fusion rules. Each recognises the modules that compute one thing, and reports what those keep in memory.

A module is recognised by running it on a few small CPU tensors, never by its name. Any other is left as it is.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from longctx.hf.layers import experts, mlp, norm, rope, sandwich, streams
from longctx.hf.layers.hybrid import gated_attention, gated_norm, mixer
from longctx.hf.layers.probing import probing
from longctx.hf.model_info import LayerShape
from longctx.hf.overrides import Forward, has_own_forward, override
from longctx.memory.layer_plan import Activations


class FusionRule(NamedTuple):
    # The fused forward for a module, or None if the rule does not cover it.
    match: Callable[[nn.Module], Forward | None]
    # The share of a decoder layer's activations that such modules in it take, whether they were fused or not.
    activations: Callable[[nn.Module, LayerShape], Activations] = lambda _layer, _shape: Activations()


RULES = (
    FusionRule(norm.as_norm, norm.activations),
    FusionRule(mlp.as_mlp, mlp.activations),
    FusionRule(experts.as_experts, experts.activations),
    FusionRule(experts.as_expert_lora),
    FusionRule(experts.as_router),
    FusionRule(experts.as_block_of_all_experts),
    FusionRule(sandwich.as_sandwich_layer),
    FusionRule(gated_norm.as_gated_norm),
    FusionRule(streams.as_stream_norm, streams.activations),
    FusionRule(streams.as_stream_reader),
    FusionRule(mixer.as_scan_mixer),
    FusionRule(gated_attention.as_gated_attention, gated_attention.activations),
    FusionRule(rope.with_fused_rope),
)


def fuse(decoder: nn.Module) -> None:
    """Give each module the fused forward of the first rule that recognises it, in place."""
    with probing(), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for module in decoder.modules():
            matches = () if has_own_forward(module) else (rule.match(module) for rule in RULES)
            if fused := next(filter(None, matches), None):
                override(module, fused)
