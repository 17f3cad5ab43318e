"""The public `attention` call."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from longctx_kernels.attention import ops
from longctx_kernels.attention.dispatch import BACKENDS
from longctx_kernels.attention.dropout import draw_seed
from longctx_kernels.attention.spans import MAX_TOKENS, Spans


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, scale: float | None = ..., softcap: float | None = ...,
    sinks: Tensor | None = ..., fp8: bool = ..., deterministic: bool = ..., return_lse: Literal[False] = ...,
    backend: str | None = ...,
) -> Tensor: ...  # fmt: skip


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, scale: float | None = ..., softcap: float | None = ...,
    sinks: Tensor | None = ..., fp8: bool = ..., deterministic: bool = ..., return_lse: Literal[True],
    backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Spans,
    *,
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
        scale: multiplies the scores; dim ** -0.5 by default.
        softcap: scaled scores become softcap * tanh(score / softcap).
        sinks: [heads]; the score of one more key, whose value is zero.
        fp8: round the factors of most products to 8 bits, which is faster on an H100, and no longer exact.
        deterministic: the same bits on every run, gradients included.
        return_lse: also return the scores' log-sum-exp, [heads, tokens], in natural log, sinks included.
        backend: "hopper", "triton" or "torch"; by default the fastest that can run the call.
    """
    call = AttentionCall.checked(q, k, v, spans, scale, softcap, deterministic, fp8, backend)
    out, lse = add_sinks(*call.run(), sinks)
    return (out, lse) if return_lse else out


class AttentionCall(NamedTuple):
    """The arguments of the forward op. Checkpointing runs a call once, and replays it when it recomputes."""

    q: Tensor
    k: Tensor
    v: Tensor
    lo: Tensor
    hi: Tensor
    scale: float
    softcap: float | None
    deterministic: bool
    fp8: bool
    dropout: float
    seed: Tensor | None
    slopes: Tensor | None
    diagonal: Tensor | None
    backend: str | None

    @staticmethod
    def checked(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spans: Spans,
        scale: float | None = None,
        softcap: float | None = None,
        deterministic: bool = False,
        fp8: bool = False,
        backend: str | None = None,
        dropout: float = 0.0,
    ) -> AttentionCall:
        check_tensors(q, k, v)
        if not isinstance(spans, Spans):
            raise ValueError(f"spans must be a Spans, such as Spans.causal([tokens]), not a {type(spans).__name__}")
        spans = spans._sized(q.shape[0], k.shape[0])
        if spans.lo.device != q.device:
            raise ValueError(f"the spans are on {spans.lo.device}, but q is on {q.device}")
        if backend is not None and backend not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}")
        if dropout and fp8:
            raise NotImplementedError("FP8 attention has no dropout; turn one of them off")
        options = checked_scale(q, scale, softcap), softcap, deterministic, fp8, dropout
        seed = draw_seed(q.device) if dropout else None
        return AttentionCall(q, k, v, spans.lo, spans.hi, *options, seed, None, None, backend)

    def as_part(self, number: int) -> AttentionCall:
        """One of several calls that share a seed, with a dropout mask of its own."""
        return self if self.seed is None else self._replace(seed=self.seed + number)

    def run(self) -> tuple[Tensor, Tensor]:
        return ops.attention_forward(*self)

    def replay(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        return ops.ReplayedForward.apply((out, lse), *self)


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """A sink only enlarges the softmax's denominator, so it is applied to the finished result."""
    if sinks is None:
        return out, lse
    if sinks.shape != lse.shape[:1] or sinks.device != lse.device:
        raise ValueError(f"sinks must be [{len(lse)}] on {lse.device}, not {list(sinks.shape)} on {sinks.device}")
    sinks = sinks.to(lse.dtype)[:, None]
    seen = lse.clamp(min=torch.finfo(lse.dtype).min)  # -inf minus a sink of -inf would be NaN
    share = torch.sigmoid(seen - sinks)
    return (out * share.T[:, :, None]).to(out.dtype), torch.logaddexp(seen, sinks)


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
    """For tensors of [..., heads, dim]."""
    if k.shape[:-1] != v.shape[:-1]:
        problem = "k and v must have the same number of keys and heads"
    elif q.shape[-1] != k.shape[-1]:
        problem = "q and k must have the same head dim"
    elif 0 in (*q.shape[-2:], *v.shape[-2:]):
        problem = "there must be at least one head and one dim"
    elif q.shape[-2] % k.shape[-2]:
        problem = "the number of KV heads must divide the number of query heads"
    elif (math.prod(q.shape[:-2]) + 128) * q.shape[-2] > MAX_TOKENS:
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
