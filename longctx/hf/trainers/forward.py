"""A model's forward under sequence parallelism, as a trainer expects it: a whole batch in, and whole results out.

Each rank runs its shard through the layers and the head. Only the per-token results are gathered.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from longctx._compat.torch import map_tensors
from longctx._compat.trl import FUSED_HEAD_KEYWORD
from longctx.hf.batch.context import BATCH_KEYWORD
from longctx.hf.batch.masks import real_tokens
from longctx.hf.batch.sharding import SequenceParallel
from longctx.hf.describing import cache_of
from longctx.hf.implicit_state import swapped
from longctx.hf.model_info import ModelInfo
from longctx.hf.overrides import Forward, by_name
from longctx.hf.patch import options_of
from longctx.hf.wrappers import refuse_images
from longctx.parallel.groups import Group

_LONGEST_DOCUMENT = ("max_length_q", "max_length_k")  # which collators add for other kernels
_IMAGE_MARKERS = ("token_type_ids", "mm_token_type_ids")  # in a multimodal model, where they are all 0 on text


@contextlib.contextmanager
def sharding(models: Iterable[nn.Module], parallel: SequenceParallel) -> Iterator[None]:
    """Make these models shard what they are called with, for a while. All ranks must then call them alike.

    At other times they are ordinary patched models, which a callback may call on one rank alone.
    """
    with contextlib.ExitStack() as stack:
        for model in (ModelInfo.of(model).model for model in models):
            if options_of(model) is None:
                raise ValueError("the trainer's model is no longer patched; call patch_trainer again")
            forward = functools.partial(_sharded_forward, parallel, model, model.forward)
            stack.enter_context(swapped(vars(model), "forward", functools.wraps(model.forward)(forward)))
        yield


@torch.compiler.disable
def _sharded_forward(
    parallel: SequenceParallel, model: PreTrainedModel, stock: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    arguments = {name: value for name, value in by_name(model, args, kwargs).items() if value is not None}
    keeps_some_logits = isinstance(kept := arguments.get("logits_to_keep", 0), Tensor) or kept != 0
    if cache_of(arguments) is not None or (keeps_some_logits and not torch.is_grad_enabled()):
        return stock(*args, **kwargs)  # generate(), which each rank runs whole
    if keeps_some_logits:
        raise NotImplementedError("sequence parallelism takes no logits_to_keep; pass labels and return_log_probs=True")
    refuse_images(arguments)

    as_dict, items = arguments.pop("return_dict", model.config.return_dict), arguments.pop("num_items_in_batch", None)
    batch = _take_batch(model, arguments)
    group, inputs = parallel.groups.sequence, parallel.shard(batch)
    inputs[BATCH_KEYWORD].loss_weight = 1.0  # the trainer weights its micro-batches itself
    if items is not None and "shift_labels" in inputs:
        inputs["num_items_in_batch"] = items / group.size
    output = stock(**arguments | inputs | {"return_dict": True})

    real = real_tokens(batch.get("attention_mask"), batch["input_ids"])
    # From labels, TRL's head returns nothing for the last column.
    columns = slice(-1 if arguments.get(FUSED_HEAD_KEYWORD) and "shift_labels" not in batch else None)

    def whole(local: Tensor) -> Tensor:
        if local.shape[:2] != inputs["input_ids"].shape:
            return local
        values = parallel.gather(local, inputs)
        return _as_rows(values, real)[:, columns]

    for name, value in list(output.items()):
        output[name] = _group_mean(value, group) if name == "loss" else map_tensors(whole, value)
    return output if as_dict else output.to_tuple()


def _take_batch(model: PreTrainedModel, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Remove the tensors from a call's arguments, and return those that must be sharded."""
    is_multimodal = model.config.get_text_config() is not model.config
    for name in (*_LONGEST_DOCUMENT, *(_IMAGE_MARKERS if is_multimodal else ())):
        arguments.pop(name, None)
    return {name: arguments.pop(name) for name, value in list(arguments.items()) if isinstance(value, Tensor)}


def _as_rows(values: Tensor, real: Tensor) -> Tensor:
    """Return the values of a batch's real tokens as [batch, tokens, ...], with zeros at padding."""
    rows = values.new_zeros(*real.shape, *values.shape[1:])
    return rows.masked_scatter(real.view(*real.shape, *[1] * (values.ndim - 1)), values)


def _group_mean(loss: Tensor, group: Group) -> Tensor:
    """Return the mean of the group's losses. Its gradient is this rank's own, since the engine averages those."""
    total = loss.detach().clone()
    if group.size > 1:
        dist.all_reduce(total, group=group.handle)
    return loss + (total / group.size - loss.detach())
