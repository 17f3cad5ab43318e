"""What would fit, when a recipe does not."""

import bisect
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import nn

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.hf.model_info import ModelInfo
from longctx.memory.capacity import GIB
from longctx.models.loading import dry_run
from longctx.models.spec import ModelSpec
from longctx.training.plan.fit import Plan, fit, fit_layers, plan_overrides
from longctx.training.plan.hardware import Hardware
from longctx.training.plan.state import state_of

LONGEST = 2**24
_OVERRIDES = ("kept_layers", "offload_activations", "recomputed_layers", "mlp_tiles")


def longest_context(recipe: Recipe, model: nn.Module, hardware: Hardware) -> int:
    """Return the longest context that fits, as a multiple of 1,024 tokens, or 0."""
    known = state_of(recipe, model, hardware.ranks), plan_overrides(recipe, model)

    def too_long(length: int) -> bool:
        longer = dataclasses.replace(recipe, max_length=length, needle_lengths=None)
        return not fit_layers(longer, model, hardware, *known).fits

    return 1024 * bisect.bisect_left(range(1024, LONGEST + 1, 1024), True, key=too_long)


def refuse_unless_it_fits(recipe: Recipe, spec: ModelSpec, model: nn.Module, plan: Plan) -> None:
    if plan.fits:
        return
    hardware, short = plan.hardware, []
    for place, needed, room, whole in (
        ("each GPU", plan.gpu_peak, hardware.gpu_room, hardware.gpu_bytes),
        ("the host", plan.host_peak, hardware.host_room, hardware.host_bytes),
    ):
        if needed > room:
            short.append(f"{needed / GIB:.1f} GiB on {place}, which can give {room / GIB:.1f} of its {whole / GIB:.1f}")
    remedies = [
        " ".join(f"--{key} {_as_flag_value(value)}" for key, value in keys.items())
        for keys in _remedies(recipe, spec, model, hardware)
    ]
    advice = f"Any one of these would fit: {'; '.join(remedies)}" if remedies else "It needs more GPUs, or larger ones"
    raise UserError(f"this run does not fit: it needs {', and '.join(short)}. {advice}")


def _remedies(recipe: Recipe, spec: ModelSpec, model: nn.Module, hardware: Hardware) -> Iterator[dict[str, Any]]:
    """Yield the first change of each kind that fits, beginning with those that change the run least."""
    size, sharing = recipe.per_device_train_batch_size, recipe.sequence_parallel_size
    unsharded = {"engine": "ddp", "offload_optimizer": None, "offload_parameters": None, "deepspeed": None}
    lora = {"lora_r": recipe.lora_r or 16}
    qlora = lora | {"load_in_4bit": True}
    smaller_ranks = [rank for rank in (8, 4, 2, 1) if rank < (recipe.lora_expert_r or lora["lora_r"])]
    smaller_ranks = smaller_ranks if ModelInfo.of(model).experts_per_token and spec.lora is None else []
    more_sharing = [count for count in range(sharing + 1, hardware.ranks + 1) if hardware.ranks % count == 0]
    kinds: list[list[dict[str, Any]]] = [
        [dict.fromkeys(_OVERRIDES)],
        [{"per_device_train_batch_size": 1, "gradient_accumulation_steps": size * recipe.gradient_accumulation_steps}],
        [{"engine": "fsdp", "deepspeed": None}, {"engine": "fsdp", "deepspeed": None, "offload_optimizer": True}],
        [{"sequence_parallel_size": count} for count in more_sharing],
        [{"save_final": False}],
        [unsharded | {"optim": "adamw_torch_8bit"}],
        [{"lora_expert_r": rank} for rank in smaller_ranks],
        [lora, qlora, unsharded | qlora, *(qlora | {"lora_expert_r": rank} for rank in smaller_ranks)],
        [
            {"num_processes": hardware.ranks * n, "sequence_parallel_size": sharing * n, "engine": engine}
            for n in (2, 4, 8, 16, 32)
            for engine in (recipe.engine, "fsdp")
        ],
    ]
    for kind in kinds:
        for keys in kind:
            keys = {key: value for key, value in keys.items() if value != getattr(recipe, key)}
            if keys and _fits_with(keys, recipe, spec, model, hardware):
                yield keys
                break
    if longest := longest_context(recipe, model, hardware):
        yield {"max_length": longest}


def _fits_with(keys: dict[str, Any], recipe: Recipe, spec: ModelSpec, model: nn.Module, hardware: Hardware) -> bool:
    try:
        changed = dataclasses.replace(recipe, **keys)
        if keys.keys() & {"lora_r", "lora_expert_r", "load_in_4bit", "engine"}:
            model = dry_run(changed, spec, check_kernels=False)
        return fit(changed, model, hardware._replace(ranks=keys.get("num_processes", hardware.ranks))).fits
    except (UserError, NotImplementedError):  # keys that do not go with the recipe's others
        return False


def _as_flag_value(value: object) -> str:
    """Return a value as it is typed after a flag."""
    return "null" if value is None else str(value).lower()
