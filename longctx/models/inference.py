"""Loading an adapter together with its base, as they were trained."""

import dataclasses

import torch
from peft import PeftModel
from transformers import GenerationConfig

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.models.adapter import SavedAdapter
from longctx.models.loading import load_weights
from longctx.models.lora import make_trainable
from longctx.models.spec import ModelSpec, describe_model
from longctx.models.tokenizer import load_tokenizer
from longctx.models.vocabulary import Vocabulary, adapter_weights, vocabulary_size, with_vocabulary


def load_adapter(
    name_or_path: str,
    *,
    dtype: torch.dtype | None = None,
    device_map: torch.device | str | None = None,
    trust_remote_code: bool = False,
) -> PeftModel:
    """Return a LoRA adapter on its base, for inference, with the RoPE, tokens and stop tokens it was trained with.

    Args:
        name_or_path: an adapter's folder, or its name on the Hub. It also holds the tokenizer.
        dtype: the base's own unless given. A quantized base is dequantized.
        device_map: as in `from_pretrained`.
        trust_remote_code: allow the base's repository to run its own Python code.
    """
    recipe = Recipe(model_name_or_path=str(name_or_path), max_length=2, trust_remote_code=trust_remote_code)
    recipe, spec = describe_model(recipe)
    if spec.adapter is None:
        raise UserError(f"{name_or_path} is a whole model, and no adapter; load it with from_pretrained")
    if spec.quantization:
        spec.quantization.refuse_if_unsupported(spec.base.name)
    dtype_name = str(dtype or spec.config.dtype or torch.float32).removeprefix("torch.")
    recipe = dataclasses.replace(recipe, dtype=dtype_name)  # type: ignore[arg-type]
    with torch.random.fork_rng():  # building a model for training seeds the generators, which here are the caller's
        spec = with_vocabulary(recipe, spec, Vocabulary(vocabulary_size(recipe, spec, load_tokenizer(recipe, spec))))
        return _load(recipe, spec, device_map).requires_grad_(False).eval()


@torch.no_grad()
def _load(recipe: Recipe, spec: ModelSpec, device_map: torch.device | str | None) -> PeftModel:
    assert spec.adapter is not None
    stock = load_weights(recipe, spec, device_map)
    if settings := spec.generation_settings():
        stock.generation_config = GenerationConfig.from_dict(settings)
    for path, (tokens, rows) in SavedAdapter(spec.adapter, stock).rows.items():
        weight = stock.get_parameter(f"{path}.weight")
        weight[tokens] = rows.to(weight)
    model = make_trainable(stock, recipe, spec)
    model.load_state_dict(adapter_weights(recipe, spec), strict=False)
    return model
