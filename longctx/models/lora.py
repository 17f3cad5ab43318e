"""Choosing what trains: every weight that text passes through, or LoRA's adapters."""

import copy
import re
from typing import TypeAlias

from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel, set_seed

from longctx.config import Recipe
from longctx.errors import UserError, as_user_error
from longctx.hf.layers.token_rows import train_rows
from longctx.hf.model_info import ModelInfo
from longctx.models.building import from_text_only_name
from longctx.models.spec import ModelSpec, TokenRows, module_names
from longctx_kernels.runtime import say_once

TrainableModel: TypeAlias = PreTrainedModel | PeftModel


def make_trainable(model: PreTrainedModel, recipe: Recipe, spec: ModelSpec) -> TrainableModel:
    """Freeze what text does not pass through, and add LoRA if the recipe has it."""
    info = ModelInfo.of(model)
    text, towers = info.text_parameters(), info.towers()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.requires_grad and parameter in text)
    set_seed(recipe.seed)  # the same adapters on every engine
    if recipe.lora_r is None:
        return model
    lora = _recipes_lora(model, recipe) if spec.lora is None else _adapters_lora(model, recipe, spec.lora)
    _prepare_embeddings(info, lora, recipe)
    with as_user_error("cannot add LoRA to this model"):
        adapted = get_peft_model(model, lora)
    for path in towers if spec.lora else ():  # an adapter may have been trained on images too
        model.get_submodule(path).requires_grad_(False)
    _train_token_rows(info, spec.token_rows)
    return adapted


def _recipes_lora(model: PreTrainedModel, recipe: Recipe) -> LoraConfig:
    assert recipe.lora_r is not None
    targets, in_full = (
        [from_text_only_name(name, model) for name in module_names(value)]
        for value in (recipe.lora_target_modules, recipe.lora_modules_to_save)
    )
    everything = targets == ["all-linear"]
    for key, names in {"lora_target_modules": [] if everything else targets, "lora_modules_to_save": in_full}.items():
        for name in names:
            if not _modules_named(model, [name]):  # PEFT objects only if no name at all matches
                raise UserError(f"{key}: the model has no module named {name!r}")
    info = ModelInfo.of(model)
    routers, shared = info.linear_routers(), info.shared_linears() if everything else []
    if shared:
        say_once(f"layers that share a weight, such as {shared[0]}, get no LoRA: final/ stores that weight only once")
    if not everything and (router := next((path for path in _modules_named(model, targets) if path in routers), None)):
        raise UserError(f"lora_target_modules: {router} chooses experts, and LoRA cannot adapt it; leave it out")
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora_r,
        lora_alpha=recipe.lora_alpha or 2 * recipe.lora_r,
        lora_dropout=recipe.lora_dropout,
        target_modules="all-linear" if everything else targets,
        exclude_modules=_pattern_of(info.towers() + routers + shared),
        modules_to_save=in_full or None,
    )


def _adapters_lora(model: PreTrainedModel, recipe: Recipe, lora: LoraConfig) -> LoraConfig:
    lora = copy.deepcopy(lora)  # PEFT edits it
    lora.lora_dropout = recipe.lora_dropout
    for key in ("target_modules", "target_parameters", "modules_to_save"):
        if (names := getattr(lora, key)) and not isinstance(names, str):
            setattr(lora, key, type(names)(from_text_only_name(name, model) for name in names))
    return lora


def towers_pattern(model: PreTrainedModel) -> str | None:
    """Return the `exclude_modules` that keeps PEFT out of the modules that text never reaches."""
    return _pattern_of(ModelInfo.of(model).towers())


def _pattern_of(paths: list[str]) -> str | None:
    """Return a pattern that matches these modules and all that they hold."""
    return rf"({'|'.join(map(re.escape, paths))})(\..*)?" if paths else None


def _modules_named(model: nn.Module, names: str | list[str] | set[str] | None) -> dict[str, nn.Module]:
    """Return the modules that PEFT selects by the ends of their paths or, given one text, by that pattern."""
    pattern = names if isinstance(names, str) else rf"(.*\.)?({'|'.join(map(re.escape, names or ()))})"
    return {path: module for path, module in model.named_modules() if path and re.fullmatch(pattern, path)}


def _prepare_embeddings(info: ModelInfo, lora: LoraConfig, recipe: Recipe) -> None:
    """Untie the embedding and the head if either is adapted: merged into one matrix, each would change the other."""
    model, embedding, head = info.model, info.embedding, info.head
    in_full = _modules_named(model, lora.modules_to_save)
    adapted = {path: m for path, m in _modules_named(model, lora.target_modules).items() if m in (embedding, head)}
    if recipe.engine == "zero3" and (in_full or adapted):
        key = "lora_modules_to_save" if in_full else "lora_target_modules"
        name = next(iter(in_full or adapted)).rpartition(".")[2]
        raise UserError(f"{key}: engine zero3 cannot train {name} beside LoRA; use engine fsdp")
    if not info.is_tied or not (adapted or {embedding, head} & {*in_full.values()}):
        return
    if getattr(lora, "ensure_weight_tying", False):
        raise UserError("this adapter uses ensure_weight_tying, which longctx cannot train; merge it into its base")
    head.weight = nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _train_token_rows(info: ModelInfo, rows: TokenRows) -> None:
    if rows.inputs:
        train_rows(info.embedding, rows.inputs)
    if rows.outputs:
        train_rows(info.head, rows.outputs, info.embedding if rows.inputs and info.is_tied else None)
