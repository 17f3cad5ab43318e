"""Several residual streams (hyper-connections), as in Qwen4: their norm, their gated mean and their memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from longctx._compat.torch import child_slots, parameter_slots, shallow_copy
from longctx.hf.layers.lora import project
from longctx.hf.layers.norm import epsilon_of, weight_width
from longctx.hf.layers.probing import agrees
from longctx.hf.model_info import LayerShape
from longctx.hf.overrides import Forward
from longctx.memory.layer_plan import Activations
from longctx_kernels.layers.grouped_norm import NormForm, gated_norm, gated_norm_twin
from longctx_kernels.layers.streams import gated_mean, gated_mean_twin

_PROBED_LINEARS = {"input_mix_weight_down": (12, 5), "input_mix_weight_up": (5, 12), "block_inject_weight": (12, 3)}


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
        functools.partial(_norm_forward, form)
        if is_norm and probe.forward(x.bfloat16()).dtype == torch.bfloat16
        else None
    )


def _norm_forward(form: NormForm, module: Any, _stock: Forward, x: Tensor) -> Tensor:
    return gated_norm(x, None, module.weight, form)


def as_stream_reader(module: Any) -> Forward | None:
    """Return the fused forward for `module`, if it reads a gated mean of the streams and says how to write back."""
    children = {name for name, child in child_slots(module).items() if child is not None}
    if children != {"hc_norm", *_PROBED_LINEARS} or parameter_slots(module):
        return None
    linears = {name: nn.Linear(*widths) for name, widths in _PROBED_LINEARS.items()}
    probe = shallow_copy(module, children=linears | {"hc_norm": lambda x: x.roll(1, -1)})
    vars(probe).update(hc_count=3, hidden_size=4)
    x = torch.randn(1, 3, 12) * torch.tensor([[0.1], [1.0], [100.0]])  # large values reveal a clamp
    is_reader = agrees(lambda: torch.cat(probe.forward(x), -1), torch.cat(_read(gated_mean_twin, probe, x), -1))
    return _reader_forward if is_reader else None


def _reader_forward(module: Any, _stock: Forward, hyper_input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _read(gated_mean, module, hyper_input)


def _read(mean: Callable[[Tensor, Tensor], Tensor], module: Any, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input of attention or of the MLP, the streams, and the weights of its output in each stream."""
    count, normed = module.hc_count, module.hc_norm(streams)
    low_rank, weights = project(normed, module.input_mix_weight_down, module.block_inject_weight)
    gate = module.input_mix_weight_up(functional.silu(low_rank / count))
    mixed = mean(gate.unflatten(-1, (count, -1)), normed.unflatten(-1, (count, -1)))
    return mixed, streams, 2 * torch.sigmoid(weights / count)


def activations(_layer: nn.Module, shape: LayerShape) -> Activations:
    """Return the streams' share. Before attention and before the MLP, a layer saves their norm and their gates."""
    width = shape.hidden_size * shape.streams if shape.streams > 1 else 0
    return Activations(rest=5 * width, in_attention=3 * width, around_mlp=6 * width)
