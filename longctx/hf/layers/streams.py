"""Several residual streams (hyper-connections), as in Qwen4: each stream's norm, and what a layer keeps of them."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from longctx._compat.torch import child_slots, parameter_slots, shallow_copy
from longctx.hf.layers.norm import epsilon_of, weight_width
from longctx.hf.layers.probing import agrees
from longctx.hf.model_info import LayerShape
from longctx.hf.overrides import Forward
from longctx.memory.layer_plan import Activations
from longctx_kernels.layers.grouped_norm import NormForm, gated_norm, gated_norm_twin


def as_stream_norm(module: Any) -> Forward | None:
    """Return the fused forward for `module`, if it computes an RMSNorm of each group of its input."""
    eps, size = epsilon_of(module), vars(module).get("group_size")
    if eps is None or not isinstance(size, int) or child_slots(module) or list(parameter_slots(module)) != ["weight"]:
        return None
    if (width := weight_width(module)) is None or width % size:
        return None
    probe = shallow_copy(module, parameters={"weight": torch.randn(width)})
    x, form = torch.randn(1, 2, width) * torch.tensor([[eps**0.5], [100.0]]), NormForm(eps, width // size, offset=1.0)
    is_norm = agrees(lambda: probe.forward(x), gated_norm_twin(x, None, probe.weight, form))
    return (
        functools.partial(_forward, form) if is_norm and probe.forward(x.bfloat16()).dtype == torch.bfloat16 else None
    )


def _forward(form: NormForm, module: Any, _stock: Forward, x: Tensor) -> Tensor:
    return gated_norm(x, None, module.weight, form)


def activations(_layer: nn.Module, shape: LayerShape) -> Activations:
    """Return the streams' share. Before attention and before the MLP, a layer saves their norm and their gates."""
    width = shape.hidden_size * shape.streams if shape.streams > 1 else 0
    return Activations(rest=5 * width, in_attention=3 * width, around_mlp=6 * width)
