"""DDP: one process, or several that each hold the whole model."""

import contextlib

from torch import nn

from longctx.config import Recipe
from longctx.models.loading import load_model, load_weights, patch_for_training, trains_in_16_bits
from longctx.models.lora import TrainableModel
from longctx.models.spec import torch_dtype
from longctx.training.engines.base import Engine
from longctx.training.optimizer import moment_bytes, temporary_bytes
from longctx.training.plan.footprint import Footprint, ParameterCounts, Parts, count_values


class DdpEngine(Engine):
    @classmethod
    def footprint(cls, recipe: Recipe, model: TrainableModel, counts: ParameterCounts, ranks: int) -> Footprint:
        size = torch_dtype(recipe).itemsize
        in_16_bits = count_values(p for name, p in model.named_parameters() if trains_in_16_bits(recipe, name, p))
        gradients = 4.0 * counts.trained - 2 * in_16_bits  # and as much again for the weights that they belong to
        weights = gradients + counts.frozen_bytes(size) + counts.scale_bytes
        casts = 0 if in_16_bits or size == 4 else size * counts.trained_in_layer
        saved, stack = size * counts.dequantized_in_layer, size * counts.dequantized_stack
        buckets = gradients if ranks > 1 else 0
        gpu = Parts(weights, gradients, moment_bytes(recipe) * counts.trained, 2 * casts + saved + stack + buckets)
        return Footprint(gpu, in_step=temporary_bytes(recipe) * counts.trained, layer_casts=casts + saved)

    def _load(self) -> TrainableModel:
        recipe, device = self.recipe, self.distributed.device
        if not self._for_training:
            return patch_for_training(load_weights(recipe, self.spec, device), recipe, self._plan)
        return load_model(recipe, self.spec, device, self._plan)

    def _wrap(self) -> nn.Module:
        return self.distributed.accelerator.prepare(self.model)

    def _micro_step(self, is_last: bool) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if is_last else self.distributed.accelerator.no_sync(self._wrapped)
