"""`fp8_linear`: the decoder's linear layers multiply through torchao. They keep their class, weights and names."""

import importlib.util

import torch
from torch import Tensor, nn

from longctx._compat.transformers import is_dispatched
from longctx.errors import UserError
from longctx.hf.implicit_state import current_batch
from longctx.hf.layers.fp8_products import fp8_linear
from longctx.hf.model_info import ModelInfo, is_adapter_weight
from longctx.hf.overrides import Forward, override, replacement_of
from longctx_kernels.runtime import say_once

_CHOOSERS = ("router", ".gate.", ".indexer.")


def fp8_candidates(info: ModelInfo) -> list[nn.Linear]:
    """Return the linear layers that can run in FP8.

    Adapters are too thin to gain, and a rounded router or indexer would choose other experts or keys.
    """
    if importlib.util.find_spec("torchao") is None:
        raise UserError("fp8_linear needs torchao: pip install torchao")
    named = [(f".{path}.", module) for layer in info.layers for path, module in layer.named_modules()]
    linears = [
        module
        for path, module in named
        if isinstance(module, nn.Linear) and not (is_adapter_weight(path) or any(part in path for part in _CHOOSERS))
    ]
    if any(is_dispatched(module) for module in linears):
        raise NotImplementedError("fp8_linear cannot run a model that device_map spreads over several devices")
    fitting = [m for m in linears if type(m) is nn.Linear and m.in_features % 16 == 0 and m.out_features % 16 == 0]
    if not fitting:
        raise NotImplementedError("fp8_linear needs unquantized nn.Linear layers whose sizes are multiples of 16")
    if len(fitting) < len(linears):
        say_once("fp8_linear leaves out quantized layers, and sizes that are no multiple of 16")
    return fitting


def use_fp8(linear: nn.Linear) -> None:
    override(linear, _forward)


def uses_fp8(module: nn.Module) -> bool:
    return replacement_of(module) is _forward


def why_no_fp8_linear(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9):
        return "it needs an NVIDIA GPU of compute capability 8.9 or later"
    return None if dtype == torch.bfloat16 else f"it takes bfloat16, not {str(dtype).removeprefix('torch.')}"


def require_fp8_linear(device: torch.device, dtype: torch.dtype) -> None:
    if obstacle := why_no_fp8_linear(device, dtype):
        raise NotImplementedError(f"fp8_linear cannot run here: {obstacle}")


def _forward(
    linear: nn.Linear, stock: Forward, x: Tensor, low_rank: Tensor | None = None, up: Tensor | None = None
) -> Tensor:
    """Run a linear layer in FP8. LoRA passes two more factors, whose product is added."""
    batch = current_batch()
    if (batch is not None and not batch.fp8_linear) or x.numel() == 0:
        return stock(x) if up is None else stock(x).addmm_(low_rank, up.T)
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    require_fp8_linear(x.device, dtype)
    with torch.autocast(device, enabled=False):
        out = fp8_linear(x.reshape(-1, x.shape[-1]).to(dtype), linear.weight, linear.bias, low_rank, up)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], -1)
