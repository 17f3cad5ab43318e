"""The forward of a patched causal LM: the model's own, with its head and loss replaced by a chunked pair.

The model is handed placeholder logits that record what it does to them, so its scaling, softcap and router loss
are kept without knowing which model it is.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from longctx.hf.batch.documents import Documents
from longctx.hf.batch.masks import real_tokens
from longctx.hf.decoder import output_head
from longctx.hf.layers.token_rows import HeadWithRowDeltas, row_deltas_of
from longctx.hf.loss.scores import TokenScores
from longctx.hf.overrides import Forward, by_name, is_plain_linear
from longctx_kernels.layers.cross_entropy import IGNORE, LogitMap, head_cross_entropy, linear_cross_entropy
from longctx_kernels.runtime import say_once

_LINEAR_HEADS = (nn.Linear, HeadWithRowDeltas)
_NOT_TEXT = ("pixel_values", "image_embeds", "image_features", "input_features", "mm_encoder_outputs")


def refuse_images(model: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Run a multimodal wrapper's forward, unless it is given anything but text."""
    arguments = by_name(model, args, kwargs)
    for name, value in arguments.items():
        if name.startswith(_NOT_TEXT) and value is not None and not (isinstance(value, dict) and not value):
            raise NotImplementedError(f"longctx patches text only, and was given images or audio ({name})")
    return stock(**arguments)


def text_only_forward(model: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """The forward of the module that joins a wrapper's towers to its decoder."""
    # In training, some insist on being told which tokens are images. Their submodules keep their own mode.
    with _swapped(vars(model), "training", False):
        return refuse_images(model, stock, *args, **kwargs)


@torch.compiler.disable
def causal_lm_forward(model: Any, stock: Forward, *args: Any, return_logits: bool = False, **kwargs: Any) -> Any:
    arguments = by_name(model, args, kwargs)
    labels, shift_labels = arguments.pop("labels", None), arguments.pop("shift_labels", None)
    items, scores = arguments.pop("num_items_in_batch", None), arguments.pop("longctx_scores", None)
    if labels is None and shift_labels is None:
        return refuse_images(model, stock, **arguments)

    targets = _targets(labels, shift_labels, arguments)
    if items is None:
        items = (targets != IGNORE).sum().clamp(min=1)
    elif (
        labels is not None
        and shift_labels is None
        and (labels[:, 1:] != IGNORE).sum().item() > (targets != IGNORE).sum()
    ):
        say_once(
            "labels on padding or at a document's start are no targets; if num_items_in_batch counts them, "
            "as Trainer's does, the loss is too small by their share. Set those labels to -100"
        )
    as_dict = model.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    arguments |= {"labels": targets, "return_dict": True, "use_cache": bool(arguments.get("use_cache"))}
    loss = _Loss(output_head(model), model.loss_function, targets, items, scores)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_swapped(vars(model), "_loss_function", loss))
        if not return_logits:
            if loss.stock is not ForCausalLMLoss:
                _refuse("has a loss_function of its own")
            siblings, name = _place_of(loss.head, model)
            stack.enter_context(_swapped(siblings, name, _PlaceholderHead(loss.head)))
        output = refuse_images(model, stock, **arguments)
    if not loss.was_called:
        raise NotImplementedError(f"{type(model).__name__} does not use transformers' loss_function")
    if shard := arguments.get("longctx_shard"):
        output.loss = output.loss * shard.loss_weight
    if not return_logits:
        output = type(output)(**{name: value for name, value in output.items() if name != "logits"})
    return output if as_dict else output.to_tuple()


