"""The fusion rule for routers. They differ too much to be replaced, so only their calls of `topk` are."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from longctx._compat.torch import parameter_slots
from longctx.hf.overrides import Forward
from longctx_kernels.runtime import fuses, launch_bound

_MAX_EXPERTS, _MAX_K = 1024, 32  # the kernel holds a token's scores in registers, and takes a pass for each choice


def as_router(module: nn.Module) -> Forward | None:
    """Return the forward for `module`, if it looks like a router. It computes the same whatever the module is."""
    return _forward if hasattr(module, "top_k") and "weight" in parameter_slots(module) else None


def _forward(_router: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if args and launch_bound(args[0]):
        return stock(*args, **kwargs)
    with _FasterTopK():
        return stock(*args, **kwargs)


class _FasterTopK(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk) and (result := _top_k(*args, **kwargs)):
            return result
        return func(*args, **kwargs)


def _top_k(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, out: object = None
) -> tuple[Tensor, Tensor] | None:
    """Return `torch.topk` from the kernel, or None for a call that it does not cover."""
    is_usual = type(input) is Tensor and input.ndim == 2 and dim in (1, -1) and largest and out is None
    if not (is_usual and 0 < k <= min(input.shape[1], _MAX_K) and input.shape[1] <= _MAX_EXPERTS and fuses(input)):
        return None
    from longctx_kernels.experts.triton.top_k import TopK

    return torch.return_types.topk(TopK.apply(input.contiguous(), k))
