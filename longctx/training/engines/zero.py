"""DeepSpeed's ZeRO, stages 1 to 3. It keeps the float32 copies of the weights itself."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from longctx.errors import as_user_error
from longctx.models.building import skeleton
from longctx.models.loading import load_local_rows, load_weights, local_rows, patch_for_training
from longctx.models.lora import make_trainable
from longctx.training.engines.base import Engine
from longctx.training.optimizer import create_moments
from longctx.training.runtime.settings import deepspeed_settings


class Zero(Engine):
    def own_state(self) -> Iterator[tuple[str, Tensor]]:
        if self.recipe.engine != "zero3":
            self._link_moments()
        return super().own_state()

    def updates(self, steps: int) -> dict[str, int]:
        return dict.fromkeys(self._trained, steps)  # its optimizer sees flat buffers, which always have a gradient

    def _load(self) -> Any:
        import deepspeed

        recipe, world = self.recipe, self.world
        if world.device.type == "cpu":  # it would take a minute to compile an all-reduce that only inference uses
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist.get_backend())
        self._settings = deepspeed_settings(recipe, world.size)
        with as_user_error(f"DeepSpeed does not take {recipe.deepspeed or 'these settings'}"):
            deepspeed.DeepSpeedConfig(copy.deepcopy(self._settings))  # now, rather than after the weights have loaded
        model = self._partitioned() if recipe.engine == "zero3" else load_weights(recipe, self.spec, world.device)
        return patch_for_training(make_trainable(model, recipe, self.spec), recipe, self.plan)

    @torch.no_grad()
    def _partitioned(self) -> Any:
        import deepspeed

        recipe, place = self.recipe, (self.world.rank, self.world.size)
        if recipe.random_init:
            _partitioning = HfDeepSpeedConfig(self._settings)  # while it lives, transformers builds models partitioned
            return load_weights(recipe, self.spec)
        source = load_local_rows(recipe, self.spec, *place)
        self.world.wait()  # for the slowest disk, before DeepSpeed's own groups and their time-outs come into play
        with deepspeed.zero.Init(config_dict_or_path=self._settings):
            model = skeleton(recipe, self.spec)
        for name, parameter in model.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                local_rows(parameter.zero_(), *place).copy_(source.get_parameter(name))
                dist.all_reduce(parameter)
        for name, buffer in model.named_buffers():
            buffer.data = source.get_buffer(name).to(self.world.device)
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

    def _master_shards(self) -> list[Tensor]:
        if self.recipe.engine == "zero3":  # its optimizer holds them only while it steps
            return list(self._wrapped.optimizer.fp32_partitioned_groups_flat)
        return super()._master_shards()

    def _held(self, parameter: nn.Parameter, part: str) -> Tensor:
        import deepspeed

        if part == "weight":
            return self._whole(parameter)
        return deepspeed.utils.safe_get_full_optimizer_state(parameter, part)

    def _create_moments(self, updates: dict[str, int]) -> None:
        zero, steps = self._wrapped.optimizer, max(updates.values())
        if self.recipe.engine == "zero3":
            for number, flat in enumerate(zero.fp32_partitioned_groups_flat):
                create_moments(zero._sub_group_optimizer(number), flat, steps)
            return
        for group in self.optimizer.param_groups:
            create_moments(self.optimizer, group["params"][0], steps)
        self._link_moments()

    def _link_moments(self) -> None:
        """Stages 1 and 2 do this by themselves after stepping their first group, and so miss the second."""
        self._wrapped.optimizer._hp_optimizer_states_linked = False
        self._wrapped.optimizer._lazy_init_hp_params_optimizer_state()

    def _restore(self, parameter: nn.Parameter, part: str, read_own_rows: Callable[[Tensor], object]) -> None:
        import deepspeed

        whole, utils = self._read_whole(parameter, read_own_rows), deepspeed.utils
        if part == "weight":
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.copy_(whole)
        set_weight, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if self.recipe.engine == "zero3":  # those two fail on a weight that the ranks do not divide
            set_weight, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
            padded = functional.pad(whole.flatten(), (0, -whole.numel() % self.world.size))
            whole = padded.chunk(self.world.size)[self.world.rank]
        if part == "weight":
            set_weight(parameter, whole)
        else:
            set_moment(parameter, whole, part)

    def _whole(self, parameter: nn.Parameter) -> Tensor:
        import deepspeed

        if parameter.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters(parameter):
            return parameter.detach().clone()
