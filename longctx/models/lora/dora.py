"""DoRA's magnitudes, which start as the norms of the frozen weight's rows."""

from collections.abc import Callable, Iterator

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from longctx.models.weights.four_bit import values_of


def initial_magnitudes(
    model: nn.Module, whole: Callable[[nn.Parameter], Tensor] = Tensor.detach
) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Yield each magnitude vector with the value at which its adapter changes nothing.

    PEFT works these out as it adds the adapters, which is before the weights are sharded or quantized into place.

    Args:
        model: a model whose frozen weights have their values.
        whole: returns a frozen weight in full. Under FSDP2 all ranks take part in that.
    """
    for layer in dora_layers(model):
        base = layer.get_base_layer()
        weight = values_of(base, "weight", whole(base.weight)).float()
        for magnitude in layer.lora_magnitude_vector.values():
            yield magnitude.weight, magnitude.get_weight_norm(weight, torch.zeros(()), scaling=0)


def dora_layers(model: nn.Module) -> list[LoraLayer]:
    return [module for module in model.modules() if isinstance(module, LoraLayer) and module.lora_magnitude_vector]
