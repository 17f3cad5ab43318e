"""Choosing what trains: every weight that text passes through, or LoRA's adapters."""

import copy
from typing import TypeAlias

from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers import PreTrainedModel, set_seed

from longctx.config import Recipe
from longctx.errors import UserError, as_user_error
from longctx.hf.layers.experts import is_experts
from longctx.hf.layers.token_rows import train_rows
from longctx.hf.model_info import ModelInfo
from longctx.models.building import from_text_only_name, stock_name
from longctx.models.lora.targets import modules_named, recipes_lora
from longctx.models.spec import ModelSpec, TokenRows

TrainableModel: TypeAlias = PreTrainedModel | PeftModel


def make_trainable(model: PreTrainedModel, recipe: Recipe, spec: ModelSpec) -> TrainableModel:
    """Freeze what text does not pass through, and add LoRA if the recipe has it."""
    info = ModelInfo.of(model)
    text, untrained = info.text_parameters(), [*info.towers(), *info.indexers()]
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.requires_grad and parameter in text)
    for path in info.indexers():  # no gradient reaches them, so DDP would wait for one
        model.get_submodule(path).requires_grad_(False)
    set_seed(recipe.seed)  # the same adapters on every engine
    if recipe.lora_r is None:
        return model
    lora = recipes_lora(model, recipe) if spec.lora is None else _renamed_for(model, spec.lora)
    if lora.use_dora and recipe.engine == "zero3":
        raise UserError("use_dora: engine zero3 does not give DoRA the whole weights that it needs; use engine fsdp")
    _prepare_embeddings(info, lora, recipe)
    lora.lora_dropout, targets = 0.0, copy.copy(lora.target_modules)
    with as_user_error("cannot add LoRA to this model"):
        adapted = get_peft_model(model, lora)
    if targets is not None:  # PEFT shortens a long list, to names that it may read differently when it loads them
        adapted.active_peft_config.target_modules = targets
    if recipe.lora_dropout:
        _add_dropout(adapted, recipe.lora_dropout)
    for path in untrained:  # an adapter may have weights there, as one that was trained on images has
        model.get_submodule(path).requires_grad_(False)
    _train_token_rows(info, spec.token_rows)
    return adapted


def _renamed_for(model: PreTrainedModel, lora: LoraConfig) -> LoraConfig:
    """Return a copy of an adapter's settings, with the names that its targets have in this model's class."""
    lora = copy.deepcopy(lora)
    for key in ("target_modules", "target_parameters", "modules_to_save"):
        if (names := getattr(lora, key)) and not isinstance(names, str):
            setattr(lora, key, type(names)(from_text_only_name(name, model) for name in names))
    return lora


def _add_dropout(model: PeftModel, probability: float) -> None:
    """Give every adapter dropout. PEFT refuses it on experts, whose adapters it merges; longctx runs them unmerged."""
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    for path, layer in layers.items():
        if isinstance(layer, ParamWrapper) and not is_experts(layer.get_base_layer()):
            raise UserError(
                f"lora_dropout cannot apply to {stock_name(path)}.{layer.parameter_name}, whose adapter runs merged; "
                "set lora_dropout 0, or leave that weight out with lora_target_parameters"
            )
        layer.lora_dropout[model.active_adapter] = nn.Dropout(probability).train(layer.training)
    if not any(isinstance(layer, ParamWrapper) for layer in layers.values()):  # or PEFT would not load the adapter
        model.active_peft_config.lora_dropout = probability


def _prepare_embeddings(info: ModelInfo, lora: LoraConfig, recipe: Recipe) -> None:
    """Untie the embedding and the head if either is adapted: merged into one matrix, each would change the other."""
    model, embedding, head = info.model, info.embedding, info.head
    in_full = modules_named(model, lora.modules_to_save)
    adapted = {path: m for path, m in modules_named(model, lora.target_modules).items() if m in (embedding, head)}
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
