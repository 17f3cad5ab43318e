"""Merging the engine's settings from a recipe, a launcher and a DeepSpeed file. A contradiction is an error."""

import dataclasses
import importlib.util
import json
import os
from pathlib import Path
from typing import Any

import torch

from longctx.config import Recipe
from longctx.errors import UserError

_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16", "fp8": "float8"}


def resolve_recipe(recipe: Recipe, planning: bool = False) -> Recipe:
    """Return the recipe with what `accelerate launch` and a DeepSpeed file ask for, and no engine or dtype left open.

    With `planning`, assume a machine that has a GPU and whatever packages the run needs.
    """
    recipe = _merge_keys(recipe, "the launcher", _launcher_keys())
    if recipe.deepspeed is not None:
        recipe = _merge_keys(recipe, recipe.deepspeed, _deepspeed_keys(recipe.deepspeed))
    default_dtype = "bfloat16" if planning or torch.cuda.is_available() else "float32"
    recipe = _merge_keys(recipe, "", {"engine": recipe.engine or "ddp", "dtype": recipe.dtype or default_dtype})
    if recipe.offload_parameters and recipe.engine not in ("fsdp", "zero3"):
        raise UserError(f"offload_parameters needs engine fsdp or zero3, not {recipe.engine}")
    if recipe.offload_optimizer and recipe.engine == "ddp":
        raise UserError("offload_optimizer needs engine fsdp, zero1, zero2 or zero3")
    needs = {
        "deepspeed": str(recipe.engine).startswith("zero") and f"engine {recipe.engine} needs DeepSpeed",
        "torchao": recipe.optim == "adamw_torch_8bit" and "optim adamw_torch_8bit needs torchao",
        "bitsandbytes": recipe.load_in_4bit and "load_in_4bit needs bitsandbytes",
    }
    for package, message in needs.items():
        if message and not planning and importlib.util.find_spec(package) is None:
            raise UserError(f"{message}: pip install {package}")
    return recipe


def zero_stage(recipe: Recipe) -> int:
    """Return the stage of a recipe whose engine is zero1, zero2 or zero3."""
    return int(str(recipe.engine).removeprefix("zero"))


