"""PEFT's LoRA layers without their extra passes over the output."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from longctx.hf.layers.fp8 import uses_fp8
from longctx.hf.overrides import Forward, has_own_forward, is_plain_linear, override


def fuse_lora(decoder: nn.Module) -> None:
    if "peft" not in sys.modules:  # then there are no adapters, and importing it is slow
        return
    from peft.tuners.lora import Linear

    for module in decoder.modules():
        if type(module) is Linear and not has_own_forward(module):
            override(module, _lora_forward)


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
        return rows.view_as(rows), functional.linear(rows, down)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor, d_low_rank: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, down = ctx.saved_tensors
        return d_rows.addmm_(d_low_rank, down), d_low_rank.T @ rows if ctx.needs_input_grad[1] else None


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
