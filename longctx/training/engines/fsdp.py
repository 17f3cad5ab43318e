"""FSDP2: weights, gradients and optimizer state are sharded over all ranks, from the moment they load."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from longctx._compat.transformers import mark_uninitialized
from longctx.config import Recipe
from longctx.hf.model_info import ModelInfo, is_adapter_weight
from longctx.models.building import replace_parameters, skeleton, stock_name
from longctx.models.loading import load_local_rows, patch_for_training
from longctx.models.lora import TrainableModel, make_trainable
from longctx.models.spec import torch_dtype
from longctx.training.engines.base import Engine, FillLocalRows
from longctx.training.optimizer import moment_bytes, temporary_bytes
from longctx.training.plan.footprint import Footprint, ParameterCounts, Parts


class FsdpEngine(Engine):
    @classmethod
    def footprint(cls, recipe: Recipe, model: TrainableModel, counts: ParameterCounts, ranks: int) -> Footprint:
        size, share, trained = torch_dtype(recipe).itemsize, counts.trained_share, counts.trained
        # The outermost unit and two layers are unsharded at once, and one unit's gradient is reduced in float32.
        unsharded = size * (counts.outside_layers * (1 + share) + 3 * counts.largest_layer)
        buffers = unsharded + 4 * share * max(counts.outside_layers, counts.largest_layer)
        shards = Parts(
            weights=(4 * trained + size * counts.frozen) / ranks,
            gradients=4 * trained / ranks,
            optimizer=moment_bytes(recipe) * trained / ranks,
        )
        if _offloads(recipe):
            return Footprint(gpu=Parts(buffers=buffers), host=shards)
        return Footprint(shards._replace(buffers=buffers), in_step=temporary_bytes(recipe) * trained / ranks)

    def _load(self) -> TrainableModel:
        recipe, device = self.recipe, self.distributed.device
        model = make_trainable(skeleton(recipe, self.spec), recipe, self.spec)
        if not self._for_training:
            model.requires_grad_(False)
        # Adapters and buffers are small and already hold their values. The rest has no memory until it is sharded.
        adapters = {name: p.detach() for name, p in model.named_parameters() if is_adapter_weight(name)}
        buffers = dict(model.named_buffers())
        replace_parameters(
            model, lambda p: torch.empty_like(p, device="meta", dtype=torch.float32 if p.requires_grad else p.dtype)
        )
        patch_for_training(model, recipe, self._plan)
        mesh = init_device_mesh(device.type, (self.distributed.world_size,))
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if _offloads(recipe) else OffloadPolicy()
        for module in (*ModelInfo.of(model).layers, model):
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
        model.to_empty(device="cpu" if _offloads(recipe) else device)

        with torch.no_grad():
            if recipe.random_init:
                self._initialize_shards(model)
            else:
                buffers |= self._read_shards(model)
            for name, full in adapters.items():
                self._local(model.get_parameter(name)).copy_(self._rows_of(full))
            for name, buffer in model.named_buffers():
                buffer.data = buffers[name].to(device)
        return model

    def _read_shards(self, model: TrainableModel) -> dict[str, Tensor]:
        """Fill this rank's shards from the base, and return the base's buffers."""
        source = load_local_rows(self.recipe, self.spec, self.distributed.rank, self.distributed.world_size)
        for name, parameter in model.named_parameters():
            if not is_adapter_weight(name):
                self._local(parameter).copy_(source.get_parameter(stock_name(name)))
        buffers = dict(source.named_buffers(remove_duplicate=False))
        return {name: buffers[stock_name(name)] for name, _ in model.named_buffers() if stock_name(name) in buffers}

    def _initialize_shards(self, model: TrainableModel) -> None:
        """Fill this rank's shards with random weights."""
        # Only on GPUs does DTensor give each shard its own numbers from one seed.
        torch.default_generator.manual_seed(self.recipe.seed + self.distributed.rank)
        mark_uninitialized(model)
        model.initialize_weights()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with super().evaluating():
            yield
        self.model.reshard()  # the outermost unit would stay unsharded until a backward pass

    def _local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def _global_norm(self, local_norm: Tensor) -> Tensor:
        # Not DTensor's own norm: offloaded shards are on the CPU, where NCCL cannot reduce it.
        squared = local_norm.to(self.distributed.device).square()
        dist.all_reduce(squared)
        return squared.sqrt()

    def _local_rows(self, parameter: nn.Parameter, part: str) -> Tensor:
        return self._local(self._part(parameter, part))

    def _restore_part(self, parameter: nn.Parameter, part: str, fill: FillLocalRows) -> None:
        fill(self._local_rows(parameter, part))

    def _full_weight(self, parameter: nn.Parameter) -> Tensor:
        shard = parameter.detach().to(self.distributed.device)
        assert isinstance(shard, DTensor)
        return shard.full_tensor()


def _offloads(recipe: Recipe) -> bool:
    """Return whether the shards live on the host. FSDP2 offloads weights and optimizer state only together."""
    return bool(recipe.offload_optimizer or recipe.offload_parameters)
