"""`apply_experts`: two grouped products, and the activation between them.

The first product reads each row's token where it lies. The routing weight scales the activation, so the second
product's rows need only be summed. LoRA and biases are a few more columns of each product's inner dimension.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels import runtime
from longctx_kernels.experts import torch as torch_backend
from longctx_kernels.experts.activation import Activation
from longctx_kernels.experts.contract import Backend, Routing, Update
from longctx_kernels.experts.product import Form, PackedWeight, product


class Adapter(NamedTuple):
    """LoRA on one projection: expert e adds `scale * dropout(x) @ a[e].T @ b[e]`."""

    a: Tensor  # [experts, rank, in]
    b: Tensor  # [experts, rank, out]
    scale: float = 1.0
    dropout: float = 0.0


class Projection(NamedTuple):
    weight: Tensor | PackedWeight  # [experts, out, in], or [experts, in, out] if transposed
    transposed: bool = False
    bias: Tensor | None = None  # [experts, out]
    adapters: Sequence[Adapter] = ()


class Experts(NamedTuple):
    up: Projection
    activation: Activation | Callable[[Tensor], Tensor]  # any other function of the rows runs in PyTorch
    down: Projection
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None  # of the down projection's rows and their experts


def apply_experts(
    experts: Experts, x: Tensor, chosen: Tensor, weights: Tensor, *, fp8: bool = False, needs_result: bool = True
) -> Tensor:
    """Return, for each token, the weighted sum of its experts' outputs. Products run in the dtype of `x`.

    The host never waits for the device, unless this runs in plain PyTorch, and results repeat from run to run.

    Args:
        x: [tokens, hidden].
        chosen: [tokens, top_k] numbers of experts. A number beyond the last expert adds nothing.
        weights: [tokens, top_k].
        fp8: round the weights' products to FP8, with a scale for each row and for each column of a weight.
        needs_result: False is for a recompute that only has to save what the backward needs. The result may be NaN.
    """
    backend = _backend_for(x)
    routing = backend.route(chosen, experts.up.weight.shape[0])
    scales = _Reordered.apply(weights.flatten(), routing.choices, routing.rows.flatten())
    with torch.autocast(x.device.type, enabled=False):
        projected = _project(Form(backend, gathers=True, fp8=fp8), routing, x.contiguous(), experts.up)
        if experts.post_norm is None:
            hidden = _activate(backend, routing, projected, scales, experts.activation)
            del projected
            return _project(Form(backend, combines=True, fp8=fp8), routing, hidden, experts.down, scales, needs_result)
        hidden = _activate(backend, routing, projected, None, experts.activation)
        rows = _without_padding(routing, _project(Form(backend, fp8=fp8), routing, hidden, experts.down))
    row_experts = chosen.flatten()[routing.choices].clamp(max=len(routing.starts) - 2)
    rows = _Reordered.apply(experts.post_norm(rows, row_experts), routing.rows.flatten(), routing.choices)
    return (rows.unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(x.dtype)


def _backend_for(x: Tensor) -> Backend:
    reason = runtime.why_no_triton(x.device, x.dtype)
    if reason and x.is_cuda:
        runtime.say_once(f"experts run one at a time in plain PyTorch: {reason}")
    if reason or len(x) == 0:
        return torch_backend
    from longctx_kernels.experts import triton as triton_backend

    return triton_backend


def _activate(
    backend: Backend, routing: Routing, rows: Tensor, scales: Tensor | None, activation: Callable[[Tensor], Tensor]
) -> Tensor:
    if isinstance(activation, Activation):
        return backend.activate(rows, scales, activation)
    hidden = _without_padding(routing, activation(_without_padding(routing, rows)))
    return (hidden if scales is None else hidden * scales[:, None]).to(rows.dtype)


def _without_padding(routing: Routing, rows: Tensor) -> Tensor:
    """Return `rows` with zeros for padding, in its gradient too. Unwritten rows would spoil a sum over all of them."""
    return rows.masked_fill(routing.tokens[:, None] < 0, 0)


def _project(
    form: Form, routing: Routing, x: Tensor, projection: Projection, scales: Tensor | None = None, compute: bool = True
) -> Tensor:
    """Return the projection of `x`. If its rows have been multiplied by `scales`, so is the bias."""
    weight, transposed, bias, adapters = projection
    form = form._replace(transposed=transposed)
    if not adapters and bias is None:
        return product(form, routing, x, weight, compute=compute)

    def joined(parts: Iterable[Tensor]) -> Tensor:
        return _joined([part.to(x.dtype) for part in parts], form.backend.RANK_MULTIPLE)

    thin = Form(form.backend, gathers=form.gathers)
    low_ranks, factors, low_rank_of_x = [], [], None
    if any(adapter.dropout for adapter in adapters):
        low_ranks = [product(thin, routing, functional.dropout(x, p), joined([a])) for a, _, _, p in adapters]
        factors = [joined([adapter.b * adapter.scale]) for adapter in adapters]
    elif adapters:
        a = joined(adapter.a for adapter in adapters)
        low_ranks, low_rank_of_x = [product(thin, routing, x.detach(), a)], a.detach()
        factors = [joined(adapter.b * adapter.scale for adapter in adapters)]
    if bias is not None:  # which is an update of rank one, and no function of x
        low_ranks.append(x.new_ones(len(routing.tokens), 1) if scales is None else scales[:, None])
        factors.append(bias[:, None])
        if low_rank_of_x is not None:
            low_rank_of_x = joined([low_rank_of_x, torch.zeros_like(low_rank_of_x[:, :1])])
    return product(form, routing, x, weight, Update(joined(low_ranks), joined(factors)), low_rank_of_x, compute)


def _joined(parts: list[Tensor], multiple: int) -> Tensor:
    """Return `parts` joined along dim 1, their rank, with as many zeros as make that a `multiple`."""
    first = parts[0]
    if zeros := -sum(part.shape[1] for part in parts) % multiple:
        parts = [*parts, first.new_zeros(len(first), zeros, *first.shape[2:])]
    return (first if len(parts) == 1 else torch.cat(parts, 1)).contiguous()


class _Reordered(torch.autograd.Function):
    """Returns `x[order]`, with zeros where `order` is -1. Given the inverse order, the backward needs no atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _take(x, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _take(gradient, *ctx.saved_tensors), None, None


def _take(x: Tensor, order: Tensor) -> Tensor:
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])[order]
