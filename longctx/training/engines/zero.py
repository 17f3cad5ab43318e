"""DeepSpeed's ZeRO, stages 1 to 3. DeepSpeed itself keeps the float32 weights, and clips the gradient."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from longctx._compat.deepspeed import link_optimizer_state, skip_shared_memory_op, zero3_master_shards
from longctx.config import Recipe
from longctx.errors import as_user_error
from longctx.models.building import skeleton
from longctx.models.loading import load_local_rows, load_weights, patch_for_training
from longctx.models.lora import TrainableModel, make_trainable
from longctx.models.spec import torch_dtype
from longctx.training.engines.base import Engine, FillLocalRows
from longctx.training.optimizer import create_moments, moment_bytes, temporary_bytes
from longctx.training.plan.footprint import Footprint, ParameterCounts, Parts
from longctx.training.runtime.settings import deepspeed_settings, zero_stage

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_BUCKET_VALUES, _LIVE_VALUES = 5e8, 1e9  # DeepSpeed's default reduce_bucket_size and stage3_max_live_parameters


class ZeroEngine(Engine):
    _wrapped: DeepSpeedEngine

    @classmethod
    def footprint(cls, recipe: Recipe, model: TrainableModel, counts: ParameterCounts, ranks: int) -> Footprint:
        size, stage, trained = torch_dtype(recipe).itemsize, zero_stage(recipe), counts.trained
        # A bucket is reduced in a float32 copy, and several micro-batches are summed in float32.
        sums_in_float32 = size < 4 and recipe.gradient_accumulation_steps > 1
        bucket = (2 * size + (4 if size < 4 else 0)) * min(_BUCKET_VALUES, trained)
        buffers = bucket + (size * min(_LIVE_VALUES, counts.total) if stage == 3 else 0)
        weights = size * counts.total / (ranks if stage == 3 else 1)
        gradients = (4 if sums_in_float32 else size) * trained / ranks
        if stage == 1:  # which keeps the whole sum beside a micro-batch's gradient
            gradients = (size + 4.0 * sums_in_float32) * trained
        gpu, host = Parts(weights, gradients, (4 + moment_bytes(recipe)) * trained / ranks, buffers), Parts()
        in_step = (4 + temporary_bytes(recipe)) * trained / ranks  # the gradients are widened for the step
        if recipe.offload_optimizer:
            # Stage 2 keeps a float32 sum on the GPU until the step, and stage 3 on the host.
            sum_on_gpu = gradients if stage == 1 or (sums_in_float32 and stage == 2) else 0
            sum_on_host = gradients if sums_in_float32 and stage == 3 else 0
            host = Parts(gradients=4 * trained / ranks + sum_on_host, optimizer=gpu.optimizer)
            gpu, in_step = gpu._replace(gradients=sum_on_gpu, optimizer=0), 0
        if recipe.offload_parameters:
            gpu, host = gpu._replace(weights=0), host._replace(weights=weights)
        return Footprint(gpu, host, in_step)

    def _load(self) -> TrainableModel:
        import deepspeed

        recipe, device = self.recipe, self.distributed.device
        self._stage = zero_stage(recipe)
        if device.type == "cpu":
            skip_shared_memory_op()
        deepspeed.init_distributed(dist.get_backend())
        self._settings = deepspeed_settings(recipe, self.distributed.world_size)
        with as_user_error(f"DeepSpeed does not take {recipe.deepspeed or 'these settings'}"):
            deepspeed.DeepSpeedConfig(copy.deepcopy(self._settings))  # now, rather than after the weights have loaded
        model = self._load_partitioned() if self._stage == 3 else load_weights(recipe, self.spec, device)
        return patch_for_training(make_trainable(model, recipe, self.spec), recipe, self._plan)

    @torch.no_grad()
    def _load_partitioned(self) -> PreTrainedModel:
        """Return the stock model with its weights partitioned. No rank ever holds all of them."""
        import deepspeed

        recipe, distributed = self.recipe, self.distributed
        if recipe.random_init:
            _partitioning = HfDeepSpeedConfig(self._settings)  # while it lives, transformers builds models partitioned
            return load_weights(recipe, self.spec)
        source = load_local_rows(recipe, self.spec, distributed.rank, distributed.world_size)
        distributed.barrier()  # for the slowest disk, before DeepSpeed's own groups and their timeouts come into play
        with deepspeed.zero.Init(config_dict_or_path=self._settings):
            model = skeleton(recipe, self.spec)
        for name, parameter in model.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                self._rows_of(parameter.zero_()).copy_(source.get_parameter(name))
                dist.all_reduce(parameter)
        for name, buffer in model.named_buffers():
            buffer.data = source.get_buffer(name).to(distributed.device)
        return model

    def _wrap(self) -> DeepSpeedEngine:
        import deepspeed

        return deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=self._settings)[0]

    def _micro_step(self, is_last: bool) -> contextlib.AbstractContextManager[object]:
        self._wrapped.set_gradient_accumulation_boundary(is_last)  # an epoch's last step may be short
        return contextlib.nullcontext()

    def _backward(self, loss: Tensor) -> None:
        self._wrapped.backward(loss, scale_wrt_gas=False)

    def _update(self) -> float:
        self._wrapped.step()
        norm = self._wrapped.get_global_grad_norm()
        return math.nan if norm is None or norm < 0 else float(norm)  # DeepSpeed's ways to say that it overflowed

    def local_state(self) -> Iterator[tuple[str, Tensor]]:
        if self._stage < 3:
            link_optimizer_state(self._wrapped)
        return super().local_state()

    def update_counts(self, steps: int) -> dict[str, int]:
        return dict.fromkeys(self._trained, steps)  # its optimizer sees flat buffers, which always have a gradient

    def _part(self, parameter: nn.Parameter, part: str) -> Tensor:
        import deepspeed

        if part == "weight":
            return self._full_weight(parameter)
        return deepspeed.utils.safe_get_full_optimizer_state(parameter, part)

    def _create_moments(self, update_counts: dict[str, int]) -> None:
        steps = max(update_counts.values())
        if self._stage == 3:
            for flat, optimizer in zero3_master_shards(self._wrapped):
                create_moments(optimizer, flat, steps)
            return
        for group in self.optimizer.param_groups:
            create_moments(self.optimizer, group["params"][0], steps)
        link_optimizer_state(self._wrapped)

    def _restore_part(self, parameter: nn.Parameter, part: str, fill: FillLocalRows) -> None:
        import deepspeed

        value, utils, ranks = self._read_full(parameter, fill), deepspeed.utils, self.distributed.world_size
        if part == "weight":
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.copy_(value)
        set_weight, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if self._stage == 3:  # those two fail on a weight that the ranks do not divide
            set_weight, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
            value = functional.pad(value.flatten(), (0, -value.numel() % ranks)).chunk(ranks)[self.distributed.rank]
        if part == "weight":
            set_weight(parameter, value)
        else:
            set_moment(parameter, value, part)

    def _full_weight(self, parameter: nn.Parameter) -> Tensor:
        import deepspeed

        if parameter.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters(parameter):
            return parameter.detach().clone()

    def _master_shards(self) -> list[Tensor]:
        if self._stage == 3:  # its optimizer holds them only while it steps
            return [flat for flat, _ in zero3_master_shards(self._wrapped)]
        return super()._master_shards()
