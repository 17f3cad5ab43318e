"""Building a batch's `BatchContext` from the arguments of a patched model's forward."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from longctx.hf import implicit_state
from longctx.hf.batch.context import BATCH_KEYWORD, BatchContext, InputForm
from longctx.hf.batch.documents import Documents, check_cu_seq_lens
from longctx.hf.batch.masks import padding_of, real_tokens
from longctx.hf.layers.rope_tables import length_dependent_from, refuse_length_dependent_rope
from longctx.hf.mixers.finding import CACHE_NAMES, refuse_packing
from longctx.hf.state import PatchState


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
    past = cache.get_seq_length() if cache is not None and state.mixers.has_attention else 0
    real = real_tokens(mask, inputs, past if cache is not None and state.mixers.has_attention else None)
    if shard is None:
        check_cu_seq_lens(arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k"))
        documents = Documents.find(real, positions, arguments.get("cu_seq_lens_q"), arguments.get("seq_idx"))
        documents = documents.branching(arguments.get("branch_starts"), positions)
        refuse_packing(state.mixers.out_of_reach, documents)
        if cache is not None and state.mixers.recurrent and real.shape[1] > 1:
            refuse_packing("one recurrent state for each row in its cache", documents, "pass no cache")
        if cache is not None and state.mixers.index_block_size is not None and real.shape[1] > 1:
            refuse_packing("an indexer whose cache holds one document in each row", documents, "pass no cache")
    else:
        _check_shardable(state, form)
        documents = Documents.of_shard(real)
    if (documents if shard is None else shard.documents).forks is not None:
        _check_branchable(state, form, positions if shard is None else shard.position_ids)
    if positions is None:
        positions = _default_positions(documents, padding, past)

    rope_lengths = None
    if not state.rope_per_document:
        refuse_length_dependent_rope(state.info.config, documents, positions)
    elif not implicit_state.is_generating():
        if shard is None:
            rope_lengths = documents.lengths(positions)
        else:
            rope_lengths = shard.local_part(shard.documents.lengths(shard.position_ids))
    return BatchContext(
        documents,
        positions,
        form,
        shard,
        rope_lengths,
        state.options.plan,
        fp8_attention=state.options.fp8_attention and cache is None,  # a whole cache would be rounded for each token
        fp8_linear=state.options.fp8_linear and cache is None,
        attention_backend=state.options.attention_backend,
    )


def inputs_of(arguments: dict[str, Any]) -> Tensor | None:
    return arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]


def cache_of(arguments: dict[str, Any]) -> Cache | None:
    """Return the cache among a call's arguments, under any name that transformers has given it."""
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def _check_shardable(state: PatchState, form: InputForm) -> None:
    if state.mixers.out_of_reach:
        raise NotImplementedError(f"sequence parallelism cannot run a model that has {state.mixers.out_of_reach}")
    if not state.rope_per_document and length_dependent_from(state.info.config) is not None:
        raise NotImplementedError("sequence parallelism cannot run length-dependent RoPE that layers compute")
    if form.has_cache or form.is_padded:
        raise NotImplementedError("a sharded batch takes no KV cache, and its attention_mask goes into `shard`")


def _check_branchable(state: PatchState, form: InputForm, positions: Tensor | None) -> None:
    if form.has_cache:
        raise NotImplementedError("a batch with branch_starts takes no cache")
    limit = length_dependent_from(state.info.config)
    if limit is not None and positions is not None and positions.max() >= limit:
        raise NotImplementedError(
            f"this model's RoPE (longrope or dynamic) follows a document's length beyond {limit} tokens, "
            "so a trunk cannot serve its branches; pass whole documents, and no branch_starts"
        )


def _default_positions(documents: Documents, padding: Tensor | None, past: int | Tensor) -> Tensor:
    """Return positions as transformers counts them, but from each document's start and not from its row's."""
    if not past:
        return documents.positions()
    positions = past + torch.arange(documents.real.shape[1], device=documents.real.device)[None]
    if padding is not None:
        positions = (positions - padding.to(positions.device).bool().byte().argmax(1, keepdim=True)).clamp(min=0)
    return positions.where(documents.begins.cumsum(1) <= 1, documents.positions())
