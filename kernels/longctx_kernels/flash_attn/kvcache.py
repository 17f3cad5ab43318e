"""`flash_attn_with_kvcache`."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from longctx_kernels.attention.api import check_heads, checked_scale
from longctx_kernels.decoding.contract import MAX_SLOTS, Cache, Decoding, Rotary
from longctx_kernels.decoding.dispatch import signature
from longctx_kernels.flash_attn.arguments import (
    check_batched,
    indices,
    optional_softcap,
    reach,
    slopes_by_sequence,
)
from longctx_kernels.flash_attn.steps import Appended, Step, prepare_step, run_through_ops
from longctx_kernels.runtime import is_traced

MAX_SPLITS = 1024
MAX_KINDS = 256  # of calls that are remembered; a length that is given as an int makes a new kind for each token

_steps: dict[Hashable, Step] = {}


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append k and v to the cache in place, if they are given, and attend over it. There is no backward.

    A length, row or page outside the cache raises ValueError where the host can see it. On a GPU that sequence's
    output is NaN instead. Nothing outside the cache is read or written.

    Args:
        q: [batch, queries, heads, dim].
        k_cache: [rows, slots, kv_heads, dim], or with `block_table` [pages, page size, kv_heads, dim].
        v_cache: likewise.
        k: [batch, new, kv_heads, dim], written from slot `cache_seqlens` on.
        v: likewise.
        rotary_cos: [slots, rotary dims / 2]; k and q are rotated by the angles of the new slots. Without `causal` or a
            window, all queries take the first of those.
        rotary_sin: likewise.
        cache_seqlens: the slots filled so far, left padding included; by default all. It is not advanced.
        cache_batch_idx: [batch]; each sequence's row of the cache.
        cache_leftpad: [batch]; each sequence's first slot.
        block_table: [batch, pages of a sequence].
        softmax_scale: as in `flash_attn_func`, like `causal`, `window_size`, `softcap` and `alibi_slopes`.
        rotary_interleaved: whether neighbouring dims are rotated together, and not one from each half.
        num_splits: into how many parts the keys are cut; 0 chooses.
        return_softmax_lse: also return the log-sum-exp, [batch, heads, queries].
    """
    given = (
        q, k_cache, v_cache, cache_batch_idx if block_table is None else block_table, cache_seqlens, cache_leftpad,
        alibi_slopes, k, v, rotary_cos, rotary_sin,
    )  # fmt: skip
    # Checks and custom ops take the host longer than a step takes the GPU, so each kind of call pays for them once.
    kind = None
    if not is_traced() and _checks_ignore_contents(q):
        kind = (
            *map(signature, given), cache_batch_idx is None, block_table is None, torch.is_grad_enabled(),
            None if softmax_scale is None else float(softmax_scale), bool(causal), *map(int, window_size),
            float(softcap), rotary_interleaved, num_splits, return_softmax_lse,
        )  # fmt: skip
        if (step := _steps.get(kind)) is not None:
            return step(*given)

    cache = _checked_cache(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, block_table)
    new = _count_new(q, cache, k, v, cache_seqlens)
    _check_rotary(q, cache, k, rotary_cos, rotary_sin)
    starts = indices("cache_leftpad", cache_leftpad, len(q), q)
    _check_contents(cache, new, starts)
    if not 0 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits must be from 0, which chooses, to {MAX_SPLITS}, not {num_splits}")
    cap, (before, after) = optional_softcap(softcap), reach(causal, window_size)
    call = Decoding(
        _dense(q), cache._replace(more=cache.more + new), before, after, checked_scale(q, softmax_scale, cap), cap,
        starts=None if starts is None else starts[:, None].expand(q.shape[:2]).contiguous(),
        slopes=slopes_by_sequence(alibi_slopes, len(q), q), splits=num_splits,
    )  # fmt: skip
    appended = None
    if k is not None and v is not None:
        rotary = None
        if rotary_cos is not None and rotary_sin is not None:
            queries_advance = bool(causal or max(window_size) >= 0)
            rotary = Rotary(rotary_cos.contiguous(), rotary_sin.contiguous(), rotary_interleaved, queries_advance)
        appended = Appended(cache, _dense(k), _dense(v), rotary)

    if kind is None or (step := prepare_step(call, appended, given, return_softmax_lse)) is None:
        return run_through_ops(call, appended, return_softmax_lse)
    if len(_steps) >= MAX_KINDS:
        _steps.clear()
    _steps[kind] = step
    return step(*given)


