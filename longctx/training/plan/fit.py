"""Fitting a recipe to hardware."""

import dataclasses
import math
from typing import NamedTuple

from torch import nn

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.hf.activations import activation_costs
from longctx.hf.layers.experts import is_fused_experts
from longctx.hf.layers.mlp import is_fused_mlp
from longctx.hf.mixers.finding import find_mixers
from longctx.hf.model_info import ModelInfo
from longctx.memory.layer_plan import Costs, LayerPlan, PlanOverrides, choose
from longctx.models.lora.dora import dora_layers
from longctx.models.shrink import dropouts
from longctx.training.plan.adapter_costs import with_adapter_costs
from longctx.training.plan.hardware import Hardware
from longctx.training.plan.state import State, state_of


class Plan(NamedTuple):
    hardware: Hardware
    state: State
    costs: Costs
    layers: LayerPlan

    @property
    def gpu_activations(self) -> float:
        return dataclasses.replace(self.costs, first_gradients=0, layer_gradients=0).on_gpu(self.layers)

    @property
    def gpu_peak(self) -> float:
        in_backward = _resting(self.state, self.costs) + self.costs.on_gpu(self.layers)
        return max(in_backward, sum(self.state.gpu) + self.state.in_step)

    @property
    def host_peak(self) -> float:
        """The peak of the first machine. Pinned memory is never given back, so the export comes on top."""
        of_a_rank = sum(self.state.host) + self.costs.on_host(self.layers)
        return self.hardware.local_ranks * of_a_rank + self.state.in_export

    @property
    def fits(self) -> bool:
        return self.gpu_peak <= self.hardware.gpu_room and self.host_peak <= self.hardware.host_room


def fit(recipe: Recipe, model: nn.Module, hardware: Hardware) -> Plan:
    """Return the fastest plan that fits, or else the one that comes nearest. `model` is from `dry_run`."""
    return fit_layers(recipe, model, hardware, state_of(recipe, model, hardware.ranks), plan_overrides(recipe, model))


def fit_layers(recipe: Recipe, model: nn.Module, hardware: Hardware, state: State, overrides: PlanOverrides) -> Plan:
    """Return the plan for a known `state`. This is the part of `fit` that depends on the length."""
    costs = _costs(recipe, model, state, hardware.ranks)
    host_room = (hardware.host_room - state.in_export) / hardware.local_ranks - sum(state.host)
    layers = choose(costs, hardware.gpu_room - _resting(state, costs), max(host_room, 0), overrides)
    return Plan(hardware, state, costs, layers)


def plan_overrides(recipe: Recipe, model: nn.Module) -> PlanOverrides:
    """Return the parts of the plan that the recipe fixes, or that this model leaves no choice in."""
    info = ModelInfo.of(model)
    decoder, layers = info.decoder, len(info.layers)
    if (recipe.kept_layers or 0) + (recipe.recomputed_layers or 0) > layers:
        raise UserError(f"kept_layers and recomputed_layers add up to more than the model's {layers} layers")
    has_mlps, has_experts = (any(map(is_fused, decoder.modules())) for is_fused in (is_fused_mlp, is_fused_experts))
    fused = has_experts or (has_mlps and not info.experts_per_token)
    if not fused and (recipe.mlp_tiles or 1) > 1:
        raise UserError("mlp_tiles needs a model whose MLPs are SwiGLU or GeGLU, or experts that longctx fuses")
    # What other layers save when they recompute nothing is not known well enough to fill a GPU with.
    mixers = find_mixers(info)
    unusual = recipe.lora_dropout or dora_layers(decoder) or recipe.fp8_linear or dropouts(decoder.config)
    known = fused and not (unusual or mixers.recurrent or mixers.out_of_reach)
    kept = recipe.kept_layers if known or recipe.kept_layers else 0
    return PlanOverrides(kept, recipe.offload_activations, recipe.recomputed_layers, recipe.mlp_tiles if fused else 1)


def as_given(overrides: PlanOverrides) -> LayerPlan:
    """Return the plan where there is no GPU's memory to plan for. `patch` itself sees to offload_activations."""
    return LayerPlan(overrides.kept or 0, 0, overrides.recomputed or 0, overrides.mlp_tiles or 1)


def _costs(recipe: Recipe, model: nn.Module, state: State, ranks: int) -> Costs:
    info, size = ModelInfo.of(model), 4 if recipe.dtype == "float32" else 2
    tokens = math.ceil(recipe.per_device_train_batch_size * recipe.row_length / recipe.sequence_parallel_size)
    layers, head = info.layers, info.head
    costs = activation_costs(info, layers, tokens, size, any(p.requires_grad for p in head.parameters()))
    costs = with_adapter_costs(dataclasses.replace(costs, rest=costs.rest + state.layer_casts), info, tokens, size)
    costs = dataclasses.replace(costs, tiles_cost_time=bool(info.experts_per_token or recipe.load_in_4bit))
    if recipe.sequence_parallel_size > 1:
        # The ring's float32 sums and visiting keys, or a second layout of a mixer's inputs and output.
        exchanged = max(6 * costs.attention, 0.5 * costs.in_attention if find_mixers(info).recurrent else 0)
        costs = dataclasses.replace(
            costs, in_attention=costs.in_attention + exchanged, rest=costs.rest + costs.attention
        )
    if recipe.gradient_accumulation_steps == 1 and recipe.engine == "ddp" and ranks == 1 and layers:
        # Gradients then appear as the activations go.
        in_layers = state.gpu.gradients * state.layers_share
        first = state.gpu.gradients - in_layers
        costs = dataclasses.replace(costs, first_gradients=first, layer_gradients=in_layers / len(layers))
    return costs


def _resting(state: State, costs: Costs) -> float:
    return sum(state.gpu) - costs.first_gradients - costs.layers * costs.layer_gradients
