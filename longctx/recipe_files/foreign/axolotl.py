"""Axolotl's keys. Each is refused with the lines to write instead, or with the reason that there are none."""

import json
import re
from collections.abc import Callable

from longctx.config import as_list
from longctx.recipe_files.draft import Draft
from longctx.recipe_files.foreign import trl_table
from longctx.recipe_files.values import Text, plain

Advice = dict[str, Text] | str  # the keys to write instead, of which there may be none; or what to do

RENAMED = {
    "base_model": "model_name_or_path", "revision_of_model": "model_revision", "sequence_len": "max_length",
    "micro_batch_size": "per_device_train_batch_size", "num_epochs": "num_train_epochs", "sample_packing": "packing",
    "lr_scheduler": "lr_scheduler_type", "adam_eps": "adam_epsilon", "tokens": "add_tokens", "wandb_name": "run_name",
    "context_parallel_size": "sequence_parallel_size", "sequence_parallel_degree": "sequence_parallel_size",
    "peft_use_dora": "use_dora", "peft_use_rslora": "use_rslora", "chat_template_jinja": "chat_template",
    "rl_beta": "beta", "dpo_beta": "beta", "excess_length_strategy": "overlong",
}  # fmt: skip

# These do not change the trained model.
NO_EFFECT = re.compile(
    r"(flash|xformers|sdp|flex|eager)_attention|flash_attn_\w+|liger_(?!kernel_config)\w+|cut_cross_entropy|lora_(mlp|qkv|o)_kernel"
    r"|(model|tokenizer|processor)_type|tokenizer_use_fast|strict|pad_to_sequence_len|eval_sample_packing|tiled_mlp"
    r"|eval_batch_size|eval_table_size|eval_max_new_tokens|dataset_prepared_path|dataset_processes|fsdp_version"
    r"|loss_watchdog_\w+|wandb_(watch|log_model)|hf_use_auth_token|low_cpu_mem_usage|auto_resume_from_checkpoints"
    r"|save_first_step|shuffle_merged_datasets|use_kernels|use_scattermoe|experts_implementation"
    r"|use_sonicmoe|fused_attn_kernel|flex_attn_compile_kwargs|experimental_skip_move_to_device|push_dataset_to_hub"
)

# These ask for what longctx does not do. Empty or false, they change nothing.
REFUSED = {
    "unfrozen_parameters": "all weights train, or LoRA's and those of lora_modules_to_save",
    "early_stopping_patience": "a run takes all its steps; `longctx export` writes the model of any checkpoint",
    "lora_model_dir": "give the adapter's folder as model_name_or_path",
    "tokenizer_config": "the tokenizer is the model's own",
    "tensor_parallel_size": "longctx shards by sequence_parallel_size and engine",
    "wandb_entity": "set WANDB_ENTITY in your shell",
    "wandb_run_id": "a resumed run continues its own curves",
    "wandb_mode": "set WANDB_MODE in your shell",
    "gptq": "give the original model, with load_in_4bit: true",
    "lora_fan_in_fan_out": "PEFT sets that from the layer",
    "pretraining_dataset": "give it as dataset, with streaming: true and max_steps",
    "skip_prepare_dataset": "longctx trains on text alone, and reads rows of input_ids as they are",
    "quantize_moe_experts": "load_in_4bit holds the experts in 4 bits too",
}

_KNOWN_TYPES = re.compile(r"alpaca|completion|sharegpt|chat_template(\.default)?")
_FIELDS = {"field": "text", "field_messages": "messages", "field_chosen": "chosen", "field_rejected": "rejected"}
_ENTRY_KEYS = {"path": "path", "name": "subset", "split": "split", "revision": "revision"}
# longctx recognises the usual names of a message's parts, and files' formats, by itself.
_RECOGNISED = ("type", "ds_type", "message_property_mappings", "message_field_role", "message_field_content")
_KERNEL_PLUGINS = re.compile("liger|cut_cross_entropy|kernels")


