"""The experts' operations in plain PyTorch, one expert at a time: for CPUs, for float64, and to test the kernels."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels.experts.activation import Activation
from longctx_kernels.experts.contract import Routing, Update

RANK_MULTIPLE = 1
_FP8 = torch.float8_e4m3fn


def route(chosen: Tensor, experts: int) -> Routing:
    row_experts, choices = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(row_experts, torch.arange(experts + 1, device=chosen.device))
    rows = choices.argsort().view(chosen.shape).masked_fill(chosen >= experts, -1)
    choices = choices.masked_fill(row_experts >= experts, -1)
    return Routing(choices // chosen.shape[1], choices, rows, starts, row_experts)


def multiply(routing: Routing, x: Tensor, weight: Tensor, gathered: bool, update: Update | None, fp8: bool) -> Tensor:
    out = x.new_zeros(len(routing.tokens), weight.shape[2])
    for expert, rows in _rows_by_expert(routing):
        left, right = _read(routing, x, rows, gathered), weight[expert]
        out[rows] = _rounded_to_fp8(left, 1) @ _rounded_to_fp8(right, 0) if fp8 else left @ right
        if update is not None:
            out[rows] += update.low_rank[rows] @ update.factor[expert]
    return out


def sum_outer_products(
    routing: Routing, left: Tensor, right: Tensor, gathered: tuple[bool, bool], dtype: torch.dtype
) -> Tensor:
    out = left.new_zeros(len(routing.starts) - 1, left.shape[1], right.shape[1], dtype=dtype)
    for expert, rows in _rows_by_expert(routing):
        out[expert] = _read(routing, left, rows, gathered[0]).T @ _read(routing, right, rows, gathered[1])
    return out


def activate(projected: Tensor, scales: Tensor | None, activation: Activation) -> Tensor:
    hidden = activation(projected)
    return (hidden if scales is None else hidden * scales[:, None]).to(projected.dtype)


def combine(routing: Routing, rows: Tensor) -> Tensor:
    return functional.pad(rows, (0, 0, 0, 1))[routing.rows].sum(1)  # row -1 is the row of zeros


def _rows_by_expert(routing: Routing) -> list[tuple[int, slice]]:
    bounds = itertools.pairwise(routing.starts.tolist())
    return [(expert, slice(start, stop)) for expert, (start, stop) in enumerate(bounds) if start < stop]


def _read(routing: Routing, x: Tensor, rows: slice, gathered: bool) -> Tensor:
    return x[routing.tokens[rows]] if gathered else x[rows]


def _rounded_to_fp8(x: Tensor, dim: int) -> Tensor:
    """Round as the kernels do, with a scale for each vector along `dim`. It is a power of two, and so adds no error."""
    largest = x.abs().amax(dim, keepdim=True).float().clamp(min=1e-12)
    scale = (largest / torch.finfo(_FP8).max).log2().ceil().exp2()
    return ((x / scale).to(_FP8).float() * scale).to(x.dtype)
