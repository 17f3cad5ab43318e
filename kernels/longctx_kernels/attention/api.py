"""The public `attention` call."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal, overload

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels import runtime
from longctx_kernels.attention import ops
from longctx_kernels.attention.contract import Options, Problem
from longctx_kernels.attention.dispatch import check_backend_name
from longctx_kernels.attention.dropout import draw_seed
from longctx_kernels.attention.spans import MAX_TOKENS, Spans, checked_spans
from longctx_kernels.runtime import cdiv


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, indices: Tensor | None = ..., block_size: int = ...,
    scale: float | None = ..., softcap: float | None = ..., sinks: Tensor | None = ..., fp8: bool = ...,
    deterministic: bool = ..., return_lse: Literal[False] = ..., backend: str | None = ...,
) -> Tensor: ...  # fmt: skip


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, indices: Tensor | None = ..., block_size: int = ...,
    scale: float | None = ..., softcap: float | None = ..., sinks: Tensor | None = ..., fp8: bool = ...,
    deterministic: bool = ..., return_lse: Literal[True], backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Spans,
    *,
    indices: Tensor | None = None,
    block_size: int = 1,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    fp8: bool = False,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact, differentiable attention in O(N) memory. A query that sees no key gives zeros.

    Args:
        q: [tokens, heads, dim].
        k: [keys, kv_heads, dim]; `kv_heads` divides `heads`.
        v: [keys, kv_heads, value_dim].
        spans: the keys that each query sees.
        indices: [tokens, count]; a query sees only these keys of its span, in all its heads. Their order and any
            repeats do not matter, and -1 stands for none.
        block_size: index `i` stands for the keys `i * block_size <= j < (i + 1) * block_size`.
        scale: multiplies the scores; dim ** -0.5 by default.
        softcap: scaled scores become softcap * tanh(score / softcap).
        sinks: [heads]; the score of one more key, whose value is zero.
        fp8: round the factors of most products to 8 bits, which is faster on an H100, and no longer exact.
        deterministic: the same bits on every run, gradients included.
        return_lse: also return the scores' log-sum-exp, [heads, tokens], in natural log, sinks included.
        backend: "hopper", "cudnn", "triton" or "torch"; by default the fastest that can run the call.
    """
    options = Options(scale=scale, softcap=softcap, deterministic=deterministic, fp8=fp8, backend=backend)
    call = AttentionCall.checked(q, k, v, spans, options)
    if indices is not None:
        call = call.selecting(_distinct(indices, block_size, call), block_size)
    out, lse = add_sinks(*call.run(), sinks)
    return (out, lse) if return_lse else out


