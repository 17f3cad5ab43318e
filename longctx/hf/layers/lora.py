"""PEFT's LoRA layers without their extra passes over memory, alone and where several read one input."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from longctx.hf.layers.fp8 import uses_fp8
from longctx.hf.overrides import Forward, has_own_forward, is_plain_linear, override, sole_replacement

NARROW = 128  # outputs; so small a base weight costs a pass over the input like an adapter, and so shares theirs
ALIGNED = 8  # outputs; cuBLAS's fast kernels need rows of a multiple of 16 bytes


def fuse_lora(decoder: nn.Module) -> None:
    if "peft" not in sys.modules:  # then there are no adapters, and importing it is slow
        return
    from peft.tuners.lora import Linear

    for module in decoder.modules():
        if type(module) is Linear and not has_own_forward(module):
            override(module, _lora_forward)


def project(x: Tensor, *linears: nn.Module) -> list[Tensor]:
    """Return each layer's output on `x`. Plain LoRA layers among them share their passes over x and its gradient."""
    sharing = {linear: weights for linear in linears if (weights := _weights_to_share(linear, x))}
    if len(sharing) < 2:
        return [linear(x) for linear in linears]
    outs = dict(zip(sharing, _project_together(x, list(sharing.values())), strict=True))
    return [outs[linear] if linear in outs else linear(x) for linear in linears]


class _Weights(NamedTuple):
    base: Tensor
    bias: Tensor | None
    down: Tensor
    up: Tensor
    scaling: float


def _weights_to_share(layer: Any, x: Tensor) -> _Weights | None:
    """Return a LoRA layer's weights, if calling it would do no more than multiply by them, and its base is frozen."""
    if not torch.is_grad_enabled() or not isinstance(layer, nn.Module) or sole_replacement(layer) is not _lora_forward:
        return None
    lora: Any = layer
    if (adapter := _plain_adapter(lora, x)) is None or type(lora.lora_dropout[adapter]) is not nn.Identity:
        return None
    base = lora.base_layer
    if uses_fp8(base) or base.weight.requires_grad:
        return None
    down, up = (matrices[adapter].weight.to(base.weight.dtype) for matrices in (lora.lora_A, lora.lora_B))
    return _Weights(base.weight, base.bias, down, up, lora.scaling[adapter])


def _project_together(x: Tensor, layers: list[_Weights]) -> list[Tensor]:
    """Return the layers' outputs. One product serves all the small matrices, and x's gradient is summed in place."""
    rows = x.reshape(-1, x.shape[-1]).to(layers[0].base.dtype)
    small = [layer.down for layer in layers] + [layer.base for layer in layers if len(layer.base) <= NARROW]
    if missing := -sum(map(len, small)) % ALIGNED:
        small.append(rows.new_zeros(missing, rows.shape[1]))
    if rows.requires_grad:
        rows, products = _RowsAndLowRank.apply(rows, torch.cat(small))
    else:
        products = functional.linear(rows, torch.cat(small))
    parts = products.split([len(matrix) for matrix in small], 1)
    narrow, outs = iter(parts[len(layers) :]), []
    for layer, low_rank in zip(layers, parts, strict=False):
        out = functional.linear(low_rank * layer.scaling, layer.up, layer.bias)
        if len(layer.base) <= NARROW:
            out = out + next(narrow)
        elif rows.requires_grad:
            rows, out = _RowsAndSum.apply(rows, out, layer.base)
        else:
            out.addmm_(rows, layer.base.T)
        outs.append(out.view(*x.shape[:-1], -1))
    return outs


def _lora_forward(layer: Any, stock: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or (adapter := _plain_adapter(layer, x)) is None:
        return stock(x, *args, **kwargs)
    base, down, up = layer.base_layer, layer.lora_A[adapter], layer.lora_B[adapter]
    dtype = base.weight.dtype
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    if rows.requires_grad and type(layer.lora_dropout[adapter]) is nn.Identity:
        rows, low_rank = _RowsAndLowRank.apply(rows, down.weight.to(dtype))
    else:
        low_rank = functional.linear(layer.lora_dropout[adapter](rows), down.weight.to(dtype))
    low_rank = low_rank * layer.scaling[adapter]
    if uses_fp8(base):
        return base(rows, low_rank, up.weight.to(dtype)).view(*x.shape[:-1], -1)
    # The large product comes last, and adds itself to the small one. Checkpointing stops recomputing once all
    # that the backward needs is saved, so a layer's last large product is never recomputed.
    out = functional.linear(low_rank, up.weight.to(dtype), base.bias).addmm_(rows, base.weight.T)
    return out.view(*x.shape[:-1], -1)


class _RowsAndLowRank(torch.autograd.Function):
    """Returns the rows and their product with `down`. That product's gradient is added to the rows' in place."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows, down)
        ctx.set_materialize_grads(False)
        return rows.view_as(rows), functional.linear(rows, down)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor | None, d_low_rank: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        rows, down = ctx.saved_tensors
        d_down = d_low_rank.T @ rows if d_low_rank is not None and ctx.needs_input_grad[1] else None
        return _plus_product(d_rows, d_low_rank, down), d_down


class _RowsAndSum(torch.autograd.Function):
    """Adds the rows' product with a frozen `weight` to `out` in place, and hands the rows on to the next product."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, out: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(weight)
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(out)
        return rows.view_as(rows), out.addmm_(rows, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor | None, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        return _plus_product(d_rows, d_out, *ctx.saved_tensors), d_out, None


def _plus_product(total: Tensor | None, left: Tensor | None, right: Tensor) -> Tensor | None:
    """Return `total + left @ right`, in `total`'s memory. None counts as zero."""
    if left is None:
        return total
    return left @ right if total is None else total.addmm_(left, right)


def _plain_adapter(layer: Any, x: Tensor) -> str | None:
    """Return the one active adapter, if it is ordinary LoRA and PEFT would compute it in the base weight's dtype."""
    if layer.disable_adapters or layer.merged or len(layer.active_adapters) != 1 or x.numel() == 0:
        return None
    (adapter,) = layer.active_adapters
    if adapter not in layer.lora_A or adapter in layer.lora_variant:
        return None
    base, down, up = layer.base_layer, layer.lora_A[adapter], layer.lora_B[adapter]
    if not all(map(is_plain_linear, (down, up) if uses_fp8(base) else (base, down, up))) or up.bias is not None:
        return None
    if torch.is_autocast_enabled(x.device.type):
        return adapter if base.weight.dtype == torch.get_autocast_dtype(x.device.type) else None
    return adapter if base.weight.dtype == down.weight.dtype == x.dtype else None
