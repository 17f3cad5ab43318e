"""The loss on held-out documents, as a whole and by position."""

import math
from typing import Any

import torch

from longctx.data.steps import Steps
from longctx.eval.scorer import Scorer

_BINS = 32


def held_out_loss(scorer: Scorer, steps: Steps) -> dict[str, Any]:
    """Return the mean loss over these steps' targets, and over each range of positions, as JSON."""
    mix = steps.mix
    width = math.ceil(mix.lengths.max() / _BINS)
    sums, total = torch.zeros(2, _BINS, dtype=torch.float64), 0.0
    for step in steps:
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
