"""What must be the same for a resumed run to be the run that was stopped."""

import json
import math
from pathlib import Path
from typing import Any

from longctx.config import Recipe, UserError
from longctx.data.steps import Steps

_FIXED = (
    "seed", "max_length", "packing", "random_init", "lora_r", "lora_alpha", "lora_target_modules",
    "lora_modules_to_save", "rope_type", "rope_factor", "rope_theta", "rope_long_factor", "load_in_4bit",
    "add_tokens", "add_special_tokens",
)  # fmt: skip
_ADJUSTABLE = (
    "model_name_or_path", "dtype", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay",
    "adam_beta1", "adam_beta2", "max_grad_norm", "lora_dropout", "fp8_attention", "fp8_linear",
)  # fmt: skip
_LENGTH = "the number of steps (max_steps or num_train_epochs)"


def identity(recipe: Recipe, config: Any, steps: Steps) -> dict[str, Any]:
    settings = {name: getattr(recipe, name) for name in (*_FIXED, *_ADJUSTABLE)}
    settings |= {
        "optim": recipe.optim.removesuffix("_fused"),
        "rope_parameters": getattr(config.get_text_config(), "rope_parameters", None),
        "data": steps.mix.digest(),
        "rows_per_step": steps.rows_per_step,
        "steps": len(steps),
    }
    return json.loads(json.dumps(settings))


def refuse_changes(folder: Path, step: int, then: dict[str, Any], now: dict[str, Any], recipe: Recipe) -> None:
    def changed(name: str, label: str | None = None) -> str:
        return f"cannot go on from {folder}: {label or name} was {then[name]}, and is now {now[name]}"

    then = dict.fromkeys(("add_tokens", "add_special_tokens")) | then  # checkpoints of 0.1.0 lack these
    afresh = "or start afresh in another output_dir, or with --overwrite_output_dir"
    for name in (*_FIXED, "optim"):
        if then[name] != now[name]:
            raise UserError(f"{changed(name)}; change it back, {afresh}")
    if not _covers(now["rope_parameters"], then["rope_parameters"]):
        raise UserError(f"{changed('rope_parameters')}; change the model's config back, {afresh}")
    if then["rows_per_step"] != now["rows_per_step"]:
        raise UserError(f"{changed('rows_per_step', 'the number of rows in a step')}; {_same_rows(then, now, recipe)}")
    if then["data"] != now["data"]:
        raise UserError(
            f"cannot go on from {folder}: the dataset now gives other tokens. Restore its files and weights, "
            f"and the tokenizer, chat_template, columns and overlong, {afresh}"
        )
    if step > now["steps"]:
        raise UserError(f"cannot go on from {folder}: {_LENGTH} is only {now['steps']}")
    schedule_stretches = recipe.lr_scheduler_type in ("linear", "cosine") or 0 < recipe.warmup_steps < 1
    labels = dict.fromkeys(_ADJUSTABLE) | ({"steps": _LENGTH} if schedule_stretches else {})
    for name, label in labels.items():
        if then[name] != now[name] and not recipe.allow_recipe_change:
            raise UserError(f"{changed(name, label)}; change it back, or set allow_recipe_change, {afresh}")


def _same_rows(then: dict[str, Any], now: dict[str, Any], recipe: Recipe) -> str:
    rows, size = then["rows_per_step"], recipe.per_device_train_batch_size
    groups = now["rows_per_step"] // (size * recipe.gradient_accumulation_steps)
    if rows % groups:
        return f"{groups} data-parallel groups cannot share {rows} rows; change the processes or sequence_parallel_size"
    fitting = math.gcd(rows // groups, size)
    also = "" if fitting == size else f" and per_device_train_batch_size {fitting}"
    return f"set gradient_accumulation_steps {rows // groups // fitting}{also}"


def _covers(now: Any, then: Any) -> bool:
    """A later transformers may spell out more defaults."""
    if isinstance(now, dict) and isinstance(then, dict):
        return all(_covers(now[name], then[name]) for name in now.keys() & then.keys())
    return now == then
