"""Checkpointing that keeps each layer's input and its attention's results, so that attention runs once."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longctx.hf.offload import Parked
from longctx.hf.overrides import Forward
from longctx_kernels.attention.api import AttentionCall


class Checkpointer:
    """Stands in for transformers' checkpoint function during one forward pass.

    The first `offloaded_layers` park what they keep on the host: the backward needs theirs last.
    """

    def __init__(self, offloaded_layers: int) -> None:
        self._to_offload = offloaded_layers
        self._previous: weakref.ref[_Kept] | None = None

    def __call__(self, layer: Forward, hidden: Tensor, *others: Any) -> Any:
        kept = _Kept(self._to_offload > 0, self._previous)
        self._to_offload, self._previous = self._to_offload - 1, weakref.ref(kept)
        parking = torch.autograd.graph.saved_tensors_hooks(kept.keep, _fetch)
        with parking if kept.offload else contextlib.nullcontext():
            output = checkpoint(
                lambda hidden: layer(hidden, *others),
                hidden,
                use_reentrant=False,
                context_fn=lambda: (_Pass(kept, replaying=False), _Pass(kept, replaying=True)),
            )
        for parked in kept.parked:
            parked.leave_device()
        return output


def run_once(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Run the call, unless a checkpointed layer is recomputing and already has its results."""
    current = _current_pass.get()
    return call.run() if current is None else current.attend(call)


class _Kept:
    """What one layer holds until its backward. It lives as long as the layer's part of the graph."""

    def __init__(self, offload: bool, previous: weakref.ref[_Kept] | None) -> None:
        self.offload, self.previous = offload, previous
        self.results: list[list[Tensor | Parked]] = []
        self.parked: list[Parked] = []

    def keep(self, tensor: Tensor) -> Tensor | Parked:
        if not self.offload or tensor.numel() == 0:
            return tensor.detach()
        self.parked.append(Parked(tensor))
        return self.parked[-1]


class _Pass:
    """The context of a layer's forward or of its recomputation, which `retain_graph` may enter again."""

    def __init__(self, kept: _Kept, replaying: bool) -> None:
        self._kept, self._replaying = kept, replaying

    def __enter__(self) -> None:
        self._token = _current_pass.set(self)
        self._results: Iterator[list[Tensor | Parked]] = iter(self._kept.results)
        if self._replaying and self._kept.previous and (next_in_backward := self._kept.previous()):
            for parked in next_in_backward.parked:
                parked.prefetch()

    def __exit__(self, *_: object) -> None:
        _current_pass.reset(self._token)

    def attend(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        if self._replaying:
            return call.replay(*map(_fetch, next(self._results)))
        results = call.run()
        self._kept.results.append([self._kept.keep(result) for result in results])
        return results


_current_pass: ContextVar[_Pass | None] = ContextVar("longctx_checkpoint_pass", default=None)


def _fetch(kept: Tensor | Parked) -> Tensor:
    return kept.fetch() if isinstance(kept, Parked) else kept
