"""Attention as PyTorch custom ops, so that torch.compile and selective checkpointing see one node each way."""

from typing import Any

import torch
from torch import Tensor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.dispatch import choose_backend, load_backend
from longctx_kernels.runtime import launching_on


@torch.library.custom_op("longctx::attention_forward", mutates_args=())
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lo: Tensor,
    hi: Tensor,
    scale: float,
    softcap: float | None,
    deterministic: bool,
    fp8: bool,
    dropout: float,
    seed: Tensor | None,
    slopes: Tensor | None,
    diagonal: Tensor | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    problem = Problem.of(q, k, v, lo, hi, scale, softcap, deterministic, fp8, dropout, seed, slopes, diagonal)
    backend = choose_backend(problem, backend)
    if len(q) == 0 or len(k) == 0:
        out, lse = _empty_results(q, k, v)
        return out.zero_(), lse.fill_(-torch.inf)
    with launching_on(q.device):
        return load_backend(backend).forward(problem)


@torch.library.custom_op("longctx::attention_backward", mutates_args=())
def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lo: Tensor,
    hi: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    scale: float,
    softcap: float | None,
    deterministic: bool,
    fp8: bool,
    dropout: float,
    seed: Tensor | None,
    slopes: Tensor | None,
    diagonal: Tensor | None,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    problem = Problem.of(q, k, v, lo, hi, scale, softcap, deterministic, fp8, dropout, seed, slopes, diagonal)
    backend = choose_backend(problem, backend)
    if len(q) == 0 or len(k) == 0:
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    d_lse = None if d_lse is None else d_lse.contiguous()
    with launching_on(q.device):
        return load_backend(backend).backward(problem, out.contiguous(), lse.contiguous(), d_out, d_lse)


@attention_forward.register_fake
def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _dim = q.shape
    lse_dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=lse_dtype)


@attention_backward.register_fake
def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *ctx.options, seed, slopes, diagonal, ctx.backend = inputs[5:]
    ctx.save_for_backward(*inputs[:5], *output, seed, slopes, diagonal)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, lo, hi, out, lse, *optional = ctx.saved_tensors
    options = *ctx.options, *optional, ctx.backend
    d_out = torch.zeros_like(out) if d_out is None else d_out
    return *attention_backward(q, k, v, lo, hi, out, lse, d_out, d_lse, *options), *[None] * (2 + len(options))


attention_forward.register_autograd(_gradients, setup_context=_save_for_backward)


class ReplayedForward(torch.autograd.Function):
    """`attention_forward` with its results already known: the same graph node, and no kernel."""

    @staticmethod
    def forward(ctx: Any, results: tuple[Tensor, Tensor], *inputs: Any) -> tuple[Tensor, Tensor]:
        out, lse = (result.detach() for result in results)
        _save_for_backward(ctx, inputs, (out, lse))
        return out, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, *gradients)
