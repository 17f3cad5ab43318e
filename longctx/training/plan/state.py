"""The memory of weights, gradients and the optimizer on one rank, as each engine lays them out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from longctx.config import Recipe
from longctx.hf.model_info import ModelInfo
from longctx.models.export.weight_files import FILE_BYTES
from longctx.models.loading import trains_in_16_bits
from longctx.models.weights.four_bit import four_bit_bytes

_MOMENT_BYTES = {"sgd": 0.0, "adamw_torch_8bit": 2 + 8 / 256}
_ROUNDING_BYTES, _MERGING_BYTES = 10, 28  # for each value of a weight that is exported, in all its copies
_ZERO_BUCKET, _ZERO_LIVE = 5e8, 1e9  # DeepSpeed's defaults, in values


class Parts(NamedTuple):
    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    buffers: float = 0  # gathered or cast weights, and gradients on their way


class State(NamedTuple):
    gpu: Parts
    host: Parts
    in_step: float  # more on the GPU while the optimizer steps, when the activations are gone
    in_export: float  # more on one machine's host while `final/` is written
    layer_casts: float  # 16-bit copies of a layer's weights, which one that recomputes nothing saves
    layers_share: float  # of the gradients


def state_of(recipe: Recipe, model: Any, ranks: int) -> State:
    size, layers = 4 if recipe.dtype == "float32" else 2, ModelInfo.of(model).layers
    trained, everything = _count(p for p in model.parameters() if p.requires_grad), _count(model.parameters())
    in_layers = {p for layer in layers for p in layer.parameters()}
    largest_layer = max((_count(layer.parameters()) for layer in layers), default=0)
    outside, frozen, share = everything - _count(in_layers), everything - trained, trained / everything
    moments, casts = _MOMENT_BYTES.get(recipe.optim, 8.0), 0.0
    host = Parts()

    if recipe.engine == "ddp":
        narrow = _count(p for name, p in model.named_parameters() if trains_in_16_bits(recipe, name, p))
        packed = four_bit_bytes(model)
        gradients = 4.0 * trained - 2 * narrow
        weights = gradients + size * (frozen - _count(packed)) + sum(packed.values())
        casts = 0 if narrow or size == 4 else size * share * largest_layer
        unpacked = size * largest_layer if packed else 0
        gpu = Parts(weights, gradients, moments * trained, 2 * casts + unpacked + (gradients if ranks > 1 else 0))
    elif recipe.engine == "fsdp":
        # The outermost unit and two layers are whole at once, and one unit's gradient is reduced in float32.
        buffers = size * (outside * (1 + share) + 3 * largest_layer) + 4 * share * max(outside, largest_layer)
        gpu = Parts((4 * trained + size * frozen) / ranks, 4 * trained / ranks, moments * trained / ranks, buffers)
        if recipe.offload_optimizer or recipe.offload_parameters:
            gpu, host = Parts(buffers=buffers), gpu._replace(buffers=0)
    else:
        stage = int(str(recipe.engine)[-1])
        # A bucket is reduced in a float32 copy, and several micro-batches are summed in float32.
        wide_sums = size < 4 and recipe.gradient_accumulation_steps > 1
        bucket = (2 * size + (4 if size < 4 else 0)) * min(_ZERO_BUCKET, trained)
        buffers = bucket + (size * min(_ZERO_LIVE, everything) if stage == 3 else 0)
        weights = size * everything / (ranks if stage == 3 else 1)
        gradients = (4 if wide_sums else size) * trained / ranks
        if stage == 1:  # which keeps the whole sum beside a micro-batch's gradient
            gradients = (size + 4.0 * wide_sums) * trained
        gpu = Parts(weights, gradients, (4 + moments) * trained / ranks, buffers)
        if recipe.offload_optimizer:
            # Stage 2 keeps a float32 sum on the GPU until the step, and stage 3 on the host.
            host_sum = gradients if wide_sums and stage == 3 else 0
            host = Parts(gradients=4 * trained / ranks + host_sum, optimizer=gpu.optimizer)
            gpu = gpu._replace(gradients=gradients if stage == 1 or (wide_sums and stage == 2) else 0, optimizer=0)
        if recipe.offload_parameters:
            gpu, host = gpu._replace(weights=0), host._replace(weights=weights)

    # ZeRO widens its gradients for the step, and PyTorch's unfused AdamW makes one temporary of each weight.
    copies = str(recipe.engine).startswith("zero") + (recipe.optim == "adamw_torch")
    in_step = 0 if host.optimizer else copies * 4 * trained / (1 if recipe.engine == "ddp" else ranks)
    if recipe.optim == "adamw_torch_8bit":  # it widens both moments of one weight at a time
        in_step = 8.0 * max((p.numel() for p in model.parameters() if p.requires_grad), default=0)
    layers_share = _count(p for p in in_layers if p.requires_grad) / max(trained, 1)
    return State(gpu, host, in_step, _in_export(recipe, model, size) if recipe.save_final else 0, casts, layers_share)


def _in_export(recipe: Recipe, model: Any, size: int) -> float:
    """Return the host's bytes for one file of `final/`, and for the weight that is being merged or rounded."""
    trained, everything = [p for p in model.parameters() if p.requires_grad], _count(model.parameters())
    file = min(FILE_BYTES, size * everything)
    if recipe.lora_r is None:
        return file + _ROUNDING_BYTES * max(p.numel() for p in trained)
    largest = max(p.numel() for layer in ModelInfo.of(model).layers for p in layer.parameters())
    return file + 4 * _count(trained) + _MERGING_BYTES * largest + (size * everything if recipe.random_init else 0)


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
