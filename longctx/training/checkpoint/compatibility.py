"""What must be the same for a resumed run to be the run that was stopped."""

import dataclasses
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from longctx.config import Recipe
from longctx.data.documents import DATA_VERSION
from longctx.data.sources import Found, Hub
from longctx.data.steps import Steps
from longctx.errors import UserError
from longctx_kernels.runtime import say_once

# Keys that a resumed run can never change, and keys that it can with allow_recipe_change.
_FIXED = (
    "seed", "max_length", "packing", "random_init", "lora_r", "lora_alpha", "lora_target_modules",
    "lora_modules_to_save", "rope_type", "rope_factor", "rope_theta", "rope_long_factor", "load_in_4bit",
    "add_tokens", "add_special_tokens", "objective", "lora_target_parameters", "use_rslora", "use_dora",
    "test_split_size", "eos_token", "completion_only_loss", "assistant_only_loss", "lora_expert_r", "data_seed",
    "split_seed", "max_prompt_length", "max_length_counts",
)  # fmt: skip
_ADJUSTABLE = (
    "model_name_or_path", "dtype", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay",
    "adam_beta1", "adam_beta2", "max_grad_norm", "lora_dropout", "fp8_attention", "fp8_linear", "beta", "loss_type",
    "loss_weights", "warmup_ratio", "lr_scheduler_kwargs", "adam_epsilon",
)  # fmt: skip
_OPEN_ENDED = ("constant", "constant_with_warmup", "inverse_sqrt")  # schedules that do not depend on the last step
_LENGTH = "the number of steps (max_steps or num_train_epochs)"
# What the first release's checkpoints do not record, and what held for them.
_UNRECORDED: dict[str, Any] = {
    "add_tokens": None, "add_special_tokens": None, "data_version": 2, "hub_revisions": {}, "objective": "sft",
    "beta": 0.1, "loss_type": ["sigmoid"], "loss_weights": None, "lora_target_parameters": None, "use_rslora": False,
    "use_dora": False, "test_split_size": None, "eos_token": None, "completion_only_loss": True,
    "assistant_only_loss": True, "lora_expert_r": None, "data_seed": None, "split_seed": None, "warmup_ratio": 0.0,
    "max_prompt_length": None, "lr_scheduler_kwargs": None, "adam_epsilon": 1e-8, "reasoning_turns": "last",
    "max_length_counts": "both_answers",
}  # fmt: skip

Identity = dict[str, Any]  # the JSON object that says which run a checkpoint is of


def run_identity(recipe: Recipe, config: PreTrainedConfig, steps: Steps, held_out: Iterable[Found] = ()) -> Identity:
    """Return what a checkpoint records of its run, as JSON."""
    sources = [*held_out, *(corpus.found for corpus in steps.mix.corpora)]
    settings = {name: getattr(recipe, name) for name in (*_FIXED, *_ADJUSTABLE)}
    settings |= {
        "optim": recipe.optim.removesuffix("_fused"),
        "reasoning_turns": recipe.reasoning_turns,
        "rope_parameters": getattr(config.get_text_config(), "rope_parameters", None),
        "data": steps.mix.digest(),
        "data_version": DATA_VERSION,
        "hub_revisions": {found.name: found.pin for found in sources if isinstance(found, Hub)},
        "rows_per_step": steps.rows_per_step,
        "steps": len(steps),
    }
    return json.loads(json.dumps(settings))


def has_same_keys(then: Identity, recipe: Recipe) -> bool:
    """Return whether a checkpoint records this recipe's keys. Its data may still be another."""
    then = _UNRECORDED | then
    return all(then[name] == getattr(recipe, name) for name in (*_FIXED, *_ADJUSTABLE))


def with_run_defaults(recipe: Recipe, then: Identity | None) -> Recipe:
    """Fill in the keys whose default has changed between releases: a resumed run keeps what it had."""
    default: Any = "all" if then is None else (_UNRECORDED | then)["reasoning_turns"]
    return dataclasses.replace(recipe, reasoning_turns=recipe.reasoning_turns or default)


