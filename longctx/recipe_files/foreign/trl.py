"""Giving TRL's and transformers' keys their meaning, as `trl_table` lays it down."""

from dataclasses import fields
from pathlib import Path

from longctx.config import as_list
from longctx.config.groups import LoraKeys
from longctx.errors import UserError
from longctx.recipe_files.draft import Draft
from longctx.recipe_files.foreign import trl_data
from longctx.recipe_files.foreign import trl_table as table
from longctx.recipe_files.values import KEYS, convert, plain, structured

_MODEL_KWARGS = {"revision": "model_revision", "dtype": "torch_dtype"} | {
    name: name for name in ("torch_dtype", "trust_remote_code", "attn_implementation", "use_cache")
}


def translate(draft: Draft) -> None:
    """Leave none of TRL's keys in the draft."""
    has_trl_keys, takes_trl_defaults = not draft.values.keys().isdisjoint(table.TRL_KEYS), _is_trl_recipe(draft)
    truncates = draft.has("max_seq_length") or draft.has("truncation_mode")
    _unpack_model_kwargs(draft)
    for name, own_name in table.RENAMED.items():
        if (value := draft.values.pop(name, None)) is not None:
            draft.derive(own_name, value, name)
    _precision(draft)
    _translate_values(draft)
    _objective(draft)
    _intervals(draft)
    _warmup(draft, takes_trl_defaults)
    _lora(draft, takes_trl_defaults)
    _processes(draft)
    trl_data.translate(draft)
    _truncation(draft, truncates)
    _dropout(draft, takes_trl_defaults)
    if has_trl_keys:
        _defaults(draft, takes_trl_defaults)
    _apply_tables(draft)
    if draft.has("hub_model_id") and "push_to_hub" not in draft.values:
        draft.notes.append("Nothing is uploaded to hub_model_id, since push_to_hub is not set")


def _is_trl_recipe(draft: Draft) -> bool:
    """Return whether the recipe names its data as TRL does. One flag does not make TRL's of a file that is ours."""
    file_is_ours = draft.path is not None and draft.lines.keys().isdisjoint(table.TRL_KEYS)
    return not file_is_ours and any(map(draft.has, trl_data.DATA_KEYS))


def _take_switch(draft: Draft, name: str) -> bool | None:
    """Remove a key that is true or false, and return its value. Return None if it has none."""
    with draft.checking(name):
        return convert(name, bool | None, draft.values.pop(name, None))
    return None


def _unpack_model_kwargs(draft: Draft) -> None:
    name = "model_init_kwargs"
    with draft.checking(name):
        kwargs = structured(name, draft.values.pop(name, None)) or {}
        if not isinstance(kwargs, dict) or kwargs.keys() - _MODEL_KWARGS.keys():
            raise UserError(f"{name} can hold only {', '.join(_MODEL_KWARGS)}")
        for keyword, value in kwargs.items():
            draft.derive(_MODEL_KWARGS[keyword], value, name)


def _precision(draft: Draft) -> None:
    """Set `dtype`, which is the precision of the arithmetic. Weights that train are float32 in any case."""
    if draft.has("torch_dtype") and (not draft.has("dtype") or draft.overrides("torch_dtype", "dtype")):
        draft.derive("dtype", draft.values["torch_dtype"], "torch_dtype")
    draft.values.pop("torch_dtype", None)
    if draft.values.get("bf16") == "auto":  # Axolotl's
        draft.ignore("bf16")
    bf16, dtype = _take_switch(draft, "bf16"), draft.values.get("dtype")
    if bf16 and dtype in ("float32", "auto") and not draft.overrides("dtype", "bf16"):
        draft.values["dtype"] = "bfloat16"
        draft.notes.append(f"bf16 with dtype {dtype} is mixed precision, which longctx calls dtype bfloat16")
    elif bf16 is not None and (not draft.has("dtype") or draft.overrides("bf16", "dtype")):
        draft.derive("dtype", "bfloat16" if bf16 else "float32", "bf16")


def _translate_values(draft: Draft) -> None:
    """Respell or refuse those values of the recipe's own keys that only TRL has."""
    for name, value in list(draft.values.items()):
        if not isinstance(value, str | None):
            continue
        if value in table.SAME_VALUES.get(name, {}):
            draft.values[name] = table.SAME_VALUES[name][value]
            if draft.values[name] is None:
                del draft.values[name]
        elif reason := table.REFUSED_VALUES.get(name, {}).get(value or ""):
            draft.refuse(name, f"{name} {value} is not supported: {reason}")
    if "max_length" in draft.values and not draft.has("max_length"):
        draft.refuse("max_length", "max_length needs a number, since memory is planned for it; give the longest row's")


def _objective(draft: Draft) -> None:
    if "objective" not in draft.values and (signs := list(filter(draft.has, table.DPO_KEYS))):
        draft.values["objective"] = "dpo"
        draft.notes.append(f"The objective is dpo, since the recipe has {signs[0]}")
    if (alpha := draft.values.pop("rpo_alpha", None)) is not None:  # an SFT term, before TRL had loss_weights
        terms = as_list(draft.values.get("loss_type", "sigmoid"))
        draft.derive("loss_weights", [*["1"] * len(terms), alpha], "rpo_alpha")
        draft.values["loss_type"] = [*terms, "sft"]


