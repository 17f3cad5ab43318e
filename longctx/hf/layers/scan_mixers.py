"""The whole forward of a mixer that is a convolution, a scan and a gated norm, with no copy between those kernels.

Models differ in the names of their projections, and in little else. A form says which of a module's children play
which part. `scan_mixer_rule.py` finds the form that agrees with a module's own forward.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from longctx.hf.layers.lora import project
from longctx_kernels.recurrent import Boundaries, gated_delta_rule, kda, mamba2_scan
from longctx_kernels.recurrent.convolution import Part, convolved_parts
from longctx_kernels.runtime import widened

Chain = tuple[str, ...]  # the paths of modules that are applied in turn, such as a low-rank pair


@dataclass(frozen=True)
class DeltaRuleForm:
    """A mixer around the gated delta rule or, if it has a decay for each channel, KDA."""

    qkv: tuple[str, ...]  # one projection, or three
    output_gate: Chain
    beta: str
    beta_scale: float
    decay: Chain
    decay_parameters: str | None  # the path of the module with A_log and dt_bias; None if `decay` gives the log-decay
    norm: str
    out: str
    key_dim: str  # the attribute that holds it

    def __call__(self, module: Any, x: Tensor, boundaries: Boundaries, has_memory_to_spare: bool) -> Tensor:
        *qkv, gate, beta, decay = _apply_chains(module, x, *zip(self.qkv), self.output_gate, (self.beta,), self.decay)
        heads, key_dim, value_width = beta.shape[-1], getattr(module, self.key_dim), gate.shape[-1]
        keys = Part((module.conv1d.out_channels - value_width) // 2, key_dim)
        q, k, v = _convolved(module, qkv, [keys, keys, Part(value_width)], boundaries)
        q, k, v = q.unflatten(1, (-1, key_dim)), k.unflatten(1, (-1, key_dim)), v.unflatten(1, (heads, -1))
        beta = widened(beta).sigmoid() if self.beta_scale == 1 else self.beta_scale * widened(beta).sigmoid()
        owner = None if self.decay_parameters is None else module.get_submodule(self.decay_parameters)
        if owner is not None and decay.shape[-1] == heads:
            g = -widened(owner.A_log).exp().flatten() * functional.softplus(widened(decay) + owner.dt_bias)
            out, _ = gated_delta_rule(q, k, v, g, beta, boundaries, keep_chunk_states=has_memory_to_spare)
        else:
            forget_gate = None if owner is None else (owner.A_log.flatten(), owner.dt_bias.view(heads, -1))
            out, _ = kda(q, k, v, decay.unflatten(1, (heads, -1)), beta, boundaries, forget_gate=forget_gate)
        out = getattr(module, self.norm)(out, gate.unflatten(1, (heads, -1)))
        return getattr(module, self.out)(out.view(*x.shape[:-1], -1))


@dataclass(frozen=True)
class Mamba2Form:
    """A mixer around Mamba2's scan, whose one projection gives the gate, the convolution's input and the steps."""

    def __call__(self, module: Any, x: Tensor, boundaries: Boundaries, has_memory_to_spare: bool) -> Tensor:
        heads, groups, channels = module.num_heads, module.n_groups, module.conv1d.out_channels
        inner = heads * module.head_dim
        gate, to_convolve, dt = module.in_proj(x).flatten(0, 1).split([inner, channels, heads], 1)
        shared = Part((channels - inner) // 2)
        values, B, C = _convolved(module, [to_convolve], [Part(inner), shared, shared], boundaries)
        out, _ = mamba2_scan(
            values.unflatten(1, (heads, -1)), dt, -widened(module.A_log).exp(), B.unflatten(1, (groups, -1)),
            C.unflatten(1, (groups, -1)), boundaries, D=module.D, dt_bias=module.dt_bias, dt_softplus=True,
            dt_limit=module.time_step_limit, keep_chunk_states=has_memory_to_spare,
        )  # fmt: skip
        out = module.norm(out.reshape(*x.shape[:-1], inner), gate.unflatten(0, x.shape[:-1]))
        return module.out_proj(out if torch.is_autocast_enabled(x.device.type) else out.to(x.dtype))


Form = DeltaRuleForm | Mamba2Form


def _apply_chains(module: Any, x: Tensor, *chains: Chain) -> list[Tensor]:
    """Return each chain's output on x, as [tokens, values]."""
    outs = project(x, *(module.get_submodule(chain[0]) for chain in chains))
    for number, chain in enumerate(chains):
        for path in chain[1:]:
            outs[number] = module.get_submodule(path)(outs[number])
    return [out.flatten(0, 1).flatten(1) for out in outs]


def _convolved(module: Any, inputs: list[Tensor], parts: list[Part], boundaries: Boundaries) -> list[Tensor]:
    """Return the parts of the module's convolution of `inputs`, which are one tensor, or one for each part."""
    widths, bias = [x.shape[1] for x in inputs], module.conv1d.bias
    weights = module.conv1d.weight.squeeze(1).split(widths)
    biases = [None] * len(inputs) if bias is None else bias.split(widths)
    parts_of_each = [parts] if len(inputs) == 1 else [[part] for part in parts]
    return [
        out
        for x, weight, own_bias, own_parts in zip(inputs, weights, biases, parts_of_each, strict=True)
        for out in convolved_parts(x, weight, own_bias, boundaries, own_parts, activation=module.activation)
    ]
