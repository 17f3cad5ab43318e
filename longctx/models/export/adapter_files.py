"""The files of `adapter/`: PEFT's config and weights, whatever else the adapter needs of its base, and its card."""

import copy
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from torch import Tensor

from longctx.config import Recipe
from longctx.hf.layers.token_rows import DELTAS
from longctx.hf.model_info import ModelInfo
from longctx.models.adapter import TOKEN_VALUES, SavedAdapter
from longctx.models.building import PEFT_PREFIX, is_auto_causal_lm, stock_name
from longctx.models.export.model_files import (
    TOKENIZER_FILES,
    changes_tokenizer,
    write_json,
)
from longctx.models.export.rope_keys import rope_was_changed, with_trained_rope
from longctx.models.repository import ADAPTER_CONFIG, GENERATION_CONFIG, Repository
from longctx.models.rope import describe_rope
from longctx.models.spec import ADAPTER_BASE_CONFIG, ModelSpec, holds_four_bits, torch_dtype
from longctx.models.tokenizer import tokenizer_source
from longctx.models.vocabulary import trained_tokens
from longctx.models.weights.base import BaseWeights

CARD = "README.md"
LOADING_CALL = 'longctx.load_adapter("path/to/adapter")'


def write_adapter_files(folder: Path, final: Path, recipe: Recipe, spec: ModelSpec, model: PeftModel) -> list[str]:
    """Write all but the weights and the card, given `final/`'s files. Return what PEFT alone would get wrong."""
    for name, path in Repository(str(final)).files([*TOKENIZER_FILES, GENERATION_CONFIG]).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    write_json(folder / ADAPTER_CONFIG, _peft_settings(spec, model))
    if rope_was_changed(spec):
        config = with_trained_rope(spec.base_config or spec.config, spec, recipe.max_length)
        quantization = {"quantization_config": spec.quantization.settings} if spec.quantization else {}
        write_json(folder / ADAPTER_BASE_CONFIG, config | quantization)
    stops = [
        (source.read_json(GENERATION_CONFIG) or {}).get("eos_token_id")
        for source in (Repository(str(final)), spec.base)
    ]
    return _caveats(recipe, spec, model, has_new_stops=stops[0] != stops[1] and isinstance(stops[0], list))


def write_card(folder: Path, base: Repository | None, caveats: list[str]) -> None:
    """Write the model card. `base` is None if the weights that the adapter was trained on are stored nowhere."""
    front = ["library_name: peft", "tags: [lora, longctx]"]
    front += [f"base_model: {json.dumps(base.name)}"] if base and base.on_hub else []
    lines = ["---", *front, "---", "", "# A LoRA adapter, trained with longctx", ""]
    if base:
        commit = f", at commit `{base.revision}`" if base.on_hub else ""
        lines += [f"Its base is named in `{ADAPTER_CONFIG}`{commit}. This loads both, as they were trained:", ""]
        lines += ["```python", f"model = {LOADING_CALL}", "```", ""]
    if caveats:
        lines += ["PEFT alone does not load it as it was trained:", "", *(f"- {caveat}" for caveat in caveats)]
    else:
        lines.append("So do PEFT's `AutoPeftModelForCausalLM` and `PeftModel`.")
    (folder / CARD).write_text("\n".join(lines) + "\n", encoding="utf-8")


