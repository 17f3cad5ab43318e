"""DPO's loss and metrics, with the meanings that TRL gives them. Each tensor is [pairs, 2]: chosen, then rejected."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longctx.config import Recipe


class Answers(NamedTuple):
    """What one model makes of some pairs' answers."""

    log_probs: Tensor  # summed over each answer's targets
    lengths: Tensor  # the number of those


def dpo_loss(recipe: Recipe, log_probs: Tensor, reference: Answers, batch_lengths: Tensor) -> Tensor:
    """Return these pairs' share of a batch's loss. `batch_lengths` are those of all the batch's answers.

    A preference term is a mean over the batch's pairs, and the SFT term a mean over its chosen answers' tokens.
    """
    log_ratios, pairs = log_probs - reference.log_probs, len(batch_lengths)
    total = log_probs.new_zeros(())
    for name, weight in zip(recipe.loss_type, recipe.loss_weights or [1.0] * len(recipe.loss_type), strict=True):
        match name:
            case "sigmoid":
                term = -functional.logsigmoid(recipe.beta * _margin(log_ratios)).sum() / pairs
            case "ipo":  # of log-ratios per token, as its authors ran it
                term = (_margin(log_ratios / reference.lengths) - 1 / (2 * recipe.beta)).square().sum() / pairs
            case "sft":
                term = -log_probs[:, 0].sum() / batch_lengths[:, 0].sum()
        total = total + weight * term
    return total


def dpo_metrics(recipe: Recipe, log_probs: Tensor, reference: Answers) -> dict[str, float]:
    """Return the means over these pairs, under TRL's names."""
    rewards = recipe.beta * (log_probs - reference.log_probs)
    columns = {
        "rewards/chosen": rewards[:, 0],
        "rewards/rejected": rewards[:, 1],
        "rewards/margins": _margin(rewards),
        "rewards/accuracies": _margin(rewards) > 0,
        "logps/chosen": log_probs[:, 0],
        "logps/rejected": log_probs[:, 1],
        "logps/accuracies": _margin(log_probs) > 0,  # needs no reference, so it also says something before training
    }
    return {name: column.to(torch.float64).mean().item() for name, column in columns.items()}


def _margin(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]
