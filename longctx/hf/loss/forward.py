"""The forward of a patched causal LM: the model's own, with its head and loss replaced by a chunked pair.

The model's own code still adds whatever else it has, such as a router's loss.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from longctx._compat.torch import child_slots
from longctx._compat.transformers import LOSS_FUNCTION
from longctx._compat.trl import FUSED_HEAD_KEYWORD
from longctx.hf.batch.context import BATCH_KEYWORD, BatchContext
from longctx.hf.describing import describe_batch, inputs_of
from longctx.hf.implicit_state import swapped
from longctx.hf.loss.chunked import ChunkedLoss
from longctx.hf.loss.labels import check_num_items
from longctx.hf.loss.pending_logits import PlaceholderHead, refuse_chunking
from longctx.hf.overrides import Forward, by_name
from longctx.hf.state import PatchState
from longctx.hf.wrappers import refuse_images
from longctx_kernels.layers.cross_entropy import IGNORE


@torch.compiler.disable
def causal_lm_forward(
    state: PatchState,
    model: PreTrainedModel,
    stock: Forward,
    /,
    *args: Any,
    return_logits: bool = False,
    return_token_scores: bool = False,
    return_log_probs: bool = False,
    **kwargs: Any,
) -> Any:
    """Run the model. Given labels, it returns no logits unless `return_logits`.

    `return_log_probs` adds `log_probs` to the output: at each token, the log-probability of the target that it
    predicts, or 0 if it has none. They have a gradient. `return_token_scores` adds `token_scores`, for evaluation.
    """
    arguments = by_name(model, args, kwargs)
    refuse_images(arguments)
    if arguments.get(FUSED_HEAD_KEYWORD):  # TRL's head, added before `patch`. It calls the decoder, and is chunked too.
        return stock(**arguments)
    labels, shift_labels = arguments.pop("labels", None), arguments.pop("shift_labels", None)
    items = arguments.pop("num_items_in_batch", None)
    if labels is None and shift_labels is None:
        if return_log_probs:
            raise ValueError("return_log_probs needs labels or shift_labels")
        return stock(**arguments)
    if return_log_probs and (return_logits or return_token_scores):
        raise ValueError("return_log_probs cannot be combined with return_logits or return_token_scores")
    if inputs_of(arguments) is None:
        raise ValueError("labels were given without input_ids or inputs_embeds")

    batch = describe_batch(state, arguments)
    targets = _targets(batch, labels, shift_labels, arguments.get("input_ids"))
    if items is None:
        items = (targets != IGNORE).sum().clamp(min=1)
    elif batch.shard is None:
        check_num_items(labels, shift_labels, targets)
    as_dict = model.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    use_cache = bool(arguments.get("use_cache"))
    arguments |= {"labels": targets, "return_dict": True, "use_cache": use_cache, BATCH_KEYWORD: batch}
    loss = ChunkedLoss(state.info.head, model.loss_function, targets, items, return_token_scores, return_log_probs)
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
    if return_log_probs:
        output["log_probs"] = loss.log_probs
    return output if as_dict else output.to_tuple()


def _targets(batch: BatchContext, labels: Tensor | None, shifted: Tensor | None, input_ids: Tensor | None) -> Tensor:
    if batch.shard is not None and labels is not None:  # a shard's neighbours need not be neighbours in their document
        raise ValueError("labels must be in the batch before it is sharded")
    targets = batch.documents.targets_from(labels, shifted, input_ids) if batch.shard is None else shifted
    assert targets is not None
    return targets


def _slot_of(child: nn.Module, model: nn.Module) -> tuple[dict[str, Any], str]:
    """Return the dict that holds `child` among its siblings, and its name there."""
    slots = (child_slots(parent) for parent in model.modules())
    return next((siblings, name) for siblings in slots for name, module in siblings.items() if module is child)
