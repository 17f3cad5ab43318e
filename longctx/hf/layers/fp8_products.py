"""A linear layer's products in torchao's FP8.

Each token has its own scale, and the weights' gradient stays in 16 bits, so documents do not interact.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from longctx._compat.torch import compile_for_any_length
from longctx_kernels.runtime import say_once


def fp8_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, low_rank: Tensor | None, up: Tensor | None) -> Tensor:
    """rows @ weight.T + bias + low_rank @ up.T, with the first product in FP8.

    Checkpointing stops recomputing once all that the backward needs is saved. One node saves, and only then another
    multiplies, so a layer's last product is never recomputed.
    """
    factors = rows, weight, bias, low_rank, up
    return _Value.apply(_Gradients.apply(*factors), factors)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, _bias: Tensor | None, *update: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight, *update)
        return rows.new_empty(()).expand(len(rows), len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight, low_rank, up), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _multiply(d_out, weight, None, backward=True) if wanted[0] else None,
            d_out.T @ rows if wanted[1] else None,
            d_out.sum(0) if wanted[2] else None,
            d_out @ up if wanted[3] else None,
            d_out.T @ low_rank if wanted[4] else None,
        )


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _placeholder: Tensor, factors: tuple[Any, ...]) -> Tensor:
        rows, weight, bias, low_rank, up = factors
        out = _multiply(rows, weight, bias, backward=False)
        return out if up is None else out.addmm_(low_rank, up.T)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return d_out, None


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None, backward: bool) -> Tensor:
    """rows @ weight.T + bias, or if `backward` rows @ weight, rounded as torchao's recipe says for each.

    Float32 weights are cast here, because the compiler would skip that rounding. One in 16 of a bfloat16 checkpoint's
    weights lies halfway between two FP8 values, and the smallest update would then move it by a whole step of FP8.
    """
    weight, bias = weight.to(rows.dtype), None if bias is None else bias.to(rows.dtype)
    return _product(rows.device.type, backward)(rows, weight, bias)


@functools.cache
def _product(device: str, backward: bool) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = dataclasses.replace(Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"), emulate=device == "cpu")
    if backward:
        config = dataclasses.replace(
            config,
            cast_config_input=config.cast_config_grad_output,
            cast_config_weight=config.cast_config_weight_for_grad_input,
            gemm_config_output=config.gemm_config_grad_input,
        )
    layer = convert_to_float8_training(nn.Linear(16, 16, bias=False, device="meta"), config=config)

    def product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = torch.func.functional_call(layer, {"weight": weight.T if backward else weight}, rows)
        # torchao's result is a view, which may not be changed in place. The compiler removes the copy.
        return out.clone() if bias is None else out + bias

    if device == "cpu":
        say_once("on a CPU, fp8_linear is emulated: it rounds as on a GPU, and is no faster")
        return product

    compiled = compile_for_any_length(product, max_graphs=256)  # which fuses the casts, for each shape of weight
    return lambda rows, weight, bias: compiled(rows.detach().contiguous(), weight.detach(), bias)