def deepspeed_settings(recipe: Recipe, processes: int) -> dict[str, Any]:
    """Return DeepSpeed's configuration: the user's file, if any, with the recipe's batch, precision and clipping."""
    settings = {} if recipe.deepspeed is None else _read(recipe.deepspeed)
    settings.pop("optimizer", None)
    size, accumulation = recipe.per_device_train_batch_size, recipe.gradient_accumulation_steps
    if settings.setdefault("train_batch_size", batch := size * accumulation * processes) != batch:
        raise UserError(f"{recipe.deepspeed}: train_batch_size is not the recipe's {batch}; make it auto")
    zero = settings.setdefault("zero_optimization", {}) | {"stage": zero_stage(recipe)}
    for key, wanted in (("offload_optimizer", recipe.offload_optimizer), ("offload_param", recipe.offload_parameters)):
        if wanted:
            zero.setdefault(key, {"device": "cpu", "pin_memory": torch.cuda.is_available()})
    # Left to itself, DeepSpeed sums in bfloat16, both over ranks and over micro-batches.
    settings.setdefault("communication_data_type", "fp32")
    if accumulation > 1:  # a lone gradient needs no wider copy
        settings.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    return settings | {
        "train_micro_batch_size_per_gpu": size,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": recipe.max_grad_norm,  # left out, it would be 1
        "bf16": settings.get("bf16", {}) | {"enabled": recipe.dtype == "bfloat16"},
        "zero_optimization": zero,
        # The optimizer is PyTorch's, on the CPU too, where DeepSpeed's own would need a compiler.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _merge_keys(recipe: Recipe, source: str, keys: dict[str, Any]) -> Recipe:
    """Return the recipe with the source's value for each key that it leaves open. Any other must agree with it."""
    keys = {name: value for name, value in keys.items() if value is not None}
    if keys.get("dtype") not in (None, "bfloat16", "float32"):
        raise UserError(f"{source} asks for {keys['dtype']}, but dtype is bfloat16 or float32")
    for name, value in keys.items():
        if getattr(recipe, name) not in (None, value):
            raise UserError(f"{name} is {getattr(recipe, name)}, but {source} asks for {value}; make them agree")
    return dataclasses.replace(recipe, **keys)


def _launcher_keys() -> dict[str, Any]:
    """Return the recipe keys that `accelerate launch` has put in the environment."""

    def variable(name: str) -> str | None:
        value = os.environ.get(name, "")
        return None if value.lower() in ("", "auto", "none", "false", "no") else value

    if variable("ACCELERATE_USE_MEGATRON_LM") or variable("ACCELERATE_USE_PARALLELISM_CONFIG"):
        raise UserError("the launcher asks for a parallelism of its own; use sequence_parallel_size instead")
    keys: dict[str, Any] = {"dtype": _PRECISIONS.get(variable("ACCELERATE_MIXED_PRECISION") or "")}
    if accumulation := variable("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"):
        keys["gradient_accumulation_steps"] = int(accumulation)
    if variable("ACCELERATE_USE_FSDP"):
        if variable("FSDP_VERSION") != "2":
            raise UserError("the launcher asks for FSDP1; set fsdp_version 2")
        keys |= {"engine": "fsdp", "offload_parameters": bool(variable("FSDP_OFFLOAD_PARAMS")) or None}
    if variable("ACCELERATE_USE_DEEPSPEED"):
        keys["deepspeed"] = variable("ACCELERATE_DEEPSPEED_CONFIG_FILE")
        if keys["deepspeed"] is None:
            keys["engine"] = _zero_engine(variable("ACCELERATE_DEEPSPEED_ZERO_STAGE") or 2, "the launcher")
        for key, part in (("offload_optimizer", "OPTIMIZER"), ("offload_parameters", "PARAM")):
            if (device := variable(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE")) == "nvme":
                raise UserError("the launcher asks for NVMe offload, which needs a DeepSpeed file")
            keys[key] = bool(device) or None
        if clipping := variable("ACCELERATE_GRADIENT_CLIPPING"):
            keys["max_grad_norm"] = float(clipping)
    return keys


def _deepspeed_keys(path: str) -> dict[str, Any]:
    """Return the recipe keys that a DeepSpeed file sets, and refuse what longctx cannot follow."""
    settings = _read(path)
    optimizer = settings.get("optimizer", {})
    if "scheduler" in settings or optimizer.get("params") or optimizer.get("type", "AdamW").lower() != "adamw":
        raise UserError(f"{path}: the optimizer and its schedule come from the recipe; remove those sections")
    if others := sorted(settings.keys() & {"sequence_parallel_size", "tensor_parallel", "pipeline"}):
        raise UserError(f"{path}: remove {others[0]}; longctx shares rows by the recipe's sequence_parallel_size")
    zero, bf16 = settings.get("zero_optimization", {}), settings.get("bf16", {}).get("enabled")
    if zero.get("offload_optimizer", {}).get("device") == "nvme":
        raise UserError(f"{path}: longctx cannot checkpoint an optimizer that is on NVMe; offload it to cpu")
    dtype = None if bf16 is None else "bfloat16" if bf16 else "float32"
    offloads = {"offload_optimizer": "offload_optimizer", "offload_parameters": "offload_param"}
    return {
        "engine": _zero_engine(zero.get("stage", 0), path),
        "dtype": "float16" if settings.get("fp16", {}).get("enabled") else dtype,
        "per_device_train_batch_size": settings.get("train_micro_batch_size_per_gpu"),
        "gradient_accumulation_steps": settings.get("gradient_accumulation_steps"),
        "max_grad_norm": settings.get("gradient_clipping"),
        **{key: zero[section].get("device", "none") != "none" for key, section in offloads.items() if section in zero},
    }


def _zero_engine(stage: object, source: str) -> str:
    if str(stage) not in ("1", "2", "3"):
        raise UserError(f"{source} asks for ZeRO stage {stage}; use 1, 2 or 3, or engine ddp without DeepSpeed")
    return f"zero{stage}"


def _read(path: str) -> dict[str, Any]:
    """Return a DeepSpeed file's contents, without the values that are "auto"."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
        settings = json.loads(text, object_hook=lambda section: {k: v for k, v in section.items() if v != "auto"})
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold a JSON object")
    for name in ("optimizer", "zero_optimization", "bf16", "fp16", "data_types"):
        if not isinstance(settings.get(name, {}), dict):
            raise UserError(f"{path}: {name} must be a JSON object")
    return settings
