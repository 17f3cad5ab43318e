"""Building a batch's `BatchContext` from the arguments of a patched model's forward."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from longctx.hf import implicit_state
from longctx.hf.activations import offloading_as_needed
from longctx.hf.batch.context import BATCH_KEYWORD, BatchContext, InputForm
from longctx.hf.batch.documents import Documents, check_cu_seq_lens
from longctx.hf.batch.masks import padding_of, real_tokens
from longctx.hf.layers.rope_tables import length_dependent_from, refuse_length_dependent_rope
from longctx.hf.mixers.finding import refuse_packing
from longctx.hf.state import PatchState
from longctx.memory.layer_plan import LayerPlan
from longctx_kernels.runtime import say_once


def describe_batch(state: PatchState, arguments: dict[str, Any]) -> BatchContext:
    """Return the context of a call that has inputs, or raise if the model cannot run that batch exactly.

    The outermost patched forward builds it. The decoder finds it among its arguments, unless a trainer calls the
    decoder directly.
    """
    inputs, cache, mask = inputs_of(arguments), cache_of(arguments), arguments.get("attention_mask")
    assert inputs is not None
    padding, given = padding_of(mask), arguments.get(BATCH_KEYWORD)
    form = InputForm(tuple(inputs.shape[:2]), padding is not None, cache is not None)
    if isinstance(given, BatchContext) and given.form == form:
        return given

    shard, positions = given.shard if isinstance(given, BatchContext) else given, arguments.get("position_ids")
    past = 0 if cache is None else cache.get_seq_length()
    real = real_tokens(mask, inputs, past if cache is not None else None)
    if shard is None:
        check_cu_seq_lens(arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k"))
        documents = Documents.find(real, positions, arguments.get("cu_seq_lens_q"))
        refuse_packing(state.mixers.crossing_document_edges, documents)
    else:
        _check_shardable(state, form)
        documents = Documents(real, ~real)  # the shard knows where they begin
    if positions is None:
        positions = _default_positions(documents, padding, past)

    rope_lengths = None
    if not state.rope_per_document:
        refuse_length_dependent_rope(state.info.config, documents, positions)
    elif not implicit_state.is_generating():
        rope_lengths = documents.lengths(positions) if shard is None else shard.document_lengths
    return BatchContext(
        documents,
        positions,
        form,
        shard,
        rope_lengths,
        _plan(state, real) if torch.is_grad_enabled() and cache is None else state.options.plan,
        fp8_attention=state.options.fp8_attention and cache is None,  # a whole cache would be rounded for each token
        fp8_linear=state.options.fp8_linear and cache is None,
        attention_backend=state.options.attention_backend,
    )


def inputs_of(arguments: dict[str, Any]) -> Tensor | None:
    return arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]


def cache_of(arguments: dict[str, Any]) -> Cache | None:
    """Return the KV cache among a call's arguments, under either name that transformers has given it."""
    return next((arguments[name] for name in ("past_key_values", "cache") if arguments.get(name) is not None), None)


def _check_shardable(state: PatchState, form: InputForm) -> None:
    if state.mixers.unshardable:
        raise NotImplementedError(f"sequence parallelism cannot run a model that has {state.mixers.unshardable}")
    if not state.rope_per_document and length_dependent_from(state.info.config) is not None:
        raise NotImplementedError("sequence parallelism cannot run length-dependent RoPE that layers compute")
    if form.has_cache or form.is_padded:
        raise NotImplementedError("a sharded batch takes no KV cache, and its attention_mask goes into `shard`")


def _plan(state: PatchState, real: Tensor) -> LayerPlan:
    """Return the run's plan, with as many layers offloaded as the user asks for or as this batch needs."""
    plan, offload, layers = state.options.plan, state.options.offload_activations, state.checkpointed_layers()
    if offload:
        return plan._replace(offloaded=len(layers))
    if offload is None and layers:
        plan = offloading_as_needed(state.info, plan, layers, real.numel(), real.device)
        if plan != state.options.plan:
            say_once("activations do not all fit on the GPU; some wait in pinned host memory")
    return plan


def _default_positions(documents: Documents, padding: Tensor | None, past: int | Tensor) -> Tensor:
    """Return positions as transformers counts them, but from each document's start and not from its row's."""
    if not past:
        return documents.positions()
    positions = past + torch.arange(documents.real.shape[1], device=documents.real.device)[None]
    if padding is not None:
        positions = (positions - padding.to(positions.device).bool().byte().argmax(1, keepdim=True)).clamp(min=0)
    return positions.where(documents.begins.cumsum(1) <= 1, documents.positions())
