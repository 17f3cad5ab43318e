"""The loss function of a patched model, which applies the head a chunk of tokens at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from longctx._compat.deepspeed import is_zero3_parameter
from longctx.hf.implicit_state import swapped
from longctx.hf.layers.token_rows import HeadWithRowDeltas, row_deltas_of
from longctx.hf.loss.pending_logits import PendingLogits
from longctx.hf.loss.scores import TokenScores, score_tokens
from longctx.hf.overrides import is_plain_linear
from longctx_kernels.layers.cross_entropy import (
    LogitMap,
    head_cross_entropy,
    head_log_probs,
    linear_cross_entropy,
    linear_log_probs,
)
from longctx_kernels.runtime import say_once

_LINEAR_HEADS = (nn.Linear, HeadWithRowDeltas)


@dataclass
class ChunkedLoss:
    """Stands in for the model's `loss_function` during one pass, and keeps the per-token results that were wanted."""

    head: nn.Linear
    stock: Callable[..., Tensor]
    targets: Tensor
    items: Tensor | float
    wants_scores: bool
    wants_log_probs: bool
    scores: TokenScores | None = None
    log_probs: Tensor | None = None
    was_called: bool = False

    def __call__(self, logits: Tensor | PendingLogits, labels: Tensor, vocab_size: int, **kwargs: Any) -> Tensor:
        self.was_called = True
        if isinstance(logits, Tensor):
            kwargs |= {"shift_labels": self.targets, "num_items_in_batch": self.items}
            return self.stock(logits, labels, vocab_size, **kwargs)
        if logits.hidden.shape[:2] != self.targets.shape:
            raise ValueError("logits_to_keep cannot be combined with labels: the loss needs every position")
        hidden, targets = logits.hidden.flatten(0, 1), self.targets.flatten().to(logits.hidden.device)
        through_weights = functools.partial(self._through_weights, targets, logits.logit_map, vocab_size)

        if is_plain_linear(self.head, _LINEAR_HEADS):
            result = through_weights(hidden)
        elif _is_sharded_linear(self.head):
            # The engine gathers the weight for each call of the head, so all ranks must make exactly one.
            with swapped(vars(self.head), "forward", through_weights):
                result = self.head(hidden)
        else:
            result = self._through_calls(targets, logits.logit_map, vocab_size, hidden)

        total = result
        if self.wants_log_probs:
            self.log_probs = result.view(self.targets.shape).clone()  # FSDP2 warns of an output that is a view
            total = -self.log_probs.sum()
        return total / (self.items.to(total.device) if isinstance(self.items, Tensor) else self.items)

    def _through_weights(self, targets: Tensor, logit_map: LogitMap, vocab: int, hidden: Tensor) -> Tensor:
        """Return the summed loss, or the log-probabilities if those are wanted, from a linear head's weights."""
        if self.wants_scores:
            head = functools.partial(type(self.head).forward, self.head)
            return self._score(head, targets, logit_map, vocab, hidden)
        rows = row_deltas_of(self.head) if isinstance(self.head, HeadWithRowDeltas) else None
        compute = linear_log_probs if self.wants_log_probs else linear_cross_entropy
        return compute(hidden, self.head.weight, self.head.bias, targets, logit_map, rows)

    def _through_calls(self, targets: Tensor, logit_map: LogitMap, vocab: int, hidden: Tensor) -> Tensor:
        """Return the same for any other head, by calling it on each chunk."""
        if self.wants_scores:
            return self._score(self.head, targets, logit_map, vocab, hidden)
        say_once("the model's head has an adapter or hooks, so the loss recomputes its logits in the backward")
        compute = head_log_probs if self.wants_log_probs else head_cross_entropy
        return compute(hidden, self.head, vocab, targets, logit_map)

    def _score(
        self, head: Callable[[Tensor], Tensor], targets: Tensor, logit_map: LogitMap, vocab: int, hidden: Tensor
    ) -> Tensor:
        self.scores = score_tokens(hidden, targets, lambda rows: logit_map(head(rows).float()), vocab)
        return self.scores.losses.sum()


def _is_sharded_linear(head: nn.Module) -> bool:
    """Return whether `head` is a linear layer whose weight ZeRO-3 or FSDP2 gathers when it is called."""
    if isinstance(head, FSDPModule):  # which has given it a class of its own
        return type(head).forward in [kind.forward for kind in _LINEAR_HEADS]
    return type(head) in _LINEAR_HEADS and is_zero3_parameter(head.weight)
