"""DeepSpeed's ZeRO, stages 1 to 3. It keeps the float32 copies of the weights itself."""

import contextlib
import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from longctx.config import blaming
from longctx.hf.loading import load_own_rows, load_weights, make_trainable, own_rows, patch_for_training, skeleton
from longctx.train.engines.base import Engine
from longctx.train.settings import deepspeed_settings


class Zero(Engine):
    def _load(self) -> Any:
        import deepspeed

        recipe, world = self.recipe, self.world
        if world.device.type == "cpu":  # it would take a minute to compile an all-reduce that only inference uses
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist.get_backend())
        self._settings = deepspeed_settings(recipe, world.size)
        with blaming(f"DeepSpeed does not take {recipe.deepspeed or 'these settings'}"):
            deepspeed.DeepSpeedConfig(copy.deepcopy(self._settings))  # now, rather than after the weights have loaded
        model = self._partitioned() if recipe.engine == "zero3" else load_weights(recipe, self.config, world.device)
        return patch_for_training(make_trainable(model, recipe), recipe)

    @torch.no_grad()
    def _partitioned(self) -> Any:
        import deepspeed

        recipe, place = self.recipe, (self.world.rank, self.world.size)
        if recipe.random_init:
            _partitioning = HfDeepSpeedConfig(self._settings)  # while it lives, transformers builds models partitioned
            return load_weights(recipe, self.config)
        source = load_own_rows(recipe, self.config, *place)
        with deepspeed.zero.Init(config_dict_or_path=self._settings):
            model = skeleton(recipe, self.config)
        for name, parameter in model.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                own_rows(parameter.zero_(), *place).copy_(source.get_parameter(name))
                dist.all_reduce(parameter)
        for name, buffer in model.named_buffers():
            buffer.data = source.get_buffer(name).to(self.world.device)
        model.generation_config = source.generation_config
        return model

    def _wrap(self) -> Any:
        import deepspeed

        return deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=self._settings)[0]

    def _micro_step(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        self._wrapped.set_gradient_accumulation_boundary(last)  # an epoch's last step may be short
        return contextlib.nullcontext()

    def _backward(self, loss: Tensor) -> None:
        self._wrapped.backward(loss, scale_wrt_gas=False)

    def _update(self) -> float:
        self._wrapped.step()
        norm = self._wrapped.get_global_grad_norm()
        return float("nan") if norm is None or norm < 0 else float(norm)  # its ways to say that it overflowed

    def _whole(self, parameter: nn.Parameter) -> Tensor:
        import deepspeed

        if parameter.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters(parameter):
            return parameter.detach().clone()
