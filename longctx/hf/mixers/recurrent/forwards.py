"""The forward of a recurrent mixer's module: on longctx's functions, or else on each document alone."""

import functools
from types import MethodType
from typing import Any

from torch import Tensor, nn

from longctx._compat.deepspeed import is_zero3_parameter
from longctx._compat.torch import is_in_backward, map_tensors, map_together
from longctx.hf import implicit_state
from longctx.hf.batch.context import BATCH_KEYWORD, BatchContext
from longctx.hf.batch.masks import MaskTensor
from longctx.hf.mixers.copied_forward import in_place_of, is_unwrapped
from longctx.hf.mixers.recurrent.replacing import with_longctx_functions, with_pytorch_functions
from longctx.hf.overrides import Forward, override, replacement_of
from longctx_kernels.runtime import say_once


def patch_mixer(module: nn.Module, is_known: bool) -> None:
    """Replace a mixer's forward. One that a fusion rule has replaced keeps that, with ours as its stock forward."""
    override(module, functools.partial(_forward, is_known, replacement_of(module)))


def use_pytorch_functions(model: nn.Module) -> None:
    """Make an unpatched model's mixers run transformers' PyTorch code, which is an oracle that works on a CPU."""
    for module in model.modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()):
            forward = with_pytorch_functions(type(module).forward)
            vars(module).update({"forward": MethodType(forward, module)} if forward else {})


def _forward(
    is_known: bool, fused: Forward | None, module: nn.Module, stock: Forward, *args: Any, **kwargs: Any
) -> Any:
    batch = kwargs.get(BATCH_KEYWORD) or implicit_state.current_batch()
    if batch is None and is_in_backward():
        raise NotImplementedError(
            f"another library is recomputing {type(module).__name__}, which then cannot know the batch's documents; "
            "turn its activation checkpointing off, since longctx does its own"
        )
    implicit_state.note_mixer_call()
    with implicit_state.in_batch(batch):
        replaced = with_longctx_functions(type(module).forward) if is_known else None
        if replaced is not None and (forward := in_place_of(stock, replaced.forward, module)):
            if fused is not None and is_unwrapped(stock, module):
                return fused(module, forward, *args, **kwargs)
            return forward(*args, **kwargs)
        if batch is not None and batch.recurrence is not None:
            return _on_each_document(batch, module, stock, args, kwargs)
        return stock(*args, **kwargs)


def _on_each_document(
    batch: BatchContext, module: nn.Module, stock: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a mixer's own code with a row for each document. Of its results, only those for each token are kept."""
    assert batch.recurrence is not None
    if any(map(is_zero3_parameter, module.parameters())):
        rows = batch.recurrence.rows_in_step  # ZeRO-3 gathers weights for each call, so all ranks must make as many
    elif batch.has_plain_rows:
        return stock(*args, **kwargs)
    else:
        rows = batch.recurrence.rows
    name, shape = type(module).__name__, batch.documents.real.shape
    say_once(f"{name} has no kernel here, so it runs its own code on each document, whole and on one rank")
    kwargs = {key: value for key, value in kwargs.items() if not key.startswith(("cu_seq_lens", "seq_idx"))}
    batches: dict[int, list[Tensor]] = {}

    def part(number: int, tensor: Tensor) -> Tensor:
        if isinstance(tensor, MaskTensor) or tensor.shape[:2] not in (shape, (1, shape[1])):
            return tensor
        if id(tensor) not in batches:
            batches[id(tensor)] = rows.split(tensor.expand(*shape, *tensor.shape[2:]).flatten(0, 1))
        return batches[id(tensor)][number]

    calls = [map_tensors(functools.partial(part, number), (args, kwargs)) for number in range(len(rows.shapes))]
    if not batches:
        raise NotImplementedError(f"this model cuts long rows into pieces for {name}, so they cannot be packed")

    def joined(*results: Tensor) -> Tensor | None:
        is_by_token = results[0].ndim > 2 and [result.shape[:2] for result in results] == rows.shapes
        return rows.join(results).unflatten(0, shape) if is_by_token else None

    return map_together(joined, [stock(*args, **kwargs) for args, kwargs in calls])
