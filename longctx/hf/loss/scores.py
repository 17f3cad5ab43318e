"""What evaluation wants of a forward pass: each token's loss, and whether it was the model's first choice."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels.layers.cross_entropy import IGNORE

_CHUNK_LOGITS = 2**26


class TokenScores:
    """Given to a patched model as `longctx_scores`, which fills it. One entry for each target."""

    places: Tensor  # of the predicting tokens, in the flattened batch
    losses: Tensor
    missed: Tensor

    def record(self, hidden: Tensor, targets: Tensor, logits_of: Callable[[Tensor], Tensor], vocab: int) -> Tensor:
        """Record each target's loss and whether it was missed, and return the summed loss."""
        self.places = (targets != IGNORE).nonzero()[:, 0]
        losses, missed = [], []
        for places in self.places.split(max(_CHUNK_LOGITS // vocab, 1)):
            logits = logits_of(hidden[places])
            losses.append(functional.cross_entropy(logits, targets[places], reduction="none"))
            missed.append(logits.argmax(1) != targets[places])
        self.losses, self.missed = torch.cat(losses), torch.cat(missed)
        return self.losses.sum()
