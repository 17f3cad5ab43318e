"""Each target's log-probability, and whether it was the model's first choice, computed a chunk at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels.layers.cross_entropy import IGNORE

_CHUNK_LOGITS = 2**26


class TokenScores(NamedTuple):
    """What a patched model returns as `token_scores` if `return_token_scores` is set. One entry for each target."""

    places: Tensor  # of the predicting tokens, in the flattened batch
    losses: Tensor  # negative log-probabilities
    missed: Tensor


def score_tokens(hidden: Tensor, targets: Tensor, logits_of: Callable[[Tensor], Tensor], vocab: int) -> TokenScores:
    places = (targets != IGNORE).nonzero()[:, 0]
    losses, missed = [], []
    for some in places.split(max(_CHUNK_LOGITS // vocab, 1)):
        logits = logits_of(hidden[some])
        losses.append(functional.cross_entropy(logits, targets[some], reduction="none"))
        missed.append(logits.argmax(1) != targets[some])
    return TokenScores(places, torch.cat(losses), torch.cat(missed))