def refuse_keys(draft: Draft) -> None:
    """Leave none of Axolotl's keys in the draft."""
    given = dict(draft.values)
    for name, value in given.items():
        is_blank = value is None and "base_model" in given and name != "adapter"  # its examples list many such keys
        if is_blank or NO_EFFECT.fullmatch(name) or (name in REFUSED and not plain(value)):
            draft.ignore(name)
        elif name in REFUSED:
            draft.refuse(name, f"{name} is Axolotl's key, and is not supported: {REFUSED[name]}")
        elif (advice := _advice(name, value, given)) == {}:
            draft.ignore(name)
        elif isinstance(advice, dict):
            lines = " and ".join(f"`{key}: {_as_yaml(setting)}`" for key, setting in advice.items())
            draft.refuse(name, f"{name} is Axolotl's key; write {lines}")
            draft.failed.update(advice)
        elif advice:
            draft.refuse(name, f"{name} is Axolotl's key; {advice}")


def _advice(name: str, value: Text, given: dict[str, Text]) -> Advice | None:
    """Return what to write in place of a key. Return None if it is not Axolotl's."""
    if name in _SHARED_NAMES:
        return _SHARED_NAMES[name](value, given)
    if name not in RENAMED and name not in _ADVISERS:
        return None
    if value is None:
        return "without it every weight trains, so remove the LoRA keys too" if _is_idle_lora(name, given) else {}
    return {RENAMED[name]: value} if name in RENAMED else _ADVISERS[name](value, given)


def _is_idle_lora(name: str, given: dict[str, Text]) -> bool:
    return name == "adapter" and given.get("lora_r") is not None


def _adapter(value: Text, given: dict[str, Text]) -> Advice:
    if value not in ("lora", "qlora"):
        return "the only adapter is LoRA, which lora_r turns on"
    lines = {"lora_r": "16"} if given.get("lora_r") is None else {"use_peft": "true"}
    return lines | ({"load_in_4bit": "true"} if value == "qlora" and not plain(given.get("load_in_4bit")) else {})


def _all_linear(value: Text, given: dict[str, Text]) -> Advice:
    if plain(value) and given.get("lora_target_modules") is not None:
        return "remove it and lora_target_modules, which is `all-linear` unless given"
    return {"lora_target_modules": "all-linear"} if plain(value) else {}


def _optimizer(value: Text, _given: dict[str, Text]) -> Advice:
    if not str(value).startswith(("adamw", "paged_adamw", "sgd")):
        return "the optimizers are AdamW and SGD; write `optim: adamw_torch_fused`"
    if value in trl_table.REFUSED_VALUES["optim"] or "8bit" in value:
        return {"optim": "adamw_torch_8bit"}
    return {"optim": value if value in ("adamw_torch", "sgd") else "adamw_torch_fused"}


def _per_epoch(kind: str) -> Callable[[Text, dict[str, Text]], Advice]:
    def advise(value: Text, given: dict[str, Text]) -> Advice:
        times, epochs = plain(value), plain(given.get("num_epochs", given.get("num_train_epochs", "1")))
        has_held_out_data = plain(given.get("val_set_size")) or given.get("test_datasets")
        if not times or (kind == "eval" and "base_model" in given and not has_held_out_data):
            return {}
        if isinstance(times, float) and isinstance(epochs, float) and times > 1 and times * epochs > 1:
            return {f"{kind}_steps": f"{1 / (times * epochs):.4g}"}  # a share of all steps
        return {f"{kind}_strategy": "epoch"}

    return advise


def _special_tokens(value: Text, _given: dict[str, Text]) -> Advice:
    if not isinstance(value, dict) or value.keys() - {"pad_token", "eos_token", "additional_special_tokens"}:
        return "only `eos_token` can be chosen, and `add_special_tokens` adds new ones; no pad_token is needed"
    names = {"eos_token": "eos_token", "additional_special_tokens": "add_special_tokens"}
    return {own_name: value[name] for name, own_name in names.items() if value.get(name)}


def _plugins(value: Text, _given: dict[str, Text]) -> Advice:
    are_kernels = all(_KERNEL_PLUGINS.search(str(plugin)) for plugin in as_list(value))
    return {} if are_kernels else "longctx has no plugins"


