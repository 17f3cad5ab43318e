"""The files of `final/` other than its weights: config, generation settings, tokenizer and processor."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from longctx.config import Recipe, as_list
from longctx.hf.model_info import ModelInfo
from longctx.models.export.rope_keys import with_trained_rope
from longctx.models.lora import TrainableModel
from longctx.models.repository import CONFIG, GENERATION_CONFIG, Repository
from longctx.models.rope import context_length
from longctx.models.spec import ModelSpec, torch_dtype
from longctx.models.tokenizer import VOCABULARY_FILES, tokenizer_source
from longctx_kernels.runtime import say_once

TOKENIZER_FILES = [
    *VOCABULARY_FILES, "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*",
    "additional_chat_templates/*.jinja",
]  # fmt: skip
# Named one by one: a folder may also hold a user's data, another trainer's state, or weights in a second format.
_PUBLISHED_FILES = ["*processor*.json", "LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*", "*SYSTEM_PROMPT.txt"]


def write_model_files(
    folder: Path,
    recipe: Recipe,
    spec: ModelSpec,
    model: TrainableModel,
    tokenizer: PreTrainedTokenizerBase | None,
    stop_tokens: list[int],
) -> None:
    """Write them into `folder`. `model` may be on the meta device, and `stop_tokens` are those that end a turn."""
    _copy(spec.base, _PUBLISHED_FILES, folder)
    _write_tokenizer(folder, recipe, spec, tokenizer)
    if any(b'"auto_map"' in path.read_bytes() for path in spec.base.files(["*config.json"]).values()):
        _copy(spec.base, ["*.py"], folder)

    config, info = copy.deepcopy(spec.config), ModelInfo.of(model)
    if spec.base.on_hub and info.towers() and not any(folder.glob("*processor*.json")):
        say_once(f"no processor of {spec.base.name} can be had, as when offline, so final/ will have none")
    for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        part.dtype = torch_dtype(recipe)
    if not info.is_tied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if recipe.random_init or not config.architectures:
        config.architectures = [type(info.model).__name__]
    new_eos = tokenizer.eos_token_id if tokenizer and recipe.eos_token else None
    if new_eos is not None:
        config.get_text_config().eos_token_id = new_eos
    write_json(folder / CONFIG, with_trained_rope(config, spec, recipe.max_length))

    generation = spec.generation_settings() or GenerationConfig.from_model_config(spec.config).to_diff_dict()
    stops = as_list(generation.get("eos_token_id"))
    if new_eos is not None and stops[:1] != [new_eos]:
        generation["eos_token_id"] = stops = [new_eos, *(token for token in stops if token != new_eos)]
    if learnt := [token for token in stop_tokens if token not in stops]:  # a base model that learns to end its turn
        generation["eos_token_id"] = [*stops, *learnt]
    write_json(folder / GENERATION_CONFIG, generation)


def changes_tokenizer(recipe: Recipe) -> bool:
    return bool(recipe.chat_template or recipe.add_tokens or recipe.add_special_tokens or recipe.eos_token)


def write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _write_tokenizer(folder: Path, recipe: Recipe, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Copy an unchanged tokenizer, which then stays readable by whatever read the base's. Save a changed one."""
    source = tokenizer_source(spec)
    if tokenizer is None or not changes_tokenizer(recipe):
        _copy(source, TOKENIZER_FILES, folder)
    else:
        tokenizer.save_pretrained(folder)
    for path in folder.glob("*processor*.json"):  # a processor's own template would win over the tokenizer's
        has_own = "chat_template" in (settings := json.loads(path.read_bytes()))
        if has_own and (recipe.chat_template or source != spec.base):
            write_json(path, {key: value for key, value in settings.items() if key != "chat_template"})
    context = context_length(spec.config.get_text_config()) or 0
    if (path := folder / "tokenizer_config.json").exists():
        settings = json.loads(path.read_bytes())
        if (settings.get("model_max_length") or context) < context:
            write_json(path, settings | {"model_max_length": context})


def _copy(source: Repository, patterns: list[str], folder: Path) -> None:
    for name, path in source.files(patterns).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
