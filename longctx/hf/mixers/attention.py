"""The function registered with transformers' AttentionInterface."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from longctx.hf.batch.cached_layout import CachedLayout
from longctx.hf.batch.documents import Documents, text_positions
from longctx.hf.batch.layout import Layout
from longctx.hf.batch.masks import ARBITRARY_MASK, NOT_CAUSAL, CausalMask, MaskTensor
from longctx.hf.batch.sharding import Shard
from longctx.hf.layers.rope_tables import length_dependent_from, rope_parameter_sets
from longctx.hf.mixers.unsupported import refuse_packing, token_mixers_in_config
from longctx.memory.recompute import run_once
from longctx_kernels.attention.api import AttentionCall, add_sinks
from longctx_kernels.attention.contract import Options
from longctx_kernels.runtime import require, wants_gradient

NAME = "longctx"

# Models hand attention every keyword that they were called with. These have no bearing on it.
_NOT_FOR_ATTENTION = {
    "cache_position", "labels", "logits_to_keep", "max_length_k", "max_length_q", "num_items_in_batch",
    "output_hidden_states", "output_router_logits", "return_dict", "seq_idx", "shift_labels", "skip_logits",
    "token_type_ids", "mm_token_type_ids", "use_cache",
}  # fmt: skip


@dataclass
class ForwardPass:
    """What a patched decoder tells its attention layers, and learns from them."""

    position_ids: Tensor
    rope_per_document: bool
    shard: Shard | None
    fp8: bool
    backend: str | None
    attention_calls: int = 0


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
    is_causal: bool | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    longctx_pass: ForwardPass | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Take [batch, heads, tokens, dim], and return [batch, tokens, heads, dim] and no weights."""
    _refuse_unknown(others)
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
    fp8 = longctx_pass is not None and longctx_pass.fp8
    backend = None if longctx_pass is None else longctx_pass.backend
    options = Options(scale=scaling, softcap=softcap, fp8=fp8, dropout=dropout, backend=backend)
    if longctx_pass is not None:
        longctx_pass.attention_calls += 1
        if shard := longctx_pass.shard:
            q, k, v = (t.squeeze(0).transpose(0, 1) for t in (query, key, value))
            spans = shard.spans(mask.window)
            return shard.sequence.attend((q, k, v), spans, options, sinks=s_aux, run=run_once)[None], None
        position_ids = longctx_pass.position_ids
    if position_ids is None:
        raise NotImplementedError(
            f"{type(module).__name__} is not given position_ids, so longctx could not see packed documents; "
            "longctx.patch(model) supplies them to any model that hands its keyword arguments on"
        )

    decodes = key.shape[2] > query.shape[2] and not (dropout or fp8 or wants_gradient(query, key, value))
    # The entry keeps the tensors alive, so that their ids stay theirs.
    use = (id(position_ids), id(cu_seq_lens_q), key.shape[2], query.device, decodes)
    if use not in mask.layouts:
        layout = (CachedLayout.of if decodes else Layout.of)(mask, query, key, position_ids, cu_seq_lens_q)
        _check_cu_seq_lens(cu_seq_lens_q, cu_seq_lens_k)
        _check_independence(module, layout.documents, position_ids, longctx_pass)
        mask.layouts[use] = layout, position_ids, cu_seq_lens_q
    layout = mask.layouts[use][0]

    if isinstance(layout, CachedLayout):
        return layout.attend(query, key, value, options, s_aux), None
    q, k, v = layout.flatten(query, key, value)
    call = AttentionCall.checked(q, k, v, layout.spans, options)
    out, _ = add_sinks(*run_once(call), s_aux)
    return layout.unflatten(out), None


def _refuse_unknown(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name not in _NOT_FOR_ATTENTION and value is not None and value is not False:
            raise NotImplementedError(f"longctx does not implement the attention argument {name}")


def _check_cu_seq_lens(of_queries: Tensor | None, of_keys: Tensor | None) -> None:
    if of_keys is None or of_keys is of_queries:
        return
    message = "cu_seq_lens_k must equal cu_seq_lens_q"
    if of_queries is None or of_queries.shape != of_keys.shape:
        raise ValueError(message)
    require((of_queries == of_keys).all(), message)


def _check_independence(
    module: nn.Module, documents: Documents, position_ids: Tensor, patched: ForwardPass | None
) -> None:
    """Refuse a batch in which a document's neighbours would affect it outside attention."""
    if (config := getattr(module, "config", None)) is None:
        return
    refuse_packing(token_mixers_in_config(config), documents)
    if not patched and not rope_parameter_sets(config):
        columns = torch.arange(documents.real.shape[1], device=position_ids.device)
        if (documents.begins & (text_positions(position_ids) == columns))[:, 1:].any():
            raise NotImplementedError(
                "this model has absolute positions, and a document does not start at position 0; "
                "pass position_ids, or use longctx.patch(model), which supplies them"
            )
    if (patched and patched.rope_per_document) or (limit := length_dependent_from(config)) is None:
        return
    if documents.is_packed() and text_positions(position_ids).max() >= limit:
        raise NotImplementedError(
            f"this model's RoPE (longrope or dynamic) changes beyond {limit} tokens, so a long document would "
            "change those packed beside it; use longctx.patch(model), which chooses for each document"
        )
