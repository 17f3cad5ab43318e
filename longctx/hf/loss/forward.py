"""The forward of a patched causal LM: the model's own, with its head and loss replaced by a chunked pair.

The model's own code still adds whatever else it has, such as a router's loss.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from longctx._compat.torch import child_slots
from longctx._compat.transformers import LOSS_FUNCTION
from longctx.hf.batch.context import BATCH_KEYWORD, BatchContext
from longctx.hf.describing import describe_batch, inputs_of
from longctx.hf.implicit_state import swapped
from longctx.hf.layers.token_rows import HeadWithRowDeltas, row_deltas_of
from longctx.hf.loss.pending_logits import PendingLogits, PlaceholderHead, refuse_chunking
from longctx.hf.loss.scores import TokenScores, score_tokens
from longctx.hf.overrides import Forward, by_name, is_plain_linear
from longctx.hf.state import PatchState
from longctx.hf.wrappers import refuse_images
from longctx_kernels.layers.cross_entropy import IGNORE, head_cross_entropy, linear_cross_entropy
from longctx_kernels.runtime import say_once

_LINEAR_HEADS = (nn.Linear, HeadWithRowDeltas)


@torch.compiler.disable
def causal_lm_forward(
    state: PatchState,
    model: PreTrainedModel,
    stock: Forward,
    *args: Any,
    return_logits: bool = False,
    return_token_scores: bool = False,
    **kwargs: Any,
) -> Any:
    """Run the model. Given labels, it returns no logits unless `return_logits`, and `TokenScores` if asked."""
    arguments = by_name(model, args, kwargs)
    refuse_images(arguments)
    labels, shift_labels = arguments.pop("labels", None), arguments.pop("shift_labels", None)
    items = arguments.pop("num_items_in_batch", None)
    if labels is None and shift_labels is None:
        return stock(**arguments)
    if inputs_of(arguments) is None:
        raise ValueError("labels were given without input_ids or inputs_embeds")

    batch = describe_batch(state, arguments)
    targets = _targets(batch, labels, shift_labels, arguments.get("input_ids"))
    if items is None:
        items = (targets != IGNORE).sum().clamp(min=1)
    elif shift_labels is None and (labels[:, 1:] != IGNORE).sum().item() > (targets != IGNORE).sum():
        say_once(
            "labels on padding or at a document's start are no targets; if num_items_in_batch counts them, "
            "as Trainer's does, the loss is too small by their share. Set those labels to -100"
        )
    as_dict = model.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    use_cache = bool(arguments.get("use_cache"))
    arguments |= {"labels": targets, "return_dict": True, "use_cache": use_cache, BATCH_KEYWORD: batch}
    loss = _ChunkedLoss(state.info.head, model.loss_function, targets, items, return_token_scores)
    with contextlib.ExitStack() as stack:
        stack.enter_context(swapped(vars(model), LOSS_FUNCTION, loss))
        if not return_logits:
            if loss.stock is not ForCausalLMLoss:
                refuse_chunking("has a loss_function of its own")
            stack.enter_context(swapped(*_slot_of(loss.head, model), PlaceholderHead(loss.head)))
        output = stock(**arguments)

    if not loss.was_called:
        raise NotImplementedError(f"{type(model).__name__} does not use transformers' loss_function")
    if batch.shard is not None:
        output.loss = output.loss * batch.shard.loss_weight
    if not return_logits:
        output = type(output)(**{name: value for name, value in output.items() if name != "logits"})
    if return_token_scores:
        output["token_scores"] = loss.scores
    return output if as_dict else output.to_tuple()


def _targets(batch: BatchContext, labels: Tensor | None, shifted: Tensor | None, input_ids: Tensor | None) -> Tensor:
    if batch.shard is not None and labels is not None:  # a shard's neighbours need not be neighbours in their document
        raise ValueError("labels must be in the batch before it is sharded")
    targets = batch.documents.targets_from(labels, shifted, input_ids) if batch.shard is None else shifted
    assert targets is not None
    return targets


@dataclass
class _ChunkedLoss:
    """Stands in for the model's `loss_function`."""

    head: nn.Linear
    stock: Callable[..., Tensor]
    targets: Tensor
    items: Tensor | int
    wants_scores: bool
    scores: TokenScores | None = None
    was_called: bool = False

    def __call__(self, logits: Tensor | PendingLogits, labels: Tensor, vocab_size: int, **kwargs: Any) -> Tensor:
        self.was_called = True
        if isinstance(logits, Tensor):
            kwargs |= {"shift_labels": self.targets, "num_items_in_batch": self.items}
            return self.stock(logits, labels, vocab_size, **kwargs)
        if logits.hidden.shape[:2] != self.targets.shape:
            raise ValueError("logits_to_keep cannot be combined with labels: the loss needs every position")
        hidden, targets = logits.hidden.flatten(0, 1), self.targets.flatten().to(logits.hidden.device)
        logit_map = logits.logit_map

        def scored(hidden: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
            self.scores = score_tokens(hidden, targets, lambda rows: logit_map(head(rows).float()), vocab_size)
            return self.scores.losses.sum()

        def fused(hidden: Tensor) -> Tensor:
            if self.wants_scores:
                return scored(hidden, functools.partial(type(self.head).forward, self.head))
            rows = row_deltas_of(self.head) if isinstance(self.head, HeadWithRowDeltas) else None
            return linear_cross_entropy(hidden, self.head.weight, self.head.bias, targets, logit_map, rows)

        if is_plain_linear(self.head, _LINEAR_HEADS):
            total = fused(hidden)
        elif type(self.head) in _LINEAR_HEADS and hasattr(self.head.weight, "ds_id"):
            # ZeRO-3 gathers the weight for each call of the head, so all ranks must make exactly one.
            with swapped(vars(self.head), "forward", fused):
                total = self.head(hidden)
        elif self.wants_scores:
            total = scored(hidden, self.head)
        else:
            say_once("the model's head has an adapter or hooks, so the loss recomputes its logits in the backward")
            total = head_cross_entropy(hidden, self.head, vocab_size, targets, logit_map)
        return total / (self.items.to(total.device) if isinstance(self.items, Tensor) else self.items)


def _slot_of(child: nn.Module, model: nn.Module) -> tuple[dict[str, Any], str]:
    """Return the dict that holds `child` among its siblings, and its name there."""
    slots = (child_slots(parent) for parent in model.modules())
    return next((siblings, name) for siblings in slots for name, module in siblings.items() if module is child)
