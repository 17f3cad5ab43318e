"""Giving one module a forward that finds longctx's convolution and scans among its globals.

Assigning to the real globals would change every model of the family, patched or not.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longctx._compat.transformers import kernel_function
from longctx.hf import implicit_state
from longctx.hf.layers.probing import probing
from longctx.hf.mixers.recurrent import functions
from longctx.hf.overrides import Forward, copy_function, under_decorators

CONVOLUTION, DELTA_RULE, KDA, MAMBA2, MAMBA = "convolution", "gated delta rule", "KDA", "Mamba2", "Mamba"


class _Replacement(NamedTuple):
    function: Forward
    kind: str | None = None
    probe: Callable[[], tuple[tuple[Any, ...], dict[str, Any]]] | None = None  # arguments on which both must agree


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float32)


def _delta_rule_probe(*decay_dims: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    decay, beta = -_normal(2, 5, 3, *decay_dims).abs(), _normal(2, 5, 3).sigmoid()
    return (*_normal(3, 2, 5, 3, 4), decay, beta), {"use_qk_l2norm_in_kernel": True}


def _mamba2_probe() -> tuple[tuple[Any, ...], dict[str, Any]]:
    (rate, skip, bias), (into, out_of) = _normal(3, 4), _normal(2, 2, 5, 2, 3)
    options = {"D": skip, "dt_bias": bias, "dt_softplus": True, "dt_limit": (0.3, 1.0)}
    return (_normal(2, 5, 4, 2), _normal(2, 5, 4), -rate.abs(), into, out_of, 4), options


def _one_token(stock: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Decode as transformers does. Some releases would call fla's kernel even on a CPU."""
    return (stock if x.is_cuda else inspect.unwrap(stock))(x, *args, **kwargs)


_REPLACEMENTS = {
    "causal_conv1d_fn": _Replacement(
        functions.convolution, CONVOLUTION, lambda: ((_normal(2, 3, 5), _normal(3, 4), _normal(3), "silu"), {})
    ),
    "torch_chunk_gated_delta_rule": _Replacement(functions.gated_delta_rule, DELTA_RULE, _delta_rule_probe),
    "chunk_kimi_delta_attention": _Replacement(functions.kda, KDA, lambda: _delta_rule_probe(4)),
    "mamba2_chunk_scan": _Replacement(functions.mamba2_scan, MAMBA2, _mamba2_probe),
    "mamba_selective_scan": _Replacement(functions.selective_scan, MAMBA),
    "mamba2_split_conv1d_scan_combined": _Replacement(functions.declined),
    "mamba_inner_fn": _Replacement(functions.declined),
    "torch_recurrent_gated_delta_rule": _Replacement(_one_token),
    "recurrent_kimi_delta_attention": _Replacement(_one_token),
}


class Replaced(NamedTuple):
    forward: Forward
    kinds: frozenset[str]  # of the functions in it that mix tokens


@functools.cache
def with_longctx_functions(forward: Forward) -> Replaced | None:
    """Return a class's forward on longctx's functions. None, if it calls none of them, or one that differs."""
    found: dict[str, Forward] = {}

    def replace(name: str, stock: Forward) -> Forward:
        found[name] = stock
        return functools.partial(_call, _REPLACEMENTS[name].function, stock)

    copy = _rebound(forward, replace)
    if copy is None or not all(_agrees(_REPLACEMENTS[name], inspect.unwrap(stock)) for name, stock in found.items()):
        return None
    return Replaced(copy, frozenset(filter(None, (_REPLACEMENTS[name].kind for name in found))))


@functools.cache
def with_pytorch_functions(forward: Forward) -> Forward | None:
    """Return a class's forward on transformers' own PyTorch functions, whichever packages are installed."""
    return _rebound(forward, lambda _name, stock: inspect.unwrap(stock))


def _call(function: Forward, stock: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if x.numel() == 0:  # speculative decoding may leave no token for the chunked scan
        return inspect.unwrap(stock)(x, *args, **kwargs)
    return function(stock, x, *args, **kwargs)


def _rebound(forward: Forward, replace: Callable[[str, Forward], Forward]) -> Forward | None:
    """Return a copy of `forward` in which the shared functions are replaced, also within its file's other functions."""

    def rebind(function: FunctionType) -> Forward | None:
        names, changed = function.__globals__, {}
        for name in function.__code__.co_names:
            called = kernel_function(names.get(name))
            if name in _REPLACEMENTS and callable(names.get(name)):
                changed[name] = replace(name, called or names[name])
            elif called and called.__module__ == function.__module__ and inspect.unwrap(called) is not function:
                changed |= {name: copy} if (copy := under_decorators(called, rebind)) else {}
        return copy_function(function, names | changed, function.__closure__) if changed else None

    return under_decorators(forward, rebind)


def _agrees(replacement: _Replacement, stock: Forward) -> bool:
    if replacement.probe is None:
        return True
    known = inspect.signature(replacement.function).parameters.keys() | {"kwargs"}
    if not inspect.signature(stock).parameters.keys() <= known:
        return False
    with probing(), torch.no_grad(), implicit_state.in_batch(None):
        args, kwargs = replacement.probe()
        results = stock(*args, **kwargs), replacement.function(stock, *args, **kwargs)
    want, got = (result[0] if isinstance(result, tuple) else result for result in results)
    return got.shape == want.shape and torch.allclose(got, want, rtol=1e-3, atol=1e-4)
