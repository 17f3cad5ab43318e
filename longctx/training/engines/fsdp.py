"""FSDP2: weights, gradients and optimizer state are sharded over all ranks, from the moment they load."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from longctx.data.steps import Step
from longctx.eval.scorer import Scores
from longctx.hf.model_info import ModelInfo, is_adapter_weight
from longctx.models.building import replace_parameters, skeleton, stock_name
from longctx.models.loading import load_local_rows, local_rows, patch_for_training
from longctx.models.lora import make_trainable
from longctx.training.engines.base import Engine


class Fsdp(Engine):
    def score(self, step: Step) -> Scores:
        scores = super().score(step)
        self.model.reshard()  # the outermost unit waits for a backward
        return scores

    def _load(self) -> Any:
        recipe, device = self.recipe, self.world.device
        model = make_trainable(skeleton(recipe, self.spec), recipe, self.spec)
        if not self._trains:
            model.requires_grad_(False)
        # Adapters and buffers are small and already hold their values. The rest has no memory until it is sharded.
        adapters = {name: p.detach() for name, p in model.named_parameters() if is_adapter_weight(name)}
        buffers = dict(model.named_buffers())
        replace_parameters(
            model, lambda p: torch.empty_like(p, device="meta", dtype=torch.float32 if p.requires_grad else p.dtype)
        )
        patch_for_training(model, recipe, self.plan)
        offload = recipe.offload_optimizer or recipe.offload_parameters
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (self.world.size,)),
            "mp_policy": MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy(),
        }
        for module in (*ModelInfo.of(model).layers, model):
            fully_shard(module, **options)
        model.to_empty(device="cpu" if offload else device)

        with torch.no_grad():
            buffers |= self._randomise(model) if recipe.random_init else self._read_shards(model)
            for name, whole in adapters.items():
                _local(model.get_parameter(name)).copy_(local_rows(whole, self.world.rank, self.world.size))
            for name, buffer in model.named_buffers():
                buffer.data = buffers[name].to(device)
        return model

    def _read_shards(self, model: Any) -> dict[str, Tensor]:
        """Fill this rank's shards from the base, and return the base's buffers."""
        source = load_local_rows(self.recipe, self.spec, self.world.rank, self.world.size)
        for name, parameter in model.named_parameters():
            if not is_adapter_weight(name):
                _local(parameter).copy_(source.get_parameter(stock_name(name)))
        buffers = dict(source.named_buffers(remove_duplicate=False))
        return {name: buffers[stock_name(name)] for name, _ in model.named_buffers() if stock_name(name) in buffers}

    def _randomise(self, model: Any) -> dict[str, Tensor]:
        # Only on GPUs does DTensor give each shard its own numbers from one seed.
        torch.default_generator.manual_seed(self.recipe.seed + self.world.rank)
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
        model.initialize_weights()
        return {}

    def _update(self) -> float:
        # By hand, because offloaded shards are on the CPU, where NCCL cannot reduce their norm.
        shards = [_local(p.grad) for p in self.model.parameters() if p.grad is not None]
        squared = torch.nn.utils.get_total_norm(shards).to(self.world.device).square()
        dist.all_reduce(squared)
        norm = squared.sqrt().item()
        if 0 < self.recipe.max_grad_norm < norm:
            torch._foreach_mul_(shards, self.recipe.max_grad_norm / (norm + 1e-6))
        if math.isfinite(norm):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _master_shards(self) -> list[Tensor]:
        return [_local(weight.detach()) for weight in self._trained.values()]

    def _own_rows(self, parameter: nn.Parameter, part: str) -> Tensor:
        return _local(self._held(parameter, part))

    def _restore(self, parameter: nn.Parameter, part: str, read_own_rows: Callable[[Tensor], object]) -> None:
        read_own_rows(self._own_rows(parameter, part))

    def _whole(self, parameter: nn.Parameter) -> Tensor:
        shard = parameter.detach().to(self.world.device)
        assert isinstance(shard, DTensor)
        return shard.full_tensor()


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
