"""The fused gated RMSNorm that follows a scan."""

import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from longctx._compat.torch import child_slots, parameter_slots, shallow_copy
from longctx.hf.layers.norm import epsilon_of, returns_dtype_of, weight_width
from longctx.hf.layers.probing import agrees
from longctx.hf.overrides import Forward
from longctx_kernels.layers.grouped_norm import NormForm, gated_norm, gated_norm_twin
from longctx_kernels.runtime import launch_bound


@dataclass(frozen=True)
class FusedGatedNorm:
    form: NormForm
    keeps_dtype: bool  # x's, even beside a float32 weight

    def __call__(self, module: Any, stock: Forward, *args: Any, **kwargs: Any) -> Tensor:
        x, gate = args if len(args) == 2 and not kwargs else (None, None)
        if x is None or gate is None or gate.shape != x.shape or x.shape[-1:] != module.weight.shape:
            return stock(*args, **kwargs)
        # Some change the shape of a single token, as they decode.
        if launch_bound(x) or not (self.keeps_dtype or returns_dtype_of(module, x)):
            return stock(x, gate)
        return gated_norm(x, gate, module.weight, self.form)


def as_gated_norm(module: nn.Module) -> FusedGatedNorm | None:
    """Return the fused forward for `module`, if it computes an RMSNorm, whole or in groups, and gates it."""
    eps = epsilon_of(module)
    if eps is None or child_slots(module) or list(parameter_slots(module)) != ["weight"]:
        return None
    if len(inspect.signature(module.forward).parameters) != 2 or (width := weight_width(module)) is None:
        return None
    weight = torch.randn(width)
    probe = shallow_copy(module, parameters={"weight": weight}).train()
    x = torch.randn(2, 2, width) * torch.tensor([[eps**0.5], [100.0]])
    gate = torch.randn(2, 2, width) * torch.tensor([[[1.0]], [[30.0]]])  # large values reveal a clamp
    # If it has groups, some attribute holds their count or their size.
    divisors = [value for value in vars(module).values() if type(value) is int and value > 0 and width % value == 0]
    counts = sorted({1, *divisors, *(width // divisor for divisor in divisors)})
    for form in itertools.product([eps], counts, (0.0, 1.0), ("silu", "sigmoid"), (False, True)):
        if agrees(lambda: probe.forward(x, gate), gated_norm_twin(x, gate, weight, NormForm._make(form))):
            keeps_dtype = probe.forward(x.bfloat16(), gate.bfloat16()).dtype == torch.bfloat16
            return FusedGatedNorm(NormForm._make(form), keeps_dtype)
    return None
