"""QLoRA's frozen weights: bitsandbytes' 4-bit NormalFloat, with its scales quantised too."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from longctx.config import Recipe, UserError, as_list
from longctx.hf.decoder import decoder_layers, text_decoder

BYTES_PER_WEIGHT = 0.5 + 1 / 64 + 4 / 64 / 256


def quantisable(model: Any, recipe: Recipe) -> list[nn.Linear]:
    """The decoder layers' own linear layers, but for those that train in full."""
    in_full = [f".{name.strip()}." for names in as_list(recipe.lora_modules_to_save) for name in names.split(",")]
    in_layers = {module for layer in decoder_layers(text_decoder(model)) for module in layer.modules()}
    return [
        module
        for path, module in model.named_modules()
        if type(module) is nn.Linear
        and module in in_layers
        and not any(part in f".{path}." for part in (".lora_", *in_full))
    ]


def four_bit_settings(stock: Any, recipe: Recipe, dtype: torch.dtype) -> BitsAndBytesConfig:
    """`stock` need hold no weights."""
    if not (chosen := set(quantisable(stock, recipe))):
        raise UserError("load_in_4bit needs a model whose layers hold nn.Linear modules")
    others = [path for path, m in stock.named_modules() if isinstance(m, nn.Linear | Conv1D) and m not in chosen]
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=others,
    )


def dequantised(parameter: nn.Parameter) -> Tensor:
    """The values that the model computes with."""
    if (state := getattr(parameter, "quant_state", None)) is None:
        return parameter.detach()
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(parameter.data, state)
