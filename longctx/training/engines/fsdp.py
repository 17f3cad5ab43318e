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
from longctx.models.lora.dora import initial_magnitudes
from longctx.models.spec import torch_dtype
from longctx.models.weights.four_bit import FourBitWeights, four_bit_names
from longctx.training.engines.base import Engine, FillLocalRows
from longctx.training.optimizer import moment_bytes, temporary_bytes
from longctx.training.plan.footprint import Footprint, ParameterCounts, Parts


class FsdpEngine(Engine):
    @classmethod
    def footprint(cls, recipe: Recipe, model: TrainableModel, counts: ParameterCounts, ranks: int) -> Footprint:
        size, share, trained = torch_dtype(recipe).itemsize, counts.trained_share, counts.trained
        # The outermost unit and two layers are unsharded at once, and one unit's gradient is reduced in float32.
        layer, saved = float(size * counts.largest_layer), size * counts.dequantized_in_layer
        if counts.four_bit:  # the layer is then gathered as it is held, and its adapters are cast as they are used
            layer += (0.5 - size) * counts.four_bit_in_layer + 4 * counts.trained_in_layer
        unsharded = size * (counts.outside_layers * (1 + share) + counts.dequantized_stack) + 3 * layer + saved
        buffers = unsharded + 4 * max(share * counts.outside_layers, counts.trained_in_layer)
        shards = Parts(
            weights=(4 * trained + counts.frozen_bytes(size)) / ranks,
            gradients=4 * trained / ranks,
            optimizer=moment_bytes(recipe) * trained / ranks,
        )
        if _offloads(recipe):
            return Footprint(Parts(counts.scale_bytes, buffers=buffers), host=shards, layer_casts=saved)
        gpu = shards._replace(weights=shards.weights + counts.scale_bytes, buffers=buffers)
        return Footprint(gpu, in_step=temporary_bytes(recipe) * trained / ranks, layer_casts=saved)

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
        quantized = four_bit_names(model, recipe, self.spec)
        four_bit = FourBitWeights(model, quantized, recipe, self.spec, torch.device("meta"))
        mesh = init_device_mesh(device.type, (self.distributed.world_size,))
        gathered_as = None if quantized else self.dtype  # a cast would ruin the codes, so autocast sees to adapters
        precision = MixedPrecisionPolicy(gathered_as, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if _offloads(recipe) else OffloadPolicy()
        for module in (*ModelInfo.of(model).layers, model):
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
        model.to_empty(device="cpu" if _offloads(recipe) else device)

        with torch.no_grad():
            if recipe.random_init:
                self._initialize_shards(model)
            else:
                buffers |= self._read_shards(model, quantized)
            for name, full in adapters.items():
                self._fill(model.get_parameter(name), full)
            for parameter, codes in four_bit.read(device):
                self._fill(parameter, codes)
            for parameter, magnitudes in initial_magnitudes(model, self._full_weight):
                self._fill(parameter, magnitudes)
            for name, buffer in model.named_buffers():
                buffer.data = buffers[name].to(device)
        return model

    def _fill(self, parameter: nn.Parameter, full: Tensor) -> None:
        self._local(parameter).copy_(self._rows_of(full))

    def _read_shards(self, model: TrainableModel, unread: list[str]) -> dict[str, Tensor]:
        """Fill this rank's shards from the base, but for the weights named in `unread`. Return the base's buffers."""
        source = load_local_rows(self.recipe, self.spec, self.distributed.rank, self.distributed.world_size, unread)
        for name, parameter in model.named_parameters():
            if not is_adapter_weight(name) and stock_name(name) not in unread:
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
        # Not DTensor's `full_tensor`, which crashes where gloo ranks share a GPU.
        local, ranks, rows = self._local(parameter.detach()), self.distributed.world_size, len(parameter)
        padded = local.new_zeros(ranks, -(-rows // ranks), *local.shape[1:], device=self.distributed.device)
        own = padded[0].clone()
        own[: len(local)] = local
        dist.all_gather(list(padded), own)
        return padded.flatten(0, 1)[:rows]


def _offloads(recipe: Recipe) -> bool:
    """Return whether the shards live on the host. FSDP2 offloads weights and optimizer state only together."""
    return bool(recipe.offload_optimizer or recipe.offload_parameters)
