"""All of the state that does not travel in arguments, each piece with the reason why it cannot.

- transformers hands keyword arguments to a layer's attention, but not to its MLP, its linear layers, its rotary
  embedding, its scans or its checkpoint function. Those find the batch in one context variable.
- Trainer overwrites each layer's checkpoint function, and a layer that checkpoints drops the KV cache that generate()
  needs. So each pass sets both again.
- A causal LM calls its own head and loss function, and takes neither as an argument. So they are swapped for a pass.
- Nothing in a model says for sure which of its layers mix tokens. So hooks watch a pass.
- Mamba hands its decoder no keywords, and a multimodal model hands it embeddings and not their ids. So the decoder can
  look up what the forwards around it were given.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from longctx._compat.transformers import CHECKPOINT_FUNCTION
from longctx.hf.batch.context import BatchContext
from longctx.hf.model_info import ModelInfo
from longctx.memory.layer_plan import LayerPlan
from longctx.memory.recompute import Checkpointer, LayerRun


@dataclass
class Observed:
    """What a pass has shown of its layers."""

    mixer_calls: int = 0
    layers_without_mixer: list[nn.Module] = field(default_factory=list)


class _Scope(NamedTuple):
    batch: BatchContext | None = None
    checkpointer: Checkpointer | None = None
    observed: Observed | None = None
    layer: LayerRun | None = None
    generating: bool = False
    outer_arguments: dict[str, Any] | None = None


_scope = ContextVar("longctx_scope", default=_Scope())  # noqa: B039 (it is a tuple)


def current_batch() -> BatchContext | None:
    """Return the batch that is running or being recomputed, or None outside a patched decoder."""
    return _scope.get().batch


def current_layer() -> LayerRun | None:
    """Return the checkpointed layer that is running or being recomputed, if there is one."""
    return _scope.get().layer


def is_generating() -> bool:
    return _scope.get().generating


def generating() -> contextlib.AbstractContextManager[None]:
    return _entering(generating=True)


def in_batch(batch: BatchContext | None) -> contextlib.AbstractContextManager[None]:
    return _entering(batch=batch)


def outer_arguments() -> dict[str, Any]:
    """Return the arguments of the forward around the decoder that last called `handing_down`, if one is running."""
    return _scope.get().outer_arguments or {}


def handing_down(arguments: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    return _entering(outer_arguments=arguments)


def note_mixer_call() -> None:
    if observed := _scope.get().observed:
        observed.mixer_calls += 1


def checkpoint_layer(layer: Callable[..., Any], *args: Any) -> Any:
    """Run a layer under this pass's plan, or under the default one if it is called outside its decoder."""
    return (_scope.get().checkpointer or Checkpointer(LayerPlan(), 1, _in_layer(None)))(layer, *args)


@contextlib.contextmanager
def decoder_pass(
    info: ModelInfo, batch: BatchContext, checkpointed: list[nn.Module], watched: list[nn.Module]
) -> Iterator[Observed]:
    """Set everything up for one pass of a decoder over `batch`, and yield what that pass shows."""
    observed = Observed()
    for layer in checkpointed:
        setattr(layer, CHECKPOINT_FUNCTION, checkpoint_layer)
    with contextlib.ExitStack() as stack:
        for module in () if checkpointed else (info.decoder, *info.layers):
            if module.training and getattr(module, "gradient_checkpointing", False):
                stack.enter_context(swapped(vars(module), "gradient_checkpointing", False))
        if batch.shard is not None or batch.documents.real.shape[1] > 1:  # hooks would slow every decoding step
            _watch(watched, observed, stack)
        checkpointer = Checkpointer(batch.plan, len(checkpointed), _in_layer(batch))
        stack.enter_context(_entering(batch=batch, checkpointer=checkpointer, observed=observed, layer=None))
        yield observed


@contextlib.contextmanager
def swapped(entries: dict[str, Any], name: str, value: object) -> Iterator[None]:
    """Give a dict's entry another value for a while."""
    former = entries.get(name)
    entries[name] = value
    try:
        yield
    finally:
        if former is None:
            del entries[name]
        else:
            entries[name] = former


@contextlib.contextmanager
def _entering(**changes: Any) -> Iterator[None]:
    token = _scope.set(_scope.get()._replace(**changes))
    try:
        yield
    finally:
        _scope.reset(token)


def _in_layer(batch: BatchContext | None) -> Callable[[LayerRun], contextlib.AbstractContextManager[None]]:
    """Return what enters a layer's scope. A recompute runs long after its pass, and on another thread."""
    return lambda layer: _entering(batch=batch, layer=layer)


def _watch(layers: list[nn.Module], observed: Observed, stack: contextlib.ExitStack) -> None:
    # Counting all calls would not do: layers may be skipped, repeat, or attend twice.
    calls_before: list[int] = []

    def enter(*_: object) -> None:
        calls_before.append(observed.mixer_calls)

    def leave(layer: nn.Module, *_: object) -> None:
        if calls_before.pop() == observed.mixer_calls:
            observed.layers_without_mixer.append(layer)

    for layer in layers:
        stack.enter_context(layer.register_forward_pre_hook(enter))
        stack.enter_context(layer.register_forward_hook(leave))
