"""The optimizer, its memory and its schedule."""

import math
from collections.abc import Callable

import torch
from torch import nn
from transformers import get_scheduler

from longctx._compat.torchao import new_moment
from longctx.config import Recipe
from longctx.errors import as_user_error

MOMENTS = ("exp_avg", "exp_avg_sq")


def build_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Return the recipe's optimizer over the weights that train. Only matrices decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if len(full_shape(parameter)) > 1]
    vectors = [parameter for parameter in trained if len(full_shape(parameter)) <= 1]
    groups = [
        {"params": parameters, "weight_decay": decay}
        for parameters, decay in ((matrices, recipe.weight_decay), (vectors, 0.0))
        if parameters
    ]
    settings = recipe.learning_rate, (recipe.adam_beta1, recipe.adam_beta2), recipe.adam_epsilon
    if recipe.optim == "sgd":
        return torch.optim.SGD(groups, recipe.learning_rate)
    if recipe.optim != "adamw_torch_8bit":
        return torch.optim.AdamW(groups, *settings, fused=recipe.optim == "adamw_torch_fused" or None)

    from torchao.optim import AdamW8bit

    optimizer = AdamW8bit(groups, *settings, bf16_stochastic_round=True)
    for weight in (*matrices, *vectors):  # now rather than in the first step, so that a checkpoint can fill them
        moments = {moment: new_moment(optimizer, weight, signed=moment == "exp_avg") for moment in MOMENTS}
        optimizer.state[weight] = {"step": torch.tensor(0.0), **moments}
    return optimizer


def create_moments(optimizer: torch.optim.Optimizer, weight: torch.Tensor, updates: int) -> None:
    """Give a weight zero moments for a checkpoint to fill. AdamW itself makes them only in its first step."""
    step = torch.tensor(float(updates), device=weight.device if optimizer.defaults.get("fused") else "cpu")
    optimizer.state[weight] = {"step": step, **{moment: torch.zeros_like(weight) for moment in MOMENTS}}


def moment_bytes(recipe: Recipe) -> float:
    """Return the bytes of optimizer state for each value that trains. 256 8-bit values share a float32 scale."""
    return {"sgd": 0.0, "adamw_torch_8bit": 2 + 8 / 256}.get(recipe.optim, 8.0)


def temporary_bytes(recipe: Recipe) -> int:
    """Return the bytes that a step briefly needs for each value. Unfused AdamW makes a temporary of each weight."""
    return 4 if recipe.optim == "adamw_torch" else 0


def full_shape(parameter: nn.Parameter) -> list[int]:
    """Return a parameter's shape before sharding. ZeRO-3 leaves it empty between uses."""
    return list(getattr(parameter, "ds_shape", parameter.shape))


def learning_rate_schedule(recipe: Recipe, steps: int) -> Callable[[int], float]:
    """Return transformers' learning rate as a function of the steps done, so that there is no state to save."""
    share = recipe.warmup_ratio or recipe.warmup_steps * (recipe.warmup_steps < 1)
    warmup = math.ceil(share * steps or recipe.warmup_steps)
    optimizer = torch.optim.SGD([torch.empty(0)], recipe.learning_rate)  # min_lr and lr_end are relative to its rate
    with as_user_error(f"lr_scheduler_type {recipe.lr_scheduler_type} does not take these settings"):
        (factor,) = get_scheduler(
            recipe.lr_scheduler_type, optimizer, warmup, steps, recipe.lr_scheduler_kwargs
        ).lr_lambdas
        factor(min(warmup, steps - 1))  # so that a division by zero shows before the first step
    return lambda done: recipe.learning_rate * factor(done)