class AttentionCall(Problem):
    """A problem that runs differentiably. Checkpointing runs it once, and replays it when it recomputes."""

    @staticmethod
    def checked(q: Tensor, k: Tensor, v: Tensor, spans: Spans, options: Options) -> AttentionCall:
        """Return the call on these arguments, or raise an error that names what is wrong with them."""
        check_tensors(q, k, v)
        spans = checked_spans(spans, q, k)
        check_backend_name(options.backend)
        if not 0 <= options.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {options.dropout}")
        if options.dropout and options.fp8:
            raise NotImplementedError("FP8 attention has no dropout; turn one of them off")
        keywords = options.keywords()
        keywords["scale"] = checked_scale(q, options.scale, options.softcap)
        seed = draw_seed(q.device) if options.dropout else None
        # All by keyword: torch 2.11 fails to trace positional arguments to a dataclass with keyword-only fields.
        return AttentionCall(q=q, k=k, v=v, lo=spans.lo, hi=spans.hi, seed=seed, **keywords)

    def selecting(self, indices: Tensor, block_size: int) -> AttentionCall:
        """Return this call on only these blocks of keys, which are as `Problem.indices` says."""
        if self.fp8:
            raise NotImplementedError("FP8 attention takes no selected keys; turn it off")
        return replace(self, indices=indices, block_size=block_size)

    def as_part(self, number: int) -> AttentionCall:
        """Return this call with a dropout mask of its own, as one of several that share a seed."""
        return self if self.seed is None else replace(self, seed=self.seed + number)

    def run(self) -> tuple[Tensor, Tensor]:
        """Return `out` and `lse`."""
        return ops.forward(self)

    def replay(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Return the results of an earlier `run`, attached to the graph as if they had just been computed."""
        return ops.ReplayedForward.apply((out, lse), self.keywords(), *self.tensors())


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Apply attention sinks to finished results, which is exact: a sink only enlarges the softmax's denominator."""
    if sinks is None:
        return out, lse
    if sinks.shape != lse.shape[:1] or sinks.device != lse.device:
        raise ValueError(f"sinks must be [{len(lse)}] on {lse.device}, not {list(sinks.shape)} on {sinks.device}")
    sinks = sinks.to(lse.dtype)[:, None]
    seen = lse.clamp(min=torch.finfo(lse.dtype).min)  # -inf minus a sink of -inf would be NaN
    share, with_sinks = torch.sigmoid(seen - sinks).T, torch.logaddexp(seen, sinks)
    if runtime.launch_bound(out) or runtime.is_traced() or not runtime.fuses(out):
        return (out * share[:, :, None]).to(out.dtype), with_sinks
    from longctx_kernels.attention.triton.sinks import ScaleHeads

    return ScaleHeads.apply(out.contiguous(), share.contiguous()), with_sinks


def _distinct(indices: Tensor, block_size: int, problem: Problem) -> Tensor:
    """Return a caller's indices in int32, with -1 for those that repeat or lie outside the keys."""
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError("indices must be an int32 or int64 tensor")
    if indices.ndim != 2 or len(indices) != len(problem.q) or indices.device != problem.q.device:
        raise ValueError(
            f"indices must be [{len(problem.q)}, count] on {problem.q.device}, "
            f"not {list(indices.shape)} on {indices.device}"
        )
    if not isinstance(block_size, int) or block_size < 1:
        raise ValueError(f"block_size must be a whole number from 1 up, not {block_size}")
    inside = (indices >= 0) & (indices < cdiv(len(problem.k), block_size))
    indices = indices.where(inside, -1).int().sort(1).values
    repeats = indices == functional.pad(indices, (1, 0), value=-1)[:, :-1]
    return indices.masked_fill(repeats, -1) if indices.shape[1] else indices.new_full((len(indices), 1), -1)


def checked_scale(q: Tensor, scale: float | None, softcap: float | None) -> float:
    for name, value in (("scale", scale), ("softcap", softcap)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, or None, not {value}")
    return q.shape[-1] ** -0.5 if scale is None else scale


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.ndim != 3 or k.ndim != 3 or v.ndim != 3:
        raise ValueError(f"q, k and v must each be [tokens, heads, dim]; got {_described(q, k, v)}")
    check_heads(q, k, v)


def check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Raise ValueError unless these tensors of [..., heads, dim] fit each other."""
    (*tokens, heads, dim), (*keys, kv_heads, key_dim), (*values, value_heads, value_dim) = q.shape, k.shape, v.shape
    if keys != values or kv_heads != value_heads:
        problem = "k and v must have the same number of keys and heads"
    elif dim != key_dim:
        problem = "q and k must have the same head dim"
    elif 0 in (heads, dim, kv_heads, value_dim):
        problem = "there must be at least one head and one dim"
    elif heads % kv_heads:
        problem = "the number of KV heads must divide the number of query heads"
    elif (math.prod(tokens) + 128) * heads > MAX_TOKENS:
        problem = "tokens x heads must be below 2^31"
    elif not q.dtype == k.dtype == v.dtype or q.dtype not in _DTYPES:
        problem = "q, k and v must share one dtype: bfloat16, float16, float32 or float64"
    elif not q.device == k.device == v.device:
        problem = "q, k and v must be on one device"
    else:
        return
    raise ValueError(f"{problem}; got {_described(q, k, v)}")


def _described(*qkv: Tensor) -> str:
    return ", ".join(f"{name} {list(t.shape)} {t.dtype} on {t.device}" for name, t in zip("qkv", qkv, strict=True))


_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