def _checks_ignore_contents(q: Tensor) -> bool:
    """Return whether a call's lengths, rows and pages are checked by the kernels, as on a GPU, and not by the host."""
    return q.is_cuda and type(q) is Tensor


def _checked_cache(
    q: Tensor, k: Tensor, v: Tensor, seqlens: int | Tensor | None, rows: Tensor | None, pages: Tensor | None
) -> Cache:
    check_batched(q=q, k_cache=k, v_cache=v)
    check_heads(q, k, v)
    if k.stride(3) != 1 or v.stride(3) != 1:
        raise ValueError("the last dim of k_cache and v_cache must be contiguous")
    if rows is not None and pages is not None:
        raise ValueError("cache_batch_idx and block_table cannot both be given")
    if rows is None and pages is None and len(k) < len(q):
        raise ValueError(f"q holds {len(q)} sequences, but the cache only {len(k)}")
    rows, pages = indices("cache_batch_idx", rows, len(q), q), indices("block_table", pages, len(q), q, ndim=2)
    cache = Cache(k, v, rows, pages, None, 0)
    if cache.capacity > MAX_SLOTS:
        raise ValueError(f"a sequence can have {MAX_SLOTS} slots, not {cache.capacity}")
    if isinstance(seqlens, Tensor):
        return cache._replace(lengths=indices("cache_seqlens", seqlens, len(q), q))
    return cache._replace(more=cache.capacity if seqlens is None else operator.index(seqlens))


def _count_new(q: Tensor, cache: Cache, k: Tensor | None, v: Tensor | None, seqlens: int | Tensor | None) -> int:
    if k is None and v is None:
        return 0
    if k is None or v is None or seqlens is None:
        raise ValueError("to append, give k, v and cache_seqlens")
    check_batched(k=k, v=v)
    check_heads(q, k, v)
    if len(k) != len(q) or k.shape[2:] != cache.k.shape[2:] or v.shape[2:] != cache.v.shape[2:]:
        raise ValueError(f"k and v must have q's batch and the cache's heads, not {list(k.shape)} and {list(v.shape)}")
    return k.shape[1]


def _check_rotary(q: Tensor, cache: Cache, k: Tensor | None, cos: Tensor | None, sin: Tensor | None) -> None:
    if cos is None and sin is None:
        return
    if cos is None or sin is None or k is None:
        raise ValueError("rotary_cos and rotary_sin need each other, and new k and v")
    fits = cos.ndim == 2 and len(cos) >= cache.capacity and 0 < 2 * cos.shape[1] <= q.shape[3]
    if not fits or cos.shape != sin.shape or not cos.device == sin.device == q.device:
        raise ValueError(
            f"rotary_cos and rotary_sin must be [at least {cache.capacity}, at most {q.shape[3] // 2}] on {q.device}, "
            f"not {list(cos.shape)} and {list(sin.shape)} on {cos.device}"
        )


def _check_contents(cache: Cache, new: int, starts: Tensor | None) -> None:
    """Check the lengths, rows and pages, as far as that needs no wait for a GPU."""
    too_long = f"cache_seqlens, with {new} new tokens, must be from 0 to the cache's {cache.capacity} slots"
    if cache.lengths is None and not 0 <= cache.more <= cache.capacity - new:
        raise ValueError(too_long)
    if cache.k.device.type != "cpu" or torch.compiler.is_compiling():
        return
    if cache.lengths is not None and ((cache.lengths < 0) | (cache.lengths > cache.capacity - new)).any():
        raise ValueError(too_long)
    if cache.rows is not None and ((cache.rows < 0) | (cache.rows >= len(cache.k))).any():
        raise ValueError(f"cache_batch_idx must be from 0 to {len(cache.k) - 1}")
    if starts is not None and (starts < 0).any():
        raise ValueError("cache_leftpad cannot be negative")
    if cache.pages is not None:
        ends = cache.more + new + (0 if cache.lengths is None else cache.lengths[:, None])
        used = torch.arange(cache.pages.shape[1]) * cache.k.shape[1] < ends
        if (used & ((cache.pages < 0) | (cache.pages >= len(cache.k)))).any():
            raise ValueError(f"the pages of block_table that are in use must be from 0 to {len(cache.k) - 1}")


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()