def _datasets(key: str, value: Text) -> Advice:
    """Return Axolotl's datasets as longctx's, which tells the kind of a row from its columns."""
    entries: list[Text] = []
    for given in as_list(value):
        if not isinstance(given, dict):
            return f"write `{key}: {_as_yaml(value)}`"
        if given.get("type") is not None and not _KNOWN_TYPES.fullmatch(str(given["type"])):
            return f"longctx has no type {_as_yaml(given['type'])}; give `{key}` rows of a kind that docs/data.md lists"
        if others := sorted(given.keys() - {*_ENTRY_KEYS, *_FIELDS, *_RECOGNISED, "data_files"}):
            return f"write `{key}: {_as_yaml(given.get('path'))}`; it has no {', '.join(others)}, see docs/data.md"
        entry = {own_name: given[name] for name, own_name in _ENTRY_KEYS.items() if given.get(name)}
        columns = {role: given[name] for name, role in _FIELDS.items() if given.get(name) not in (None, role)}
        if columns and columns != {"messages": "conversations"}:
            entry["columns"] = columns
        if given.get("data_files") and given.get("path") not in ("json", "csv", "parquet", "arrow"):
            return f"write `{key}` with the local files that data_files names, or a subset or split on the Hub"
        for path in as_list(given.get("data_files")) or [given.get("path")]:
            entries.append(path if entry.keys() <= {"path"} else entry | {"path": path})
    return {key: entries[0] if len(entries) == 1 else entries}


def _training_datasets(value: Text, given: dict[str, Text]) -> Advice | None:
    has_types = any(isinstance(entry, dict) and "type" in entry for entry in as_list(value))
    return _datasets("dataset", value) if value and (has_types or "base_model" in given) else None


def _chat_template(value: Text, given: dict[str, Text]) -> Advice | None:
    if "base_model" not in given or not re.fullmatch(r"\w+", str(value or "")):
        return None
    if value in ("tokenizer_default", "jinja"):
        return "remove this line"
    return f"{value} names one of its templates; remove it to use the model's own, or give a model or a .jinja file"


def _as_yaml(value: Text) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_as_yaml(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_yaml, value)) + "]"
    return value if re.fullmatch(r"[\w./+-]+", str(value or "")) else json.dumps(value, ensure_ascii=False, default=str)


_ADVISERS: dict[str, Callable[[Text, dict[str, Text]], Advice]] = {
    "adapter": _adapter,
    "lora_target_linear": _all_linear,
    "optimizer": _optimizer,
    "saves_per_epoch": _per_epoch("save"),
    "evals_per_epoch": _per_epoch("eval"),
    "special_tokens": _special_tokens,
    "plugins": _plugins,
    "test_datasets": lambda value, _: _datasets("eval_dataset", value),
    "val_set_size": lambda value, _: {"test_split_size": value} if plain(value) else {},
    "train_on_inputs": lambda value, _: (
        {"completion_only_loss": "false", "assistant_only_loss": "false"} if plain(value) else {}
    ),
    "rl": lambda value, _: (
        {"objective": "dpo"} | ({"loss_type": "ipo"} if value == "ipo" else {})
        if value in ("dpo", "ipo")
        else trl_table.REFUSED["num_generations"].reason
    ),
    "wandb_project": lambda value, _: {"report_to": "wandb", "project": value},
    "use_wandb": lambda value, _: {"report_to": "wandb"} if plain(value) else {},
    "use_tensorboard": lambda value, _: {"report_to": "tensorboard"} if plain(value) else {},
    "dp_shard_size": lambda value, _: {} if plain(value) == 1 else {"engine": "fsdp"},
    "cosine_min_lr_ratio": lambda value, _: {
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr_rate": value},
    },
    "eot_tokens": lambda *_: "remove it: the token that ends a turn is found from the chat template",
}
# TRL or longctx has keys of these names too, with other meanings.
_SHARED_NAMES: dict[str, Callable[[Text, dict[str, Text]], Advice | None]] = {
    "datasets": _training_datasets,
    "chat_template": _chat_template,
}
