"""The optimizer and its schedule."""

import math

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_scheduler

from longctx.config import Recipe


def build_optimizer(model: nn.Module, recipe: Recipe, steps: int) -> tuple[torch.optim.Optimizer, LRScheduler]:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    optimizer: torch.optim.Optimizer
    if recipe.optim == "sgd":
        optimizer = torch.optim.SGD(groups, recipe.learning_rate)
    else:
        optimizer = torch.optim.AdamW(groups, recipe.learning_rate, fused=recipe.optim == "adamw_torch_fused" or None)
    warmup = math.ceil(recipe.warmup_steps * steps if recipe.warmup_steps < 1 else recipe.warmup_steps)
    return optimizer, get_scheduler(recipe.lr_scheduler_type, optimizer, warmup, steps)
