"""Recognising a mixer that `forms.py` can run whole, by running its own forward beside each likely form."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from longctx._compat.torch import buffer_slots, child_slots, has_hooks, parameter_slots, shallow_copy
from longctx.hf.implicit_state import current_batch, current_layer
from longctx.hf.layers.hybrid.forms import (
    DeltaRuleForm,
    Form,
    InterleavedProjections,
    Mamba2Form,
    Projections,
    SeparateProjections,
)
from longctx.hf.layers.probing import agrees
from longctx.hf.mixers.recurrent.replacing import with_pytorch_functions
from longctx.hf.overrides import Forward, has_own_forward
from longctx_kernels.recurrent import Boundaries

# The names that models give each part. Those that a module has are tried in order.
_QKV = (("in_proj_qkv",), ("q_proj", "k_proj", "v_proj"))
_OUTPUT_GATES = (("in_proj_z",), ("g_proj",), ("g_a_proj", "g_b_proj"))
_BETAS = ("in_proj_b", "b_proj")
_DECAYS = (
    (("in_proj_a",), ""),
    (("a_proj",), ""),
    (("forget_gate.f_a_proj", "forget_gate.f_b_proj"), "forget_gate"),
    (("forget_gate.f_proj",), "forget_gate"),
    (("forget_gate",), None),
)
_NORMS, _OUTS, _KEY_DIMS = ("norm", "o_norm"), ("out_proj", "o_proj"), ("head_k_dim", "head_dim")
_SECOND_OF_A_PAIR = ("g_b_proj", "f_b_proj")
_MAMBA2_CHILDREN = {"in_proj", "conv1d", "norm", "out_proj"}

_SETTINGS = (int, float, str, tuple, list)
_PROBED_WIDTH = 8
_TOLERANCE = 1e-4  # a scan's float32 rounding depends on how it is chunked

_verdicts: dict[tuple[object, ...], Form | None] = {}


@dataclass(frozen=True)
class FusedScanMixer:
    """Runs `form`, but for a call with a cache, which takes the module's own forward."""

    form: Form

    def __call__(self, module: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
        batch, x = current_batch(), args[0] if args else kwargs.get("hidden_states")
        if batch is None or batch.recurrence is None or x is None or _has_wrapped_child(module):
            return stock(*args, **kwargs)
        # A layer that is recomputed holds what it saves only during its own backward. Tiles mean that memory is short.
        layer = current_layer()
        keep_chunk_states = layer is not None and layer.mlp_tiles == 1
        return self.form(module, x, batch.recurrence.boundaries or batch.recurrence, keep_chunk_states)


def as_scan_mixer(module: nn.Module) -> FusedScanMixer | None:
    """Return the fused forward for `module`, if some form agrees with it."""
    if not isinstance(getattr(module, "conv1d", None), nn.Conv1d) or any(map(buffer_slots, _direct(module))):
        return None
    if (kind := _kind_of(module)) not in _verdicts:
        _verdicts[kind] = _agreeing_form(module)
    return None if (form := _verdicts[kind]) is None else FusedScanMixer(form)


def _direct(module: nn.Module) -> list[nn.Module]:
    """Return the mixer, and those children whose parameters a form reads without calling them."""
    return [module, *(child for name, child in module.named_children() if name in ("conv1d", "forget_gate"))]


def _has_wrapped_child(module: nn.Module) -> bool:
    """Return whether something has hooked or wrapped a child whose weights a form would read without calling it."""
    if has_own_forward(module.get_submodule("conv1d")):  # accelerate's wrapper, which fetches offloaded weights
        return True
    gate = getattr(module, "forget_gate", None)
    return gate is not None and (has_hooks(gate) or has_own_forward(gate) or "A_log" not in parameter_slots(gate))


def _kind_of(module: nn.Module) -> tuple[object, ...]:
    """Return what a probe depends on, so that a model's many equal layers are probed once."""
    kind: list[object] = [repr(getattr(module, "config", None))]
    for part in _direct(module):
        settings = {name: value for name, value in vars(part).items() if isinstance(value, _SETTINGS)}
        kind += type(part).forward, *child_slots(part), repr(settings | {"layer_idx": None})
    return tuple(kind)


def _agreeing_form(module: nn.Module) -> Form | None:
    forward = with_pytorch_functions(type(module).forward)
    if forward is None or not (forms := list(_likely_forms(module))):
        return None
    probe, scales = _miniature(module), torch.tensor([1.0, 1.0, 20.0, 0.01, 1.0, 1.0])  # extremes reveal a clamp
    x = torch.randn(1, len(scales), _PROBED_WIDTH) * scales[:, None]
    boundaries = Boundaries.of_lengths([len(scales)], "cpu")
    run_stock = functools.cache(lambda: forward(probe, x))
    for form in forms:
        if agrees(run_stock, functools.partial(form, probe, x, boundaries, False), _TOLERANCE):
            return form
    return None


def _likely_forms(module: nn.Module) -> Iterator[Form]:
    """Yield the forms that would use each of the module's children, and need no other."""
    children, paths = set(child_slots(module)) - {"act"}, dict(module.named_modules()).keys()
    if children == _MAMBA2_CHILDREN:
        yield Mamba2Form()
    if (key_dim := next((name for name in _KEY_DIMS if hasattr(module, name)), None)) is None:
        return
    inputs: list[tuple[Projections, str | None]] = [(InterleavedProjections(), "")]
    for qkv, gate, beta, (decay, owner) in itertools.product(_QKV, _OUTPUT_GATES, _BETAS, _DECAYS):
        inputs.append((SeparateProjections(qkv, gate, beta, decay), owner))
    for (projections, owner), norm, out in itertools.product(inputs, _NORMS, _OUTS):
        used = projections.paths() | {norm, out, "conv1d"}
        if used <= paths and {path.split(".")[0] for path in used} == children:
            for beta_scale in 1.0, 2.0:  # the latter lets a state's eigenvalues be negative
                yield DeltaRuleForm(projections, owner, beta_scale, norm, out, key_dim)


def _miniature(module: Any, name: str = "") -> Any:
    """Return a copy of a mixer with random weights on the CPU, which takes and returns `_PROBED_WIDTH` values."""
    if hasattr(module, "in_features"):
        if name in _OUTS:
            return nn.Linear(module.in_features, _PROBED_WIDTH)
        return nn.Linear(module.in_features if name in _SECOND_OF_A_PAIR else _PROBED_WIDTH, module.out_features)
    if name in _NORMS:
        return _StandInNorm()
    parameters = {key: _random_like(key, value) for key, value in parameter_slots(module).items()}
    children = {key: _miniature(child, key) for key, child in child_slots(module).items()}
    copy = shallow_copy(module, children=children, parameters=parameters)
    vars(copy).update(vars(nn.Module()) | {key: vars(copy)[key] for key in ("_modules", "_parameters")})  # no hooks
    vars(copy).pop("forward", None)
    return copy


def _random_like(name: str, parameter: Tensor | None) -> Any:
    if parameter is None:
        return None
    values = torch.randn(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 empties the parameter itself
    return values - 1 if name in ("A_log", "dt_bias") else values  # slow decays, so that earlier tokens count


class _StandInNorm(nn.Module):
    """Gives a result that depends on the order of its arguments and on their last dim, as a gated norm's does."""

    weight, variance_epsilon = None, 0.0  # Mamba2 offers these to a kernel that is not there

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return (x / (1 + x.abs()) * gate.sigmoid()).roll(1, -1)
