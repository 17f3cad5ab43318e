"""Which weights get adapters: as a recipe names them, or as a checkpoint has them.

Either way they are worked out here, one by one, and PEFT is handed names that select exactly those. Left to itself, it
reads `all-linear` and the usual seven names differently in each family of MoEs.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.hf.model_info import ModelInfo
from longctx.models.building import from_text_only_name, stock_name
from longctx.models.projections import bypassed_layers, expert_stacks, indexer_layers, linear_layers, router_layers
from longctx.models.spec import module_names

ALL_LINEAR = "all-linear"

# The linear layers that a stack of experts stands for. Naming every layer of one of its groups selects it.
_FUSED_FROM = {"gate_up_proj": [["gate_proj", "up_proj"], ["w1", "w3"]], "down_proj": [["w2"]]}
_DOWN_MATRIX = re.compile(r"(.+)\.(?:lora_A\.default\.weight|lora_embedding_A\.default)")


class Targets(NamedTuple):
    """The rank of each adapter, by the name in the stock model of what it adapts."""

    modules: dict[str, int]
    parameters: dict[str, int]


def recipes_lora(model: PreTrainedModel, recipe: Recipe) -> LoraConfig:
    """Return PEFT's settings for the adapters that a recipe asks for."""
    assert recipe.lora_r is not None
    info = ModelInfo.of(model)
    names, in_full = (_names(model, value) for value in (recipe.lora_target_modules, recipe.lora_modules_to_save))
    for name in in_full:
        if not modules_named(model, [name]):  # PEFT objects only if no name at all matches
            raise UserError(f"lora_modules_to_save: the model has no module named {name!r}")
    stacks = expert_stacks(info)
    modules, parameters = (
        _default_targets(info, stacks) if names == [ALL_LINEAR] else _named_targets(info, names, stacks)
    )
    if recipe.lora_target_parameters is not None:
        parameters = [name for name in parameters if name not in stacks] + _named_parameters(info, recipe)
    whole = tuple(f"{path}." for path in modules_named(model, in_full))
    ranks = {name: (name in stacks and recipe.lora_expert_r) or recipe.lora_r for name in parameters}
    ranks = {name: rank for name, rank in ranks.items() if not name.startswith(whole)}
    if recipe.lora_expert_r and stacks.keys().isdisjoint(ranks):
        raise UserError("lora_expert_r is set, but no experts get LoRA; remove it")
    if recipe.use_dora and ranks:
        raise UserError(
            f"use_dora cannot adapt experts or other bare weights, such as {next(iter(ranks))}; "
            "set lora_target_parameters [] to leave them out, or train them with plain LoRA"
        )
    return _peft_settings(model, recipe, Targets(dict.fromkeys(modules, recipe.lora_r), ranks))


def checkpoints_lora(model: PreTrainedModel, recipe: Recipe, shapes: Mapping[str, Sequence[int]]) -> LoraConfig:
    """Return PEFT's settings for the adapters that a checkpoint holds, given the shapes of its weights by name."""
    modules, parameters, by_path = {}, {}, dict(model.named_modules())
    for name, down in shapes.items():
        if (match := _DOWN_MATRIX.fullmatch(name)) is None:
            continue
        path = stock_name(match[1])
        if (module := by_path.get(path)) is None:
            raise UserError(f"the checkpoint is of another model: this one has no {path}")
        if _is_layer(module):
            modules[path] = down[0]
            continue
        # PEFT does not store which of a module's weights an adapter belongs to, but the shapes tell.
        (rows, inputs), outputs = down, shapes[name.replace(".lora_A.", ".lora_B.")][0]
        for own_name, weight in module.named_parameters(path, recurse=False):
            if sorted(weight.shape[-2:]) == sorted((inputs, outputs)):
                parameters[own_name] = rows // math.prod(weight.shape[:-2])
    return _peft_settings(model, recipe, Targets(modules, parameters))


def modules_named(model: nn.Module, names: str | Iterable[str] | None) -> dict[str, nn.Module]:
    """Return the modules that PEFT selects by the ends of their paths or, given one text, by that pattern."""
    pattern = names if isinstance(names, str) else rf"(.*\.)?({'|'.join(map(re.escape, names or ()))})"
    return {path: module for path, module in model.named_modules() if path and re.fullmatch(pattern, path)}


def towers_pattern(model: PreTrainedModel) -> str | None:
    """Return the `exclude_modules` that keeps PEFT out of the modules that text never reaches."""
    towers = ModelInfo.of(model).towers()
    return rf"({'|'.join(map(re.escape, towers))})(\..*)?" if towers else None


