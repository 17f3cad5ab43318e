"""Building a model from its config, and naming its parts."""

import copy
import re
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from longctx._compat.torch import parameter_slots
from longctx.config import Recipe
from longctx.errors import as_user_error
from longctx.hf.model_info import ModelInfo
from longctx.models.spec import ModelSpec, torch_dtype

PEFT_PREFIX = "base_model.model."
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.default)(?=\.|$)")


def build_model(recipe: Recipe, config: PreTrainedConfig) -> PreTrainedModel:
    """Return the stock model with random weights, in the class that its publisher names."""
    dtype = torch_dtype(recipe) if recipe.dtype else None
    return _auto_class(config).from_config(
        copy.deepcopy(config), dtype=dtype, trust_remote_code=recipe.trust_remote_code
    )


def meta_model(recipe: Recipe, spec: ModelSpec) -> PreTrainedModel:
    """Return the stock model on the meta device: its modules, names and shapes, and no values."""
    with torch.device("meta"), as_user_error(f"cannot build {recipe.model_name_or_path} as a causal language model"):
        return build_model(recipe, spec.config)


def skeleton(recipe: Recipe, spec: ModelSpec) -> PreTrainedModel:
    """Return the stock model with its buffers. Its weights are never written, so they cost no memory."""
    with no_init_weights():
        model = build_model(recipe, spec.config)
    model.tie_weights()
    return model


def replace_parameters(model: nn.Module, replacement: Callable[[nn.Parameter], Tensor]) -> None:
    """Give every parameter new data. Tied weights stay tied."""
    replaced = {p: nn.Parameter(replacement(p), p.requires_grad) for p in model.parameters()}
    for module in model.modules():
        slots = parameter_slots(module)
        slots.update({name: replaced[p] for name, p in slots.items() if p is not None})


def stock_name(name: str) -> str:
    """Return the name that a module or weight of a PEFT model has in the stock model."""
    return _PEFT_WRAPPERS.sub("", name)


def from_text_only_name(name: str, model: nn.Module) -> str:
    """Return the name in `model` of what is called `name` in its text-only class. Other names stay as they are.

    AutoModelForCausalLM loads Qwen3.5 and a few others without their towers, and so has `model.layers` where the
    published class has `model.language_model.layers`. Many adapters, and longctx 0.1's checkpoints, have such names.
    """
    info = ModelInfo.of(model)
    match = re.fullmatch(rf"({re.escape(PEFT_PREFIX)})?model\.(\w+)(\..*)?", name)
    if match and hasattr(info.decoder, match[2]) and not hasattr(getattr(info.model, "model", None), match[2]):
        return f"{match[1] or ''}{info.path_of(info.decoder)}.{match[2]}{match[3] or ''}"
    return name


def is_auto_causal_lm(model: PreTrainedModel) -> bool:
    """Return whether AutoModelForCausalLM loads this model's files into this model's class."""
    remote = "AutoModelForCausalLM" in getattr(model.config, "auto_map", {})
    return remote or MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None) is type(model)


def _auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM]:
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if causal is not None and causal.__name__ in (config.architectures or ()):
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return AutoModelForMultimodalLM
    remote = getattr(config, "auto_map", {})
    only_multimodal = "AutoModelForImageTextToText" in remote and "AutoModelForCausalLM" not in remote
    return AutoModelForImageTextToText if only_multimodal else AutoModelForCausalLM
