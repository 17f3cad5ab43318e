"""The memory of a run apart from its activations: what its engine reports, and what the export adds."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from longctx.config import Recipe
from longctx.hf.model_info import ModelInfo
from longctx.models.export.weight_files import FILE_BYTES
from longctx.models.lora import TrainableModel
from longctx.models.spec import torch_dtype
from longctx.training.engines import engine_class
from longctx.training.plan.footprint import ParameterCounts, Parts, count_values

_ROUNDING_BYTES, _MERGING_BYTES = 10, 28  # for each value of a weight that is exported, in all its copies


class State(NamedTuple):
    """An engine's `Footprint`, and two figures that are the same on every engine."""

    gpu: Parts
    host: Parts
    in_step: float
    layer_casts: float
    in_export: float  # more bytes on one machine's host while `final/` is written
    layers_share: float  # the share of the gradients that belongs to the decoder's layers


def state_of(recipe: Recipe, model: TrainableModel, ranks: int) -> State:
    """Return the memory of one of `ranks` ranks. `model` may be on the meta device."""
    layers = ModelInfo.of(model).layers
    counts = ParameterCounts.of(model, layers)
    trained_in_layers = count_values({p for layer in layers for p in layer.parameters() if p.requires_grad})
    return State(
        *engine_class(recipe).footprint(recipe, model, counts, ranks),
        in_export=_export_bytes(recipe, model, layers, counts) if recipe.save_final else 0,
        layers_share=trained_in_layers / max(counts.trained, 1),
    )


def _export_bytes(recipe: Recipe, model: nn.Module, layers: Sequence[nn.Module], counts: ParameterCounts) -> float:
    """Return the host's bytes for one file of `final/`, and for the weight that is being merged or rounded."""
    whole_model = torch_dtype(recipe).itemsize * counts.total
    file = min(FILE_BYTES, whole_model)
    if recipe.lora_r is None:
        return file + _ROUNDING_BYTES * max(p.numel() for p in model.parameters() if p.requires_grad)
    largest = max(p.numel() for layer in layers for p in layer.parameters())
    return file + 4 * counts.trained + _MERGING_BYTES * largest + (whole_model if recipe.random_init else 0)