def adapter_tensors(
    model: PeftModel, trained: Mapping[str, Tensor], base: BaseWeights, recipe: Recipe, spec: ModelSpec
) -> dict[str, Tensor]:
    """Return the contents of adapter_model.safetensors, given the trained weights by their names in `model`."""
    state = dict(model.state_dict()) | {name: tensor.float() for name, tensor in trained.items()}
    state = {name: tensor for name, tensor in state.items() if not name.endswith(DELTAS)}
    # PEFT's own choice of whether to save the embedding would ask the Hub.
    tensors = get_peft_model_state_dict(model, state, save_embedding_layers=False)
    replaced = SavedAdapter(spec.adapter, base.model).matrices if spec.adapter else {}
    for name in filter(lambda name: name.endswith(DELTAS), trained):
        path = stock_name(name.removesuffix(f".{DELTAS}"))
        matrix = base.read(f"{path}.weight").to(torch_dtype(recipe))
        tokens = torch.tensor(trained_tokens(base.model, path, spec))
        if _was_untied(spec, model):
            tensors[f"{PEFT_PREFIX}{path}.weight"] = matrix.float().index_add(0, tokens, trained[name].float())
            replaced.pop(path, None)
        else:
            tensors[f"{PEFT_PREFIX}{path}.{TOKEN_VALUES}"] = matrix[tokens].float() + trained[name]
    for path in replaced:
        module = model.get_base_model().get_submodule(path)
        frozen = next(name for name, p in module.named_parameters() if name.endswith("weight") and not p.requires_grad)
        frozen = "token_adapter.base_layer.weight" if hasattr(module, DELTAS) else frozen
        tensors[f"{PEFT_PREFIX}{path}.{frozen}"] = base.read(f"{path}.weight").clone()
    return {key: tensor.contiguous() for key, tensor in tensors.items()}


def _peft_settings(spec: ModelSpec, model: PeftModel) -> dict[str, Any]:
    stock, lora = model.get_base_model(), copy.deepcopy(model.active_peft_config)
    lora.base_model_name_or_path, lora.revision, lora.inference_mode = spec.base.name, spec.base.revision, True
    paths = ModelInfo.of(model).vocabulary_paths()
    rows = {path: list(tokens) for path, tokens in zip(paths, spec.token_rows, strict=True) if tokens}
    if rows and _was_untied(spec, model):
        lora.modules_to_save = [*(lora.modules_to_save or ()), *rows]
    elif rows:
        lora.trainable_token_indices = {paths[0]: rows[paths[0]]} if ModelInfo.of(model).is_tied else rows
    if not is_auto_causal_lm(stock):  # only without a task do PEFT's Auto classes take the class that is named here
        lora.task_type = None
        lora.auto_mapping = {"base_model_class": type(stock).__name__, "parent_library": type(stock).__module__}
    return as_json(lora)


def as_json(lora: LoraConfig) -> dict[str, Any]:
    """Return PEFT's settings as an adapter_config.json holds them, always in the same order."""
    return {key: sorted(value) if isinstance(value, set) else value for key, value in sorted(lora.to_dict().items())}


def _was_untied(spec: ModelSpec, model: PeftModel) -> bool:
    """Return whether the adapter has parted a tied embedding and head. PEFT cannot then train rows of only one."""
    return getattr(spec.config, "tie_word_embeddings", False) and not ModelInfo.of(model).is_tied


def _caveats(recipe: Recipe, spec: ModelSpec, model: PeftModel, has_new_stops: bool) -> list[str]:
    stock, caveats = model.get_base_model(), []
    if not is_auto_causal_lm(stock):
        caveats.append(f"Its base must be loaded as `{type(stock).__name__}`, and not by `AutoModelForCausalLM`.")
    if rope_was_changed(spec):
        caveats.append(
            f"It was trained with other settings than its base has ({describe_rope(spec.config.get_text_config())}). "
            f"Load the base with `config=AutoConfig.from_pretrained(...)` of its `{ADAPTER_BASE_CONFIG}`."
        )
    if spec.vocab_size != spec.base_vocab_size:
        caveats.append(f"Its base needs `resize_token_embeddings({spec.vocab_size})` first.")
    if changes_tokenizer(recipe) or tokenizer_source(spec) != spec.base:
        caveats.append("Take the tokenizer and the chat template from the adapter's folder, and not from its base.")
    if has_new_stops:
        caveats.append(f"It ends its turn with a token at which its base does not stop; use its `{GENERATION_CONFIG}`.")
    if spec.quantization and not holds_four_bits(recipe, spec) and not recipe.random_init:
        caveats.append(f"It was trained on its base's {spec.quantization.method} weights, dequantized.")
    return caveats
