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

from longctx.config import Recipe
from longctx.errors import as_user_error
from longctx.hf.decoder import output_head, text_decoder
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
        module._parameters.update({name: replaced[p] for name, p in module._parameters.items() if p is not None})


def stock_name(name: str) -> str:
    """Return the name that a module or weight of a PEFT model has in the stock model."""
    return _PEFT_WRAPPERS.sub("", name)


def is_adapter_weight(name: str) -> bool:
    """Return whether a parameter is one that LoRA has added, and so has no counterpart in the base."""
    return ".lora_" in name


def path_of(module: nn.Module, model: nn.Module) -> str:
    return next(path for path, candidate in model.named_modules() if candidate is module)


def text_modules(model: PreTrainedModel) -> set[nn.Module]:
    """Return the modules that text passes through."""
    parts = text_decoder(model), model.get_input_embeddings(), output_head(model)
    return {module for part in parts for module in part.modules()}


def text_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    return {parameter for module in text_modules(model) for parameter in module.parameters(recurse=False)}


def towers(model: PreTrainedModel) -> list[str]:
    """Return the paths of the outermost modules that text never reaches, such as a vision tower and its projector."""
    text, found = text_modules(model), list[str]()
    for path, module in model.named_modules():
        if text.isdisjoint(module.modules()) and not any(path.startswith(f"{tower}.") for tower in found):
            found.append(path)
    return found


def from_text_only_name(name: str, model: PreTrainedModel) -> str:
    """Return the name in `model` of what is called `name` in its text-only class. Other names stay as they are.

    AutoModelForCausalLM loads Qwen3.5 and a few others without their towers, and so has `model.layers` where the
    published class has `model.language_model.layers`. Many adapters, and longctx 0.1's checkpoints, have such names.
    """
    decoder = text_decoder(model)
    match = re.fullmatch(rf"({re.escape(PEFT_PREFIX)})?model\.(\w+)(\..*)?", name)
    if match and hasattr(decoder, match[2]) and not hasattr(getattr(model, "model", None), match[2]):
        return f"{match[1] or ''}{path_of(decoder, model)}.{match[2]}{match[3] or ''}"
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