def _default_targets(info: ModelInfo, stacks: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the modules and the parameters of `all-linear`."""
    left_out = {*router_layers(info), *info.linear_routers(), *info.shared_linears()}
    left_out |= indexer_layers(info) | bypassed_layers(info)
    return [path for path in linear_layers(info) if path not in left_out], list(stacks)


def _named_targets(info: ModelInfo, names: list[str], stacks: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the modules and the parameters that `lora_target_modules` names. Refuse a name that would do nothing."""
    parameters, used = [], set[str]()
    for stack in stacks:
        owner, _, own_name = stack.rpartition(".")
        for group in [[own_name], *_FUSED_FROM.get(own_name, ())]:
            found = [set(_endings(f"{owner}.{layer}")).intersection(names) for layer in group]
            if all(found):
                parameters.append(stack)
                used.update(*found)
    in_indexers = indexer_layers(info)
    for name in (name for name in names if name not in used):
        if not (paths := modules_named(info.model, [name]).keys()):
            _refuse_missing(name, names, info, stacks)
        elif paths <= in_indexers:
            raise UserError(f"lora_target_modules: {name} selects attention's keys, and gets no gradient; leave it out")

    modules, text, routers, bypassed = [], info.text_modules(), info.linear_routers(), bypassed_layers(info)
    for path, module in modules_named(info.model, names).items():
        if path in routers or path.endswith(".router.classifier"):
            raise UserError(f"lora_target_modules: {path} chooses experts, and LoRA cannot adapt it; leave it out")
        if path in bypassed and path.endswith(".dt_proj"):
            raise UserError(f"lora_target_modules: Mamba would never run an adapter on {path}; leave it out")
        if module in text and not _is_layer(module) and getattr(getattr(module, "weight", None), "ndim", 0) == 2:
            parameters.append(f"{path}.weight")  # a router that is no linear layer
        elif module in text and path not in in_indexers:
            modules.append(path)
    return modules, list(dict.fromkeys(parameters))


def _refuse_missing(name: str, names: list[str], info: ModelInfo, stacks: Collection[str]) -> None:
    """Raise for a name that matches nothing, unless it is the gate of an MLP that has none, as Nemotron-H's."""
    if name in ("gate_proj", "up_proj") and any(stack.endswith(".gate_up_proj") for stack in stacks):
        raise UserError("lora_target_modules: this model's experts fuse gate_proj and up_proj; name both, or neither")
    has_fused_gate = modules_named(info.model, ["gate_up_proj"])
    if name != "gate_proj" or "up_proj" not in names or has_fused_gate:
        raise UserError(f"lora_target_modules: the model has no module named {name!r}")


def _named_parameters(info: ModelInfo, recipe: Recipe) -> list[str]:
    """Return the weights that `lora_target_parameters` names."""
    text = info.text_parameters()
    weights, found = [name for name, weight in info.model.named_parameters() if weight in text], []
    for name in _names(info.model, recipe.lora_target_parameters):
        if not (matches := [weight for weight in weights if f".{weight}".endswith(f".{name}")]):
            raise UserError(f"lora_target_parameters: the model has no weight named {name!r}")
        found += matches
    return found


def _peft_settings(model: PreTrainedModel, recipe: Recipe, targets: Targets) -> LoraConfig:
    assert recipe.lora_r is not None
    rank, alpha, towers = recipe.lora_r, recipe.lora_alpha or 2 * recipe.lora_r, towers_pattern(model)
    paths = [path for path, _ in model.named_modules() if not (towers and re.fullmatch(towers, path))]
    weights = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    # In a MoE, PEFT takes a bare `gate_proj` or `down_proj` to mean the experts' too.
    least_parts = 2 if expert_stacks(ModelInfo.of(model)) else 1
    ranks = targets.modules | targets.parameters
    others = {
        re.escape(name): own
        for own in sorted(set(ranks.values()) - {rank})
        for name in _shortest_names([name for name in ranks if ranks[name] == own], weights + paths, 2)
    }
    power = 0.5 if recipe.use_rslora else 1  # of the rank that divides alpha. Every adapter gets the same scale.
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        rank_pattern=others,
        alpha_pattern={pattern: alpha * (own / rank) ** power for pattern, own in others.items()},
        use_rslora=recipe.use_rslora,
        use_dora=recipe.use_dora,
        target_modules=_shortest_names(list(targets.modules), paths, least_parts),
        target_parameters=_shortest_names(list(targets.parameters), weights, 2) or None,
        exclude_modules=towers,
        modules_to_save=_names(model, recipe.lora_modules_to_save) or None,
    )


def _shortest_names(wanted: list[str], everything: list[str], least_parts: int) -> list[str]:
    """Return the shortest ends of the `wanted` paths that, among `everything`, select only those."""
    selected_by, chosen = defaultdict(set), set(wanted)
    for path in everything:
        for ending in _endings(path):
            selected_by[ending].add(path)

    def shortest(path: str) -> str:
        long_enough = (ending for ending in _endings(path) if ending.count(".") + 1 >= least_parts)
        return next((ending for ending in long_enough if selected_by[ending] <= chosen), path)

    return sorted(set(map(shortest, wanted)))


def _endings(path: str) -> Iterator[str]:
    """Yield the names that select a path, the shortest first: c, b.c and a.b.c."""
    parts = path.split(".")
    return (".".join(parts[start:]) for start in reversed(range(len(parts))))


def _is_layer(module: nn.Module) -> bool:
    """Return whether PEFT adapts this module as a whole, and not through one of its parameters."""
    return isinstance(module, nn.Linear | nn.Embedding | nn.Conv1d | Conv1D)


def _names(model: nn.Module, value: str | list[str] | None) -> list[str]:
    return [from_text_only_name(name, model) for name in module_names(value)]
