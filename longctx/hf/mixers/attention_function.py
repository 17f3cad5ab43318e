"""The function registered with transformers' AttentionInterface."""

from typing import Any

import torch
from torch import Tensor, nn

from longctx.hf import implicit_state
from longctx.hf.batch.cached_layout import CachedLayout
from longctx.hf.batch.context import BatchContext
from longctx.hf.batch.documents import Documents, check_cu_seq_lens, text_positions
from longctx.hf.batch.layout import query_slots, real_keys_of
from longctx.hf.batch.masks import ARBITRARY_MASK, NOT_CAUSAL, CausalMask, MaskTensor
from longctx.hf.batch.ordered.branches import Run
from longctx.hf.layers.rope_tables import refuse_length_dependent_rope, rope_parameter_sets
from longctx.hf.mixers import temperature
from longctx.hf.mixers.finding import other_mixers_in_config, refuse_packing
from longctx.hf.mixers.indexed import cached
from longctx.parallel.sequence import Call
from longctx_kernels.attention.api import AttentionCall, add_sinks
from longctx_kernels.attention.contract import Options
from longctx_kernels.runtime import wants_gradient

NAME = "longctx"

# Models hand attention every keyword that they were called with. These have no bearing on it.
_NOT_FOR_ATTENTION = {
    "cache_position", "labels", "logits_to_keep", "max_length_k", "max_length_q", "num_items_in_batch",
    "output_hidden_states", "output_router_logits", "return_dict", "seq_idx", "shift_labels", "skip_logits",
    "token_type_ids", "mm_token_type_ids", "use_cache",
}  # fmt: skip


@torch.compiler.disable
def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,
    is_causal: bool | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    longctx_batch: BatchContext | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Take [batch, heads, tokens, dim], and return [batch, tokens, heads, dim] and no weights."""
    _refuse_unknown(others)
    if indices is not None and (longctx_batch is None or attention_mask is not None or sliding_window):
        raise NotImplementedError("longctx takes attention's selected keys (indices) only after longctx.patch(model)")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise NotImplementedError(NOT_CAUSAL)
    if isinstance(attention_mask, MaskTensor):
        mask = attention_mask.mask
    elif attention_mask is None:
        mask = CausalMask(None, 0, key.shape[2] - query.shape[2], sliding_window)
    else:
        raise NotImplementedError(ARBITRARY_MASK)
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (t.to(torch.get_autocast_dtype(query.device.type)) for t in (query, key, value))
    if (batch := longctx_batch) is None:
        batch = _describe_unpatched(module, mask, query, key, position_ids, cu_seq_lens_q, cu_seq_lens_k)
    else:
        implicit_state.note_mixer_call()
    options = Options(
        scale=scaling, softcap=softcap, fp8=batch.fp8_attention, dropout=dropout, backend=batch.attention_backend
    )
    if temperature.is_taken_over(module):
        query = temperature.scaled(module, query, batch.query_offsets(mask))
    if indices is not None and batch.key_blocks is None:
        return cached.attend(query, key, value, indices, options, s_aux), None
    if indices is not None or batch.has_branches or batch.shard is not None:
        q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (query, key, value))
        if indices is not None and batch.key_blocks is not None:
            out = batch.key_blocks.attend((q, k, v), indices.flatten(0, 1), options, s_aux, _run_as_part(batch))
        elif batch.shard is None or batch.has_branches:
            out = _attend_with_branches(batch, (q, k, v), mask, options, s_aux)
        else:
            spans = batch.shard.spans(mask.window, mask.chunk)
            out = batch.shard.sequence.attend((q, k, v), spans, options, sinks=s_aux, run=_run_once)
        return out.unflatten(0, (len(query), -1)), None

    decodes = key.shape[2] > query.shape[2] and not (dropout or options.fp8 or wants_gradient(query, key, value))
    layout = batch.layout(mask, query, key, decodes)
    if isinstance(layout, CachedLayout):
        return layout.attend(query, key, value, options, s_aux), None
    q, k, v = layout.flatten(query, key, value)
    call = AttentionCall.checked(q, k, v, layout.spans, options)
    out, _ = add_sinks(*_run_once(call), s_aux)
    return layout.unflatten(out), None


def _attend_with_branches(
    batch: BatchContext, qkv: tuple[Tensor, Tensor, Tensor], mask: CausalMask, options: Options, sinks: Tensor | None
) -> Tensor:
    """Attend on the tokens in order. A shard trades them for heads over its whole group, as a recurrence does."""

    def attend_in_order(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return add_sinks(*batch.branch_spans(mask).attend(q, k, v, options, _run_as_part(batch)), sinks)[0]

    return batch.segments.in_order(attend_in_order, qkv[0].shape[1], qkv, [sinks])


def _run_as_part(batch: BatchContext) -> Run:
    """Return `_run_once` with a dropout mask for this rank alone, since ranks may have been seeded alike."""
    return lambda call: _run_once(call.as_part(batch.segments.group.rank))


def _refuse_unknown(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name not in _NOT_FOR_ATTENTION and value is not None and value is not False:
            raise NotImplementedError(f"longctx does not implement the attention argument {name}")


def _run_once(call: Call) -> tuple[Tensor, Tensor]:
    """Run the call, unless a checkpointed layer is recomputing and already has its results."""
    layer = implicit_state.current_layer()
    return call.run() if layer is None else layer.attend(call)


def _describe_unpatched(
    module: nn.Module,
    mask: CausalMask,
    query: Tensor,
    key: Tensor,
    position_ids: Tensor | None,
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None,
) -> BatchContext:
    """Return the batch of a model that has only longctx's attention. The first layer leaves it on the mask."""
    if position_ids is None:
        raise NotImplementedError(
            f"{type(module).__name__} is not given position_ids, so longctx could not see packed documents; "
            "longctx.patch(model) supplies them to any model that hands its keyword arguments on"
        )
    if mask.batch is None or mask.batch.position_ids is not position_ids or mask.cu_seq_lens is not cu_seq_lens_q:
        check_cu_seq_lens(cu_seq_lens_q, cu_seq_lens_k)
        documents = Documents.find(real_keys_of(mask, key)[:, query_slots(mask, query)], position_ids, cu_seq_lens_q)
        if (config := getattr(module, "config", None)) is not None:
            refuse_packing(other_mixers_in_config(config), documents, "use longctx.patch(model), or a row for each")
            if not rope_parameter_sets(config):
                _refuse_absolute_positions(documents, position_ids)
            refuse_length_dependent_rope(config, documents, position_ids)
        mask.batch, mask.cu_seq_lens = BatchContext(documents, position_ids), cu_seq_lens_q
    return mask.batch


def _refuse_absolute_positions(documents: Documents, position_ids: Tensor) -> None:
    columns = torch.arange(documents.real.shape[1], device=position_ids.device)
    if (documents.begins & (text_positions(position_ids) == columns))[:, 1:].any():
        raise NotImplementedError(
            "this model has absolute positions, and a document does not start at position 0; "
            "pass position_ids, or use longctx.patch(model), which supplies them"
        )
