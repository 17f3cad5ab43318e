"""The differentiable product of routed rows with their experts' weights.

Checkpointing stops recomputing once all that the backward needs is saved. So one autograd node saves, and only then
another multiplies: a recompute that ends with this product never runs it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.experts.contract import Backend, Routing, Update


class PackedWeight(NamedTuple):
    """A frozen weight that is stored in fewer bits. Each product unpacks it, and keeps no copy for the backward."""

    shape: tuple[int, ...]
    unpack: Callable[[], Tensor]


class Form(NamedTuple):
    """How a product reads its operands and writes its result."""

    backend: Backend
    transposed: bool = False  # the weight is [experts, in, out], not [experts, out, in]
    gathers: bool = False  # the input has a row for each token
    combines: bool = False  # so has the result: the sum of that token's rows
    fp8: bool = False  # for the weight's own product, and for the input's gradient


def product(
    form: Form,
    routing: Routing,
    x: Tensor,
    weight: Tensor | PackedWeight,
    update: Update | None = None,
    low_rank_of_x: Tensor | None = None,
    compute: bool = True,
) -> Tensor:
    """Return each row times its expert's weight, plus the `update`, in the dtype of `x`.

    Args:
        low_rank_of_x: the [experts, rank, in] matrices that made the update's rows from a detached `x`. The gradient
            that `x` gets through them then joins the large product of the backward, and takes no pass of its own.
        compute: False saves what the backward needs, and returns NaN.
    """
    low_rank, factor = update or (None, None)
    placeholder = _Gradients.apply(form, routing, x, weight, low_rank, factor, low_rank_of_x)
    return _Value.apply(placeholder, (form, routing, x, weight, update) if compute else None)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, form: Form, routing: Routing, x: Tensor, weight: Tensor | PackedWeight, *update: Tensor | None
    ) -> Tensor:
        ctx.form, ctx.packed = form, weight if isinstance(weight, PackedWeight) else None
        weight_trains = ctx.packed is None and ctx.needs_input_grad[3]
        ctx.save_for_backward(x if weight_trains else None, None if ctx.packed else weight, *update, *routing)
        rows = len(routing.rows if form.combines else routing.tokens)
        return x.new_empty(()).expand(rows, weight.shape[2 if form.transposed else 1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, low_rank, factor, low_rank_of_x, *order = ctx.saved_tensors
        form, routing, backend = ctx.form, Routing(*order), ctx.form.backend
        wants_x, wants_weight, wants_low_rank, wants_factor = ctx.needs_input_grad[2:6]
        d_out = d_out.contiguous()
        d_x = d_weight = d_low_rank = d_factor = None
        with torch.autocast(d_out.device.type, enabled=False):
            if wants_low_rank or (wants_x and low_rank_of_x is not None):
                d_low_rank = backend.multiply(routing, d_out, factor.mT, form.combines, None, False)
            if wants_factor:
                d_factor = backend.sum_outer_products(routing, low_rank, d_out, (False, form.combines), factor.dtype)
            if wants_x:
                update = None if d_low_rank is None or low_rank_of_x is None else Update(d_low_rank, low_rank_of_x)
                matrices = _matrices(form, ctx.packed or weight, d_out.dtype).mT
                d_x = backend.multiply(routing, d_out, matrices, form.combines, update, form.fp8)
                del matrices
                d_x = backend.combine(routing, d_x) if form.gathers else d_x
            if wants_weight and form.transposed:
                d_weight = backend.sum_outer_products(routing, x, d_out, (form.gathers, form.combines), weight.dtype)
            elif wants_weight:
                d_weight = backend.sum_outer_products(routing, d_out, x, (form.combines, form.gathers), weight.dtype)
        return None, None, d_x, d_weight, d_low_rank if wants_low_rank else None, d_factor, None


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, operands: tuple[Any, ...] | None) -> Tensor:
        if operands is None:
            return placeholder.new_full(placeholder.shape, torch.nan)
        form, routing, x, weight, update = operands
        rows = form.backend.multiply(routing, x, _matrices(form, weight, x.dtype), form.gathers, update, form.fp8)
        return form.backend.combine(routing, rows) if form.combines else rows

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return d_out, None


def _matrices(form: Form, weight: Tensor | PackedWeight, dtype: torch.dtype) -> Tensor:
    """Return the weight as [experts, in, out]."""
    values = (weight.unpack() if isinstance(weight, PackedWeight) else weight).to(dtype)
    return values if form.transposed else values.mT
