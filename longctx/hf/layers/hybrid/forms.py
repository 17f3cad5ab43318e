"""The whole forward of a mixer that is a convolution, a scan and a gated norm, with no copy between those kernels.

Models differ in the names of their projections, and in little else. A form says which of a module's children play
which part. `mixer.py` finds the form that agrees with a module's own forward.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from longctx.hf.batch.ordered.recurrence import Recurrence, Scan
from longctx.hf.layers.lora import project
from longctx_kernels.recurrent import Boundaries, gated_delta_rule, kda, mamba2_scan
from longctx_kernels.recurrent.convolution import Part, convolved_parts, split_into_parts
from longctx_kernels.runtime import widened

Chain = tuple[str, ...]  # the paths of modules that are applied in turn, such as a low-rank pair
Sequences = Boundaries | Recurrence  # the latter where they are sharded or branched


@dataclass(frozen=True)
class SeparateProjections:
    """The projections of a delta rule's mixer, where each part has its own, or q, k and v share one."""

    qkv: tuple[str, ...]
    output_gate: Chain
    beta: str
    decay: Chain

    def paths(self) -> set[str]:
        return {*self.qkv, *self.output_gate, self.beta, *self.decay}

    def __call__(self, module: Any, x: Tensor) -> list[Tensor]:
        chains = *zip(self.qkv), self.output_gate, (self.beta,), self.decay
        outs = project(x, *(module.get_submodule(chain[0]) for chain in chains))
        for number, chain in enumerate(chains):
            for path in chain[1:]:
                outs[number] = module.get_submodule(path)(outs[number])
        return outs


@dataclass(frozen=True)
class InterleavedProjections:
    """Two projections whose outputs are ordered by key head, as in Qwen3-Next. The module itself sorts them."""

    def paths(self) -> set[str]:
        return {"in_proj_qkvz", "in_proj_ba"}

    def __call__(self, module: Any, x: Tensor) -> list[Tensor]:
        return list(module.fix_query_key_value_ordering(*project(x, module.in_proj_qkvz, module.in_proj_ba)))


Projections = SeparateProjections | InterleavedProjections


@dataclass(frozen=True)
class DeltaRuleForm:
    """A mixer around the gated delta rule or, if it has a decay for each channel, KDA."""

    projections: Projections  # give q, k and v, the output gate, beta and the decay
    decay_parameters: str | None  # the path of the module with A_log and dt_bias; None if the log-decay comes ready
    beta_scale: float
    norm: str
    out: str
    key_dim: str  # the attribute that holds it

    def __call__(self, module: Any, x: Tensor, sequences: Sequences, keep_chunk_states: bool) -> Tensor:
        *qkv, gate, beta, decay = (out.flatten(0, 1).flatten(1) for out in self.projections(module, x))
        heads, key_dim, value_width = beta.shape[-1], getattr(module, self.key_dim), gate.shape[-1]
        keys = Part((len(module.conv1d.weight) - value_width) // 2, key_dim)
        q, k, v = _convolved(module, qkv, [keys, keys, Part(value_width)], sequences)
        q, k, v = q.unflatten(1, (-1, key_dim)), k.unflatten(1, (-1, key_dim)), v.unflatten(1, (heads, -1))
        beta = self.beta_scale * widened(beta).sigmoid()
        owner = None if self.decay_parameters is None else module.get_submodule(self.decay_parameters)
        if owner is not None and decay.shape[-1] == heads:
            g = -widened(owner.A_log).exp() * functional.softplus(widened(decay) + owner.dt_bias)
            scan = functools.partial(gated_delta_rule, keep_chunk_states=keep_chunk_states)
            out = _scanned(scan, heads, (q, k, v, g, beta), (), sequences)
        else:
            forget_gate = () if owner is None else (owner.A_log.flatten(), owner.dt_bias.view(heads, -1))
            out = _scanned(_kda, heads, (q, k, v, decay.unflatten(1, (heads, -1)), beta), forget_gate, sequences)
        out = getattr(module, self.norm)(out, gate.unflatten(1, (heads, -1)))
        return getattr(module, self.out)(out.reshape(*x.shape[:-1], -1))


@dataclass(frozen=True)
class Mamba2Form:
    """A mixer around Mamba2's scan, whose one projection gives the gate, the convolution's input and the steps."""

    def __call__(self, module: Any, x: Tensor, sequences: Sequences, keep_chunk_states: bool) -> Tensor:
        heads, groups, channels = module.num_heads, module.n_groups, len(module.conv1d.weight)
        inner = heads * module.head_dim
        gate, to_convolve, dt = module.in_proj(x).flatten(0, 1).split([inner, channels, heads], 1)
        shared = Part((channels - inner) // 2)
        values, B, C = _convolved(module, [to_convolve], [Part(inner), shared, shared], sequences)
        by_token = values.unflatten(1, (heads, -1)), dt, B.unflatten(1, (groups, -1)), C.unflatten(1, (groups, -1))
        scan = functools.partial(_mamba2, dt_limit=module.time_step_limit, keep_chunk_states=keep_chunk_states)
        out = _scanned(scan, heads, by_token, (-widened(module.A_log).exp(), module.D, module.dt_bias), sequences)
        out = module.norm(out.reshape(*x.shape[:-1], inner), gate.unflatten(0, x.shape[:-1]))
        return module.out_proj(out if torch.is_autocast_enabled(x.device.type) else out.to(x.dtype))


Form = DeltaRuleForm | Mamba2Form


def _convolved(module: Any, inputs: list[Tensor], parts: list[Part], sequences: Sequences) -> list[Tensor]:
    """Return the parts of the module's convolution of `inputs`, which are one tensor, or one for each part."""
    if module.activation not in ("silu", "swish"):
        raise NotImplementedError(f"the fused convolution has no activation {module.activation!r}")
    widths, all_biases = [x.shape[1] for x in inputs], module.conv1d.bias
    weights = module.conv1d.weight.squeeze(1).split(widths)
    biases = [None] * len(inputs) if all_biases is None else all_biases.split(widths)
    parts_of_each = [parts] if len(inputs) == 1 else [[part] for part in parts]
    outs: list[Tensor] = []
    for x, weight, bias, own_parts in zip(inputs, weights, biases, parts_of_each, strict=True):
        if isinstance(sequences, Boundaries):
            outs += convolved_parts(x, weight, bias, sequences, own_parts, activation="silu")
        else:
            outs += split_into_parts(sequences.convolve(x, weight, bias, silu=True), own_parts)
    return outs


def _scanned(
    scan: Scan, heads: int, by_token: Sequence[Tensor], by_head: Sequence[Tensor], sequences: Sequences
) -> Tensor:
    if isinstance(sequences, Boundaries):
        return scan(*by_token, *by_head, boundaries=sequences)[0]
    return sequences.scan(scan, heads, by_token, by_head)


def _kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *forget_gate: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    return kda(q, k, v, g, beta, forget_gate=(forget_gate[0], forget_gate[1]) if forget_gate else None, **options)


def _mamba2(
    x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor, D: Tensor, dt_bias: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    return mamba2_scan(x, dt, A, B, C, D=D, dt_bias=dt_bias, dt_softplus=True, **options)
