"""The loss on held-out documents, as a whole and by position."""

import dataclasses
import math
from typing import Any

import torch

from longctx.config import Recipe
from longctx.data.mix import Mix
from longctx.data.steps import Steps
from longctx.eval.scorer import Scorer

_BINS = 32


def held_out_loss(scorer: Scorer, mix: Mix, recipe: Recipe) -> dict[str, Any]:
    """Return the mean loss over one pass through `mix`, and over each range of positions, as JSON."""
    once = dataclasses.replace(recipe, max_steps=None, num_train_epochs=1, streaming=False)
    width = math.ceil(mix.lengths.max() / _BINS)
    sums, total = torch.zeros(2, _BINS, dtype=torch.float64), 0.0
    for step in Steps(mix, once, scorer.data_rank, scorer.data_size):
        scores = scorer.score(step)
        total += scores.loss * step.targets
        losses = scores.losses.cpu().double()
        sums.index_add_(1, scores.positions.cpu() // width, torch.stack([losses, torch.ones_like(losses)]))
    targets = int(mix.targets.sum())
    return {
        "loss": total / targets,
        "target_tokens": targets,
        "loss_by_position": [
            {"start": number * width, "end": (number + 1) * width, "target_tokens": int(count), "loss": loss / count}
            for number, (loss, count) in enumerate(scorer.all_reduce(sums).T.tolist())
            if count
        ],
    }
