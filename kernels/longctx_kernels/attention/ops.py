"""Attention as PyTorch custom ops, so that torch.compile and selective checkpointing see one node each way.

Both ops take a `Problem`: its tensors by position, and its options by keyword. While nothing traces them, calls go
around PyTorch's dispatcher, since the GPU would idle for as long as that takes.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from longctx_kernels.attention import dispatch
from longctx_kernels.attention.contract import Problem
from longctx_kernels.runtime import is_traced, wants_gradient


def _schema(keyword_only: bool) -> str:
    """Return `Problem`'s options, or its tensors, as arguments in PyTorch's schema language."""
    fields = (field for field in dataclasses.fields(Problem) if field.kw_only == keyword_only)
    return ", ".join(f"{field.type} {field.name}".replace(" | None", "?") for field in fields)


_PROBLEM = f"{_schema(keyword_only=False)}, *, {_schema(keyword_only=True)}"


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse`, differentiably."""
    tensors = problem.tensors()
    if _needs_op(problem.q):
        return attention_forward(*tensors, **problem.keywords())
    with torch.set_grad_enabled(False):  # half the host time of `no_grad`
        results = _forward(problem)
    return ReplayedForward.apply(results, problem.keywords(), *tensors) if wants_gradient(*tensors[:3]) else results


def _needs_op(q: Tensor) -> bool:
    return is_traced() or type(q) is not Tensor or q.is_meta


def _forward(problem: Problem) -> tuple[Tensor, Tensor]:
    problem = problem.with_torch_settings()
    if _is_empty(problem):
        out, lse = _empty_results(problem.q, problem.k, problem.v)
        return out.zero_(), lse.fill_(-torch.inf)
    return dispatch.forward(problem)


@torch.library.custom_op("longctx::attention_forward", mutates_args=(), schema=f"({_PROBLEM}) -> (Tensor, Tensor)")
def attention_forward(*tensors: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return _forward(Problem(*tensors, **options))


def _backward(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *tensors: Any, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    problem = Problem(*tensors, **options).with_torch_settings()
    if _is_empty(problem):
        dq, dk, dv = _empty_gradients(out, lse, d_out, d_lse, *tensors)
        return dq.zero_(), dk.zero_(), dv.zero_()
    d_lse = None if d_lse is None else d_lse.contiguous()
    return dispatch.backward(problem, out.contiguous(), lse.contiguous(), d_out, d_lse)


attention_backward = torch.library.custom_op(
    "longctx::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {_PROBLEM}) -> (Tensor, Tensor, Tensor)",
)


def _is_empty(problem: Problem) -> bool:
    """Return whether there is nothing to compute. A call that its backend cannot run is refused even then."""
    if problem.q.numel() and problem.k.numel():
        return False
    dispatch.choose_backend(problem)
    return True


@attention_forward.register_fake
def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _dim = q.shape
    lse_dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=lse_dtype)


@attention_backward.register_fake
def _empty_gradients(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *_: Any,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save_for_backward(
    ctx: Any, inputs: tuple[Tensor | None, ...], keyword_only_inputs: dict[str, Any], output: tuple[Tensor, Tensor]
) -> None:
    ctx.options = keyword_only_inputs
    ctx.save_for_backward(*output, *inputs)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    # In a backward that builds a graph, only the op would refuse to be differentiated again.
    backward = attention_backward if _needs_op(out) or torch.is_grad_enabled() else _backward
    return *backward(out, lse, d_out, d_lse, *tensors, **ctx.options), *[None] * (len(tensors) - 3)


attention_forward.register_autograd(_gradients, setup_context=_save_for_backward)


class ReplayedForward(torch.autograd.Function):
    """`attention_forward` with its results already known: the same graph node, and no kernel."""

    @staticmethod
    def forward(
        ctx: Any, results: tuple[Tensor, Tensor], options: dict[str, Any], *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = (result.detach() for result in results)
        _save_for_backward(ctx, tensors, options, (out, lse))
        return out, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, *gradients)
