"""Telling the user what a run adapts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from peft import PeftModel
from peft.tuners.lora import LoraLayer

from longctx.hf.model_info import ModelInfo
from longctx.models.building import stock_name
from longctx.models.projections import bypassed_layers, expert_stacks, indexer_layers, linear_layers, router_layers


def describe_lora(model: PeftModel) -> list[str]:
    """Return lines that say how many parameters train, what has adapters of which rank, and what has none."""
    info, lora = ModelInfo.of(model), model.active_peft_config
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    method = "DoRA" if lora.use_dora else "rsLoRA" if lora.use_rslora else "LoRA"
    lines = [f"{method} trains {trained:,} parameters, {trained / info.model.num_parameters():.2%} of the model."]

    by_rank = defaultdict(list)
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and any(weight.requires_grad for weight in layer.parameters()):
            name = ".".join(filter(None, (stock_name(path), getattr(layer, "parameter_name", None))))
            by_rank[layer.r[model.active_adapter]].append(name)
    lines += [f"  rank {rank}: {_listed(names)}" for rank, names in sorted(by_rank.items(), reverse=True)]
    if lora.modules_to_save:
        lines.append(f"  in full: {', '.join(lora.modules_to_save)}")

    adapted = {name.removesuffix(".weight") for names in by_rank.values() for name in names}
    stacks = {name.removesuffix(".weight") for name in expert_stacks(info)}
    shared = set(map(stock_name, info.shared_linears()))
    left_out = {
        "experts": stacks,
        "routers": router_layers(info),
        "no gradient reaches them": indexer_layers(info),
        "Mamba's own kernels would skip them": bypassed_layers(info),
        "layers share their weights": shared,
    }
    for why, names in left_out.items():
        if names - adapted:
            lines.append(f"  no adapters ({why}): {_listed(sorted(names - adapted))}")
    if others := [path for path in linear_layers(info) if not any(path in s for s in (adapted, *left_out.values()))]:
        lines.append(f"  no adapters: {_listed(others)}")
    return lines


def _listed(names: Iterable[str]) -> str:
    """Return names that recur in each layer once, as in `32 x mlp (up_proj, down_proj)`."""
    within_layer = (re.sub(r"\b\d+\b", "*", re.sub(r"^.*?\.\d+\.", "", name)) for name in names)
    groups = defaultdict(list)
    for name, count in Counter(within_layer).items():
        parent, _, own_name = name.rpartition(".")
        groups[f"{count} x {parent or 'layer'}"].append(own_name)
    return ", ".join(f"{group} ({', '.join(own_names)})" for group, own_names in groups.items())