def _intervals(draft: Draft) -> None:
    """Make each strategy agree with its number of steps. As in transformers, only `steps` reads that number."""
    defaults = {"save": table.DEFAULTS["save_steps"], "eval": draft.values.get("logging_steps", table.LOGGING_STEPS)}
    for kind, default in defaults.items():
        strategy, steps = f"{kind}_strategy", f"{kind}_steps"
        if draft.values.get(strategy) == "steps":
            if not draft.has(steps) and steps not in draft.failed:
                draft.values[steps] = default
                draft.notes.append(f"{strategy} steps has no {steps}, so that is {default}, as in TRL")
        elif draft.has(strategy) and draft.has(steps):
            draft.ignore(strategy if draft.overrides(steps, strategy) else steps)


def _warmup(draft: Draft, takes_trl_defaults: bool) -> None:
    steps, ratio = "warmup_steps", "warmup_ratio"
    is_flagged = steps in draft.values and draft.overrides(steps, ratio)
    if plain(draft.values.get(ratio)) and (plain(draft.values.get(steps)) or is_flagged):
        draft.ignore(steps if draft.overrides(ratio, steps) else ratio)  # in transformers, the steps win
    if draft.values.get("lr_scheduler_type") == "constant":  # for which transformers reads no warmup
        draft.ignore(*(name for name in (ratio, *[steps] * takes_trl_defaults) if plain(draft.values.get(name))))


def _lora(draft: Draft, takes_trl_defaults: bool) -> None:
    use_peft = _take_switch(draft, "use_peft")
    if use_peft and "lora_r" not in draft.values and not _continues_an_adapter(draft):
        draft.values["lora_r"] = table.LORA_R
    elif use_peft is False and not (draft.has("lora_r") and draft.overrides("lora_r", "use_peft")):
        draft.ignore(*(key.name for key in fields(LoraKeys) if key.name != "load_in_4bit"))
    elif use_peft is None and takes_trl_defaults and draft.has("lora_r"):
        draft.notes.append("lora_r turns LoRA on, though TRL would need use_peft too; use_peft false turns it off")


def _continues_an_adapter(draft: Draft) -> bool:
    return Path(str(draft.values.get("model_name_or_path")), "adapter_config.json").expanduser().is_file()


def _processes(draft: Draft) -> None:
    """Translate where the run computes, and how its ranks share the model and the batch."""
    for name in ("use_cpu", "no_cuda"):
        if _take_switch(draft, name) and _has_gpu():
            draft.refuse(name, f"{name} is not supported: longctx uses any GPU that it sees; set CUDA_VISIBLE_DEVICES=")
    options = " ".join(map(str, as_list(plain(draft.values.pop("fsdp", None)) or None))).split()
    if options and "no_shard" not in options:
        draft.derive("engine", "fsdp", "fsdp")
        if "offload" in options:
            draft.derive("offload_parameters", "true", "fsdp")
    name = "accelerator_config"
    with draft.checking(name):
        config = structured(name, draft.values.get(name)) or {}
        if not isinstance(config, dict) or plain(config.get("split_batches")):
            raise UserError(f"{name} is supported only as a mapping without split_batches: each rank takes a batch")
    draft.ignore(name)


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _truncation(draft: Draft, truncates: bool) -> None:
    if draft.values.pop("truncation_mode", None) not in (None, "keep_start"):
        draft.refuse("truncation_mode", "truncation_mode can only be keep_start: a row is cut at its end")
    if truncates:
        draft.values.setdefault("overlong", "truncate")


def _dropout(draft: Draft, takes_trl_defaults: bool) -> None:
    """Turn LoRA's dropout off where TRL's DPO does, which is by default."""
    asked = _take_switch(draft, "disable_dropout")
    is_disabled = asked or (asked is None and takes_trl_defaults and draft.values.get("objective") == "dpo")
    if is_disabled and draft.has("lora_r"):
        if plain(draft.values.get("lora_dropout")):
            draft.notes.append("lora_dropout is 0, as TRL's DPO makes it unless disable_dropout is false")
        draft.values["lora_dropout"] = "0"


def _defaults(draft: Draft, takes_trl_defaults: bool) -> None:
    """Give the keys that a TRL recipe leaves out TRL's defaults. Tell any other recipe with TRL's keys of those."""
    objective = "dpo" if draft.values.get("objective") == "dpo" else "sft"
    defaults = table.DEFAULTS | table.OBJECTIVE_DEFAULTS[objective]
    if draft.has("lora_r") and not _continues_an_adapter(draft):
        defaults |= table.LORA_DEFAULTS
    if draft.has("eval_dataset") or draft.has("test_split_size"):
        defaults["eval_tasks"] = "loss"
    for name, replacement in (("num_train_epochs", "max_steps"), ("save_steps", "save_strategy")):
        if draft.has(replacement):
            del defaults[name]
    left_out = {name: value for name, value in defaults.items() if name not in {*draft.values, *draft.failed}}
    if left_out and takes_trl_defaults:
        draft.values |= left_out
        taken = ", ".join(f"{name} {value}" for name, value in left_out.items())
        draft.notes.append(f"The recipe names its data as TRL does, so it takes TRL's defaults: {taken}")
    elif differing := [name for name in KEYS if name in left_out and not name.startswith(("save_", "eval_"))]:
        draft.notes.append(f"These keys are left out, and take longctx's defaults, not TRL's: {', '.join(differing)}")


def _apply_tables(draft: Draft) -> None:
    for name, value in list(draft.values.items()):
        refusal = table.REFUSED.get(name)
        if refusal and _is_on(draft, refusal.needs) and plain(value) not in (None, *refusal.harmless):
            draft.refuse(name, f"{name} is not supported: {refusal.reason}")  # without its value, which may be secret
        elif refusal or name in table.NO_EFFECT:
            draft.ignore(name)


def _is_on(draft: Draft, name: str | None) -> bool:
    return name is None or bool(plain(draft.values[name]) if name in draft.values else KEYS[name].default)
