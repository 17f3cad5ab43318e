"""The optimizer and its schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import get_scheduler

from longctx.config import Recipe

MOMENTS = ("exp_avg", "exp_avg_sq")


def build_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if len(whole_shape(p)) > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in trainable if len(whole_shape(p)) <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if recipe.optim == "sgd":
        return torch.optim.SGD(groups, recipe.learning_rate)
    if recipe.optim == "adamw_torch_8bit":
        return _adamw_8bit(groups, recipe)
    fused = recipe.optim == "adamw_torch_fused" or None
    return torch.optim.AdamW(groups, recipe.learning_rate, (recipe.adam_beta1, recipe.adam_beta2), fused=fused)


def _adamw_8bit(groups: list[dict[str, Any]], recipe: Recipe) -> torch.optim.Optimizer:
    from torchao.optim import AdamW8bit

    betas = recipe.adam_beta1, recipe.adam_beta2
    optimizer = AdamW8bit(groups, recipe.learning_rate, betas, bf16_stochastic_round=True)
    for weight in (weight for group in groups for weight in group["params"]):  # now, for a checkpoint to fill
        moments = {moment: optimizer._new_buffer(weight.detach(), signed=moment == "exp_avg") for moment in MOMENTS}
        optimizer.state[weight] = {"step": torch.tensor(0.0), **moments}
    return optimizer


def whole_shape(parameter: nn.Parameter) -> list[int]:
    return list(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 leaves a parameter empty between uses


def schedule(recipe: Recipe, steps: int) -> Callable[[int], float]:
    """transformers' learning rate as a function of the steps done, so that there is no state to save."""
    warmup = math.ceil(recipe.warmup_steps * steps if recipe.warmup_steps < 1 else recipe.warmup_steps)
    (factor,) = get_scheduler(recipe.lr_scheduler_type, torch.optim.SGD([torch.empty(0)]), warmup, steps).lr_lambdas
    return lambda done: recipe.learning_rate * factor(done)


def create_moments(optimizer: torch.optim.Optimizer, weight: torch.Tensor, updates: int) -> None:
    """AdamW makes its state only in its first step."""
    step = torch.tensor(float(updates), device=weight.device if optimizer.defaults.get("fused") else "cpu")
    optimizer.state[weight] = {"step": step, **{moment: torch.zeros_like(weight) for moment in MOMENTS}}
