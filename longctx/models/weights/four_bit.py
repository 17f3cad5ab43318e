"""QLoRA's frozen weights: bitsandbytes' 4-bit NormalFloat with its scales quantized too, or a 4-bit base's codes."""

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from longctx._compat.transformers import is_skipped
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.hf.model_info import ModelInfo, is_adapter_weight
from longctx.models.building import stock_name
from longctx.models.spec import ModelSpec, module_names, torch_dtype
from longctx.models.weights.base import BaseWeights
from longctx.models.weights.quantization import BNB_4BIT, four_bit_states, work_device
from longctx.models.weights.stored import stored_tensors

_BLOCK = 64


def mark_four_bit_weights(model: nn.Module, recipe: Recipe, spec: ModelSpec) -> None:
    """Note on a meta model's layers what their weights will take once loaded, for `four_bit_bytes`."""
    published = _published_settings(spec)
    scales_are_quantized = not published or published.get("bnb_4bit_use_double_quant")
    for layer in four_bit_layers(model, recipe, spec).values():
        vars(layer)["bytes_per_weight"] = 0.5 + (1 + 4 / 256 if scales_are_quantized else 4) / _BLOCK


def four_bit_bytes(model: nn.Module) -> dict[Tensor, float]:
    """Return the bytes of each weight that `mark_four_bit_weights` has marked."""
    marked = (layer for layer in model.modules() if isinstance(layer, nn.Linear) and "bytes_per_weight" in vars(layer))
    return {layer.weight: layer.weight.numel() * vars(layer)["bytes_per_weight"] for layer in marked}


def four_bit_layers(model: nn.Module, recipe: Recipe, spec: ModelSpec) -> dict[str, nn.Linear]:
    """Return the linear layers that are held in 4 bits, by their paths in the stock model.

    Those are the decoder layers' own, except any that train in full or that a 4-bit base has left in 16 bits.
    """
    in_full = (spec.lora.modules_to_save or ()) if spec.lora else module_names(recipe.lora_modules_to_save)
    left_out = _published_settings(spec).get("llm_int8_skip_modules") or []
    in_layers = {module for layer in ModelInfo.of(model).layers for module in layer.modules()}
    return {
        stock_name(path): module
        for path, module in model.named_modules()
        if type(module) is nn.Linear
        and module in in_layers
        and not is_adapter_weight(path)
        and not any(f".{name}." in f".{path}." for name in in_full)
        and not is_skipped(stock_name(path), left_out)
    }


def four_bit_settings(model: PreTrainedModel, recipe: Recipe, spec: ModelSpec) -> BitsAndBytesConfig:
    """Return what makes `from_pretrained` quantize `four_bit_layers`. `model` need hold no weights."""
    if not (chosen := four_bit_layers(model, recipe, spec)):
        raise UserError("load_in_4bit needs a model whose layers hold nn.Linear modules")
    others = [path for path, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and path not in chosen]
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch_dtype(recipe),
        llm_int8_skip_modules=others,
    )


def published_codes(base: BaseWeights, recipe: Recipe, spec: ModelSpec) -> dict[str, tuple[Tensor, dict[str, Tensor]]]:
    """Return the codes and the state of each of `four_bit_layers` that the base itself stores in 4 bits, by path."""
    stored = stored_tensors(spec.base) if _published_settings(spec) else {}
    states, found = four_bit_states(stored), {}
    for path in four_bit_layers(base.model, recipe, spec):
        conversion = base.conversions.get(f"{path}.weight")
        if conversion and conversion.converter is None and (key := conversion.keys[0]) in states:
            found[path] = stored[key], states[key]
    return found


def restore_published_codes(model: PreTrainedModel, base: BaseWeights, recipe: Recipe, spec: ModelSpec) -> None:
    """Give a loaded model its base's own codes: quantizing their values again would not quite give them back."""
    from bitsandbytes.nn import Params4bit

    for path, (codes, state) in published_codes(base, recipe, spec).items():
        layer = model.get_submodule(path)
        packed = codes.view(torch.uint8).reshape(-1, 1).clone()  # FSDP's users store them as floats
        layer.weight = Params4bit.from_prequantized(packed, dict(state), device=layer.weight.device, module=layer)


def rounded_to_four_bits(weight: Tensor) -> Tensor:
    """Return the values that a layer computes with once `from_pretrained` has quantized its weight."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    on_device = weight.to(work_device()).contiguous()
    return dequantize_4bit(
        *quantize_4bit(on_device, blocksize=_BLOCK, compress_statistics=True, quant_type="nf4")
    ).cpu()


def _published_settings(spec: ModelSpec) -> dict[str, list[str]]:
    return spec.quantization.settings if spec.quantization and spec.quantization.method == BNB_4BIT else {}
