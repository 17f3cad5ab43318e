"""Checkpointing that keeps each layer's input and its attention's results, so that attention runs once."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longctx.memory.layer_plan import LayerPlan
from longctx.memory.offload import OffloadedTensor
from longctx.memory.result_uses import ResultUses
from longctx.parallel.sequence import Call

Forward = Callable[..., Any]
# Makes a layer's run known to its attention and its MLP, while its forward or its recompute lasts.
Entering = Callable[["LayerRun"], contextlib.AbstractContextManager[None]]


class Checkpointer:
    """Stands in for transformers' checkpoint function during one forward pass through `layers` layers."""

    def __init__(self, plan: LayerPlan, layers: int, entering: Entering) -> None:
        self._plan, self._layers, self._entering, self._numbers = plan, layers, entering, itertools.count()
        self._previous: weakref.ref[LayerRun] | None = None

    def __call__(self, layer: Forward, hidden: Tensor, *others: Any) -> Any:
        number = next(self._numbers)
        if self._layers - self._plan.kept <= number < self._layers:
            return layer(hidden, *others)
        dicts = [value for value in getattr(layer, "keywords", {}).values() if isinstance(value, MutableMapping)]
        run = LayerRun(lambda hidden: layer(hidden, *others), dicts, self._plan, number, self._previous, self._entering)
        self._previous = weakref.ref(run)
        offloading = torch.autograd.graph.saved_tensors_hooks(run.keep, _fetch)
        with offloading if run.offload else contextlib.nullcontext():
            output = checkpoint(run, hidden, use_reentrant=False)
        if isinstance(output, BaseException):
            raise output
        for tensor in run.offloaded:
            tensor.leave_device()
        return output


class LayerRun:
    """One layer's forward, and what it keeps. It lives as long as the layer's part of the graph."""

    def __init__(
        self,
        layer: Forward,
        dicts: list[MutableMapping[object, object]],
        plan: LayerPlan,
        number: int,
        previous: weakref.ref[LayerRun] | None,
        entering: Entering,
    ) -> None:
        self._entering = entering
        self._dicts = dicts  # that the layer is given and may write to, as Gemma 4 shares K and V
        self._layer, self._previous, self._keeps_attention = layer, previous, number >= plan.recomputed
        self.offload, self.mlp_tiles = number < plan.offloaded, plan.mlp_tiles
        self.offloaded: list[OffloadedTensor] = []
        self._results: list[list[Tensor | OffloadedTensor]] = []
        self._replays: Iterator[list[Tensor | OffloadedTensor]] | None = None
        self._has_run = False
        self.results = ResultUses()

    def __call__(self, hidden: Tensor) -> Any:
        """Run the layer. The first call is the forward, and each later one recomputes it for a backward."""
        recomputing, self._has_run = self._has_run, True
        if recomputing:
            self._replays = iter(self._results)
            if self._previous and (next_in_backward := self._previous()):
                for tensor in next_in_backward.offloaded:
                    tensor.prefetch()
        entries = [(shared, dict(shared)) for shared in self._dicts if recomputing]
        try:
            with self._entering(self), self.results.watching(recomputing):
                return self._layer(hidden)
        except BaseException as error:
            if recomputing:
                raise
            return error  # raised through `checkpoint`, torch 2.11 would leave its autograd hooks installed
        finally:
            for shared, before in entries:  # a recomputed tensor left there would keep its whole graph alive
                shared.update(before)

    def attend(self, call: Call) -> tuple[Tensor, Tensor]:
        if not self._keeps_attention:
            return call.run()
        if self._replays is not None:
            return call.replay(*map(_fetch, next(self._replays)))
        results = call.run()
        self._results.append([self.keep(result) for result in results])
        return results

    def once(self, compute: Callable[[], Tensor]) -> Tensor:
        """Return a result that attention needs and that has no gradient. It is kept along with attention's own."""
        if not self._keeps_attention:
            return compute()
        if self._replays is not None:
            return _fetch(*next(self._replays))
        result = compute()
        self._results.append([self.keep(result)])
        return result

    def keep(self, tensor: Tensor) -> Tensor | OffloadedTensor:
        if not self.offload or tensor.numel() == 0:
            return tensor.detach()
        self.offloaded.append(OffloadedTensor(tensor))
        return self.offloaded[-1]


def _fetch(kept: Tensor | OffloadedTensor) -> Tensor:
    return kept.fetch() if isinstance(kept, OffloadedTensor) else kept
