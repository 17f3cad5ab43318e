"""Recognising the experts' activation by running it on a few CPU numbers."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from longctx._compat.torch import shallow_copy
from longctx.hf.layers.experts.interface import activation_of, layout_of
from longctx_kernels.experts import Activation

_HUGE = 1e6  # beyond any clamp


def recognised_activation(experts: Any) -> Activation | None:
    """Return the kernels' activation that computes what these experts' does, or None if there is none."""
    children = {name: copy.deepcopy(child) for name, child in experts.named_children() if not list(child.parameters())}
    stock = activation_of(shallow_copy(experts, children=children).train())  # so that any dropout shows
    scales = torch.tensor([0.1, 1, 3, 10, 100, _HUGE], dtype=torch.float64)
    x = torch.randn(len(scales), 128, dtype=torch.float64) * scales[:, None]
    try:
        expected = stock(x.clone())
        candidates = list(_candidates(stock, layout_of(experts).has_gate))
    except Exception:  # whatever cannot run on the probe is not what we are looking for
        return None
    return next((activation for activation in candidates if _agree(activation(x), expected)), None)


def _candidates(stock: Callable[[Tensor], Tensor], has_gate: bool) -> Iterator[Activation]:
    """Yield each kind of activation, with the constants that `stock` must have if it is of that kind."""

    def at(gate: float, up: float) -> Tensor:
        return stock(torch.tensor([[gate, up] if has_gate else [gate]], dtype=torch.float64))[0, 0]

    offset = float(has_gate and at(1, 0) != 0)
    limit = _rounded(at(1, _HUGE) / at(1, 1) * (1 + offset) - offset) if has_gate else _HUGE
    alpha = _rounded(-torch.logit(-at(-1, 1) / (1 + offset)))
    layouts: Any = ("halves", "interleaved") if has_gate else ("ungated",)
    functions: Any = (("swish", alpha), ("gelu_tanh", 1.0), ("relu2", 1.0))
    for layout, (function, slope), clamps_after in itertools.product(layouts, functions, (False, True)):
        yield Activation(function, layout, slope, offset, limit if limit < _HUGE else None, clamps_after)


def _rounded(measured: Tensor) -> float:
    """Return a measured constant as a config would give it."""
    return float(f"{measured.item():.5g}")


def _agree(got: Tensor, expected: Tensor) -> bool:
    """Return whether each row is the same, to float32's rounding, which some models compute in."""
    return got.shape == expected.shape and bool(((got - expected).norm(dim=1) <= 1e-6 * expected.norm(dim=1)).all())