def _targets(labels: Tensor | None, shift_labels: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    input_ids = arguments.get("input_ids")
    inputs = arguments.get("inputs_embeds") if input_ids is None else input_ids
    if inputs is None:
        raise ValueError("labels were given without input_ids or inputs_embeds")
    if "longctx_shard" in arguments:  # a shard's neighbouring tokens need not be neighbours in their document
        if labels is not None or shift_labels is None:
            raise ValueError("labels must be in the batch before it is sharded")
        return shift_labels
    real = real_tokens(arguments.get("attention_mask"), inputs)
    documents = Documents.find(real, arguments.get("position_ids"), arguments.get("cu_seq_lens_q"))
    targets = documents.targets_from(labels, shift_labels, input_ids)
    assert targets is not None
    return targets


@dataclass
class _Loss:
    """Stands in for the model's `loss_function`."""

    head: Any
    stock: Callable[..., Tensor]
    targets: Tensor
    items: Tensor | int
    scores: TokenScores | None
    was_called: bool = False

    def __call__(self, logits: Tensor | _PendingLogits, labels: Tensor, vocab_size: int, **kwargs: Any) -> Tensor:
        self.was_called = True
        if isinstance(logits, Tensor):
            kwargs |= {"shift_labels": self.targets, "num_items_in_batch": self.items}
            return self.stock(logits, labels, vocab_size, **kwargs)
        if logits.hidden.shape[:2] != self.targets.shape:
            raise ValueError("logits_to_keep cannot be combined with labels: the loss needs every position")
        hidden, targets = logits.hidden.flatten(0, 1), self.targets.flatten().to(logits.hidden.device)
        logit_map = logits.logit_map

        def scored(scores: TokenScores, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
            return scores.record(hidden, targets, lambda rows: logit_map(head(rows).float()), vocab_size)

        def fused(hidden: Tensor) -> Tensor:
            if self.scores is not None:
                return scored(self.scores, hidden, functools.partial(type(self.head).forward, self.head))
            rows = row_deltas_of(self.head) if isinstance(self.head, HeadWithRowDeltas) else None
            return linear_cross_entropy(hidden, self.head.weight, self.head.bias, targets, logit_map, rows)

        if is_plain_linear(self.head, _LINEAR_HEADS):
            total = fused(hidden)
        elif type(self.head) in _LINEAR_HEADS and hasattr(self.head.weight, "ds_id"):
            # ZeRO-3 gathers the weight for each call of the head, so all ranks must make exactly one.
            with _swapped(vars(self.head), "forward", fused):
                total = self.head(hidden)
        elif self.scores is not None:
            total = scored(self.scores, hidden, self.head)
        else:
            say_once("the model's head has an adapter or hooks, so the loss recomputes its logits in the backward")
            total = head_cross_entropy(hidden, self.head, vocab_size, targets, logit_map)
        return total / (self.items.to(total.device) if isinstance(self.items, Tensor) else self.items)


@dataclass(frozen=True)
class _PendingLogits:
    """Logits that are not computed: the head's input, and what the model has done to its output so far."""

    hidden: Tensor
    logit_map: LogitMap

    def __mul__(self, factor: float) -> _PendingLogits:
        if not isinstance(factor, int | float):
            _refuse("multiplies its logits by a tensor")
        scale, softcap = self.logit_map
        scaled = LogitMap(scale * factor) if softcap is None else LogitMap(scale, softcap * factor)
        return replace(self, logit_map=scaled)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> _PendingLogits:
        return self * (1 / divisor)

    def tanh(self) -> _PendingLogits:
        if self.logit_map.softcap is not None:
            _refuse("caps its logits twice")
        return replace(self, logit_map=LogitMap(self.logit_map.scale, 1.0))

    def float(self) -> _PendingLogits:
        return self

    contiguous = float

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> _PendingLogits:
        return args[0].tanh() if func is torch.tanh else _refuse(f"applies {func.__name__} to its logits")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"uses its logits' {name}")

    def _refuse_operator(self, *_: Any) -> NoReturn:
        _refuse("slices or shifts its logits")

    __getitem__ = __setitem__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse_operator


class _PlaceholderHead(nn.Module):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        vars(self)["head"] = head

    def forward(self, hidden: Tensor) -> _PendingLogits:
        return _PendingLogits(hidden, LogitMap())

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["head"], name)


def _place_of(child: nn.Module, model: nn.Module) -> tuple[dict[str, Any], str]:
    for parent in model.modules():
        for name, module in parent._modules.items():
            if module is child:
                return parent._modules, name
    raise AssertionError("get_output_embeddings() is not among the model's modules")


@contextlib.contextmanager
def _swapped(entries: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    former = entries.get(name)
    entries[name] = value
    try:
        yield
    finally:
        if former is None:
            del entries[name]
        else:
            entries[name] = former


def _refuse(what_the_model_does: str) -> NoReturn:
    raise NotImplementedError(
        f"longctx cannot compute the loss in chunks: this model {what_the_model_does}; "
        "return_logits=True computes it from the whole logits"
    )
