"""The forwards of an indexer and of its attention: their own code, with longctx's helpers in place of transformers'."""

import functools
import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from longctx.hf import implicit_state
from longctx.hf.batch.context import BATCH_KEYWORD, BatchContext
from longctx.hf.layers.probing import agrees, probing
from longctx.hf.layers.rope import finding_our_rope
from longctx.hf.mixers.copied_forward import in_place_of
from longctx.hf.mixers.indexed import cached
from longctx.hf.mixers.indexed.helpers import BUILD_MASK, GROUP_KEYS, LIST_KEYS, SELECT_GROUPS, SELECT_TOKENS
from longctx.hf.mixers.indexed.scores import Scores, TorchWithoutScores
from longctx.hf.overrides import Forward, by_name, copy_function, override, under_decorators
from longctx_kernels.layers import pointwise

_ROPE = "apply_rotary_pos_emb"
FEW_QUERIES = 16  # a decoding step's scores are small, and the stock code computes them without waiting for the device


def patch_indexed_attention(attention: nn.Module) -> None:
    """Replace the forward of an attention module that takes a selection, and of its indexer if it has its own."""
    with probing():
        forward = under_decorators(type(attention).forward, _without_mask)
    assert forward is not None
    override(attention, functools.partial(_run_instead, forward))
    if attention.indexer is not None:
        indexer = attention.get_submodule("indexer")
        with probing():
            fused = _fused_rope(inspect.unwrap(type(indexer).forward).__globals__.get(_ROPE))
        override(indexer, functools.partial(_indexer_forward, fused))


def _fused_rope(stock: Any) -> dict[str, Forward]:
    """Return the global that fuses an indexer's RoPE, if that takes one tensor and its tables by name, as Qwen4's."""
    x, (cos, sin) = torch.randn(2, 5, 3, 16), torch.randn(2, 2, 5, 8)
    expected = pointwise.rope_twin(x.transpose(1, 2), cos, sin).transpose(1, 2)
    is_known = agrees(lambda: stock(x, cos=cos, sin=sin, unsqueeze_dim=2), expected)
    return {_ROPE: functools.partial(_rope, stock)} if is_known else {}


def _rope(stock: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs.keys() != {"cos", "sin", "unsqueeze_dim"} or kwargs["unsqueeze_dim"] != 2:
        return stock(x, *args, **kwargs)
    return pointwise.rope(x.transpose(1, 2), kwargs["cos"].contiguous(), kwargs["sin"].contiguous()).transpose(1, 2)


def _without_mask(forward: FunctionType) -> Forward:
    """Return a copy of an attention forward that builds no N x N mask from its selection, and has RoPE fused."""
    names = (finding_our_rope(forward) or forward).__globals__
    return copy_function(forward, names | {BUILD_MASK: lambda *_, **__: None}, forward.__closure__)


def _indexer_forward(fused: dict[str, Forward], module: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Tensor:
    """Return the selection. It has no gradient, in transformers either, and a checkpointed layer keeps it."""
    arguments = by_name(module, args, kwargs)
    batch, hidden = arguments.get(BATCH_KEYWORD), arguments["hidden_states"]
    if batch is None or (batch.key_blocks is None and hidden.shape[1] <= FEW_QUERIES):
        return stock(**arguments)

    def select() -> Tensor:
        own: Any = inspect.unwrap(type(module).forward)
        names = own.__globals__ | fused | _Helpers(batch, own.__globals__).by_name()
        # The recompute skips this, so an adapter's dropout in it must not advance the layer's random numbers.
        with torch.no_grad(), torch.random.fork_rng([hidden.device] if hidden.is_cuda else []):
            return _run_instead(copy_function(own, names, own.__closure__), module, stock, **arguments)

    layer = implicit_state.current_layer()
    return select() if layer is None else layer.once(select)


def _run_instead(forward: Forward, module: nn.Module, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Run a copy of the class's forward, under the hook that a `device_map` may have put around it."""
    if (run := in_place_of(stock, forward, module)) is None:
        raise NotImplementedError(f"another library has replaced the forward of {type(module).__name__}")
    return run(*args, **kwargs)


class _Helpers:
    """longctx's versions of transformers' helpers, for one call of an indexer.

    They ignore the arguments by which transformers describes documents. With a cache, its own helpers lay the keys out.
    """

    def __init__(self, batch: BatchContext, stock: dict[str, Any]) -> None:
        self._blocks, self._stock = batch.key_blocks, stock
        self._dtype = torch.float32  # of the queries and keys, before the indexer widens them

    def by_name(self) -> dict[str, Any]:
        selecting = dict.fromkeys((SELECT_GROUPS, SELECT_TOKENS), self.select)
        return {"torch": TorchWithoutScores(), GROUP_KEYS: self.group_keys, LIST_KEYS: self.list_keys, **selecting}

    def group_keys(self, states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        self._dtype = states.dtype
        if self._blocks is None:
            return self._stock[GROUP_KEYS](states, *args, **kwargs)
        return self._blocks.fetch(states.flatten(0, 1)).unflatten(0, (1, -1, self._blocks.size)), None

    def list_keys(self, keys: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._dtype = keys.dtype
        if self._blocks is None:
            return self._stock[LIST_KEYS](keys, *args, **kwargs)
        return self._blocks.fetch(keys.flatten(0, 1))[None]

    def select(
        self, scores: Scores, counts: Tensor, /, budget: int, group_size: int = 1, include_tail: bool = True, **_: Any
    ) -> Tensor:
        if not isinstance(scores, Scores) or not scores.is_summed:
            raise NotImplementedError("longctx cannot run this model: its indexer does not sum its heads' scores")
        # Products of 16-bit numbers are exact in float32, so narrowing them again changes no score.
        kind = scores.q.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self._dtype
        q, k, weights = scores.q.to(dtype), scores.k.to(dtype), scores.weights
        if self._blocks is None:
            return cached.select(q, k, weights, counts, budget, group_size, include_tail)
        if group_size != self._blocks.size:
            raise NotImplementedError(f"this model's indexer groups {group_size} keys, and not index_group_size")
        weights = None if weights is None else weights.flatten(0, 1)
        best = self._blocks.select(q.flatten(0, 1), k[0], weights, budget // group_size, include_tail)
        return best.unflatten(0, q.shape[:2])
