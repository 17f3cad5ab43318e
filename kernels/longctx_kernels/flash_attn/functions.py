"""The six differentiable functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longctx_kernels.attention.api import check_tensors
from longctx_kernels.flash_attn.arguments import check_batched, indices, unpacked
from longctx_kernels.flash_attn.kvcache import flash_attn_with_kvcache
from longctx_kernels.flash_attn.sequences import FlashOptions, attend, gather_pages
from longctx_kernels.runtime import wants_gradient

FEW_QUERIES = 16  # too few to fill a GPU unless the keys are split


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Attention over a batch. A sequence's last query lines up with its last key, and one that sees none gives zeros.

    Args:
        q: [batch, queries, heads, dim].
        k: [batch, keys, kv_heads, dim]; `kv_heads` divides `heads`.
        v: likewise.
        dropout_p: the probability that a weight is dropped. It applies whatever mode a module is in.
        softmax_scale: multiplies the scores; dim ** -0.5 by default.
        causal: a query sees no key after the one that it lines up with.
        window_size: how many keys it sees before that one, and after it; -1 is no limit.
        softcap: above 0, scaled scores become softcap * tanh(score / softcap).
        alibi_slopes: [heads] or [batch, heads]; a score then loses its slope times the key's distance.
        deterministic: the same bits on every run, gradients included.
        return_attn_probs: also return the log-sum-exp, [batch, heads, queries], and the weights, negative where they
            were dropped. Without dropout the weights are an empty tensor.
    """
    check_batched(q=q, k=k, v=v)
    if not len(q) == len(k) == len(v):
        raise ValueError(f"q, k and v must hold equally many sequences, not {len(q)}, {len(k)} and {len(v)}")
    decodes = q.shape[1] <= FEW_QUERIES < k.shape[1] and k.stride(3) == v.stride(3) == 1
    if decodes and not (dropout_p or return_attn_probs or wants_gradient(q, k, v)):
        return flash_attn_with_kvcache(
            q, k, v, softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
            alibi_slopes=alibi_slopes,
        )  # fmt: skip
    options = FlashOptions(
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip
    numbers = torch.arange(len(q) + 1, device=q.device)
    cu_q, cu_k = numbers * q.shape[1], numbers * k.shape[1]
    return attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_q, cu_k, options, q.shape[:2])


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func`, with kv as [batch, keys, 2, kv_heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = unpacked("kv", kv, 5)
    return flash_attn_func(q, k, v, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func`, with qkv as [batch, tokens, 3, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = unpacked("qkv", qkv, 5)
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    """`flash_attn_func` on sequences that lie end to end, as [tokens, heads, dim]. The log-sum-exp is [heads, tokens].

    `cu_seqlens_q` and `cu_seqlens_k` are the cumulative lengths, from 0. Rows past the last sequence give zeros. The
    kernels need no longest length, so `max_seqlen_q` and `max_seqlen_k` cannot change a result.

    With `block_table`, [batch, pages of a sequence], k and v are [pages, page size, kv_heads, dim]. The keys in use are
    then copied into room for batch x `max_seqlen_k`.
    """
    options = FlashOptions(
        dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip
    if (pages := indices("block_table", block_table, len(cu_seqlens_k) - 1, q, ndim=2)) is not None:
        check_batched(k=k, v=v)
        k, v = gather_pages(k, v, pages, cu_seqlens_k, int(max_seqlen_k))
    elif not wants_gradient(q, k, v) and len(cu_seqlens_k):
        # A server's buffers are longer than its sequences, and a weight of 0 would not hide a NaN left in them.
        check_tensors(q, k, v)
        v = v.where(
            (torch.arange(len(v), device=cu_seqlens_k.device) < cu_seqlens_k[-1]).to(v.device)[:, None, None], 0
        )
    return attend(q, k, v, cu_seqlens_q, cu_seqlens_k, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func`, with kv as [keys, 2, kv_heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = unpacked("kv", kv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func`, with qkv as [tokens, 3, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = unpacked("qkv", qkv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)