def is_same_run(then: Identity, now: Identity) -> bool:
    """Return whether two identities are of one recipe, though another release may have recorded the first."""
    then = _UNRECORDED | then
    free = {"data_version", "hub_revisions", *(("data", "steps") if _reads_differently(then) else ())}
    return all(then[name] == now[name] for name in now.keys() - free)


def refuse_changes(folder: Path, step: int, then: Identity, now: Identity, recipe: Recipe) -> None:
    """Raise a `UserError` unless the run of the checkpoint in `folder` may resume as the recipe says."""

    def changed(name: str, label: str | None = None) -> str:
        return f"cannot resume from {folder}: {label or name} was {then[name]}, and is now {now[name]}"

    then = _UNRECORDED | then
    afresh = "or start afresh in another output_dir, or with --overwrite_output_dir"
    for name in (*_FIXED, "optim", "reasoning_turns"):
        if then[name] != now[name]:
            raise UserError(f"{changed(name)}; change it back, {afresh}")
    if not _agree_on_shared_keys(now["rope_parameters"], then["rope_parameters"]):
        raise UserError(f"{changed('rope_parameters')}; change the model's config back, {afresh}")
    if then["rows_per_step"] != now["rows_per_step"]:
        raise UserError(
            f"{changed('rows_per_step', 'the number of rows in a step')}; {_advice_on_rows(then, now, recipe)}"
        )
    if then["data"] != now["data"] and _reads_differently(then):
        if not recipe.allow_recipe_change:
            raise UserError(
                f"cannot resume from {folder}: the dataset now gives other tokens. An earlier longctx wrote that "
                f"checkpoint, and read some data differently; if the files are the same, set allow_recipe_change "
                f"to resume with the new tokens, {afresh}"
            )
        say_once(f"the dataset gives other tokens than {folder} was trained on, so some rows may come twice or never")
    elif then["data"] != now["data"]:
        raise UserError(
            f"cannot resume from {folder}: the dataset now gives other tokens. Restore its files and weights, "
            f"and the tokenizer, chat_template, columns and overlong, {afresh}"
        )
    if step > now["steps"]:
        raise UserError(f"cannot resume from {folder}: {_LENGTH} is only {now['steps']}")
    schedule_stretches = (
        recipe.lr_scheduler_type not in _OPEN_ENDED or 0 < recipe.warmup_steps < 1 or recipe.warmup_ratio
    )
    labels = dict.fromkeys(_ADJUSTABLE) | ({"steps": _LENGTH} if schedule_stretches else {})
    for name, label in labels.items():
        if then[name] != now[name] and not recipe.allow_recipe_change:
            raise UserError(f"{changed(name, label)}; change it back, or set allow_recipe_change, {afresh}")


def _reads_differently(then: Identity) -> bool:
    """Return whether the release that wrote a checkpoint may have made other tokens of the same data."""
    return then["data_version"] != DATA_VERSION


def _advice_on_rows(then: Identity, now: Identity, recipe: Recipe) -> str:
    """Return advice on how to get the checkpoint's number of rows in a step with the present ranks."""
    rows, size = then["rows_per_step"], recipe.per_device_train_batch_size
    groups = now["rows_per_step"] // (size * recipe.gradient_accumulation_steps)
    if rows % groups:
        return f"{groups} data-parallel groups cannot share {rows} rows; change the processes or sequence_parallel_size"
    fitting = math.gcd(rows // groups, size)
    also = "" if fitting == size else f" and per_device_train_batch_size {fitting}"
    return f"set gradient_accumulation_steps {rows // groups // fitting}{also}"


def _agree_on_shared_keys(now: object, then: object) -> bool:
    """Compare two settings by the keys that both have, since a later transformers may spell out more defaults."""
    if isinstance(now, dict) and isinstance(then, dict):
        return all(_agree_on_shared_keys(now[name], then[name]) for name in now.keys() & then.keys())
    return now == then
