"""Sorting a router's choices into tiles of rows that share an expert, and summing each token's rows again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.experts.contract import Routing
from longctx_kernels.runtime import cdiv, launching_on, next_power_of_2

TILE = tl.constexpr(128)  # each expert's rows are padded to a multiple of this
_COMBINED_COLUMNS = tl.constexpr(1024)


def route(chosen: Tensor, experts: int) -> Routing:
    count = chosen.numel()
    keys = chosen.to(torch.int16 if experts < 2**14 else torch.int32)  # a radix sort takes a pass for each byte
    sorted_experts, order = keys.flatten().sort(stable=True)
    bounds = torch.searchsorted(sorted_experts, torch.arange(experts + 1, dtype=keys.dtype, device=keys.device))
    tiles = (count + min(experts, count) * (TILE.value - 1)) // TILE.value  # if each expert's last tile has one row
    routing = Routing(
        tokens=chosen.new_empty(tiles * TILE.value, dtype=torch.int32),
        choices=chosen.new_full((tiles * TILE.value,), -1, dtype=torch.int32),
        rows=chosen.new_full(chosen.shape, -1, dtype=torch.int32),
        starts=chosen.new_empty(experts + 1, dtype=torch.int32),
        tile_experts=chosen.new_empty(tiles, dtype=torch.int32),
    )
    with launching_on(chosen.device):
        _fill_tile[(tiles,)](
            order, bounds, *routing, chosen.shape[1], experts, next_power_of_2(experts + 1), enable_fp_fusion=True
        )
    return routing


def combine(routing: Routing, rows: Tensor) -> Tensor:
    (tokens, top_k), width = routing.rows.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    with launching_on(rows.device):
        _combine[(tokens * cdiv(width, _COMBINED_COLUMNS.value),)](
            rows, routing.rows, out, top_k, width, enable_fp_fusion=True
        )
    return out


@triton.jit
def _fill_tile(
    order_ptr: tl.tensor, bounds_ptr: tl.tensor, tokens_ptr: tl.tensor, choices_ptr: tl.tensor, rows_ptr: tl.tensor,
    starts_ptr: tl.tensor, tile_experts_ptr: tl.tensor, TOP_K: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:  # fmt: skip
    """Expert e's choices are `order[bounds[e]:bounds[e + 1]]`. A tile beyond the last expert's gets expert EXPERTS."""
    tile, experts = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS)
    firsts = tl.load(bounds_ptr + experts, experts < EXPERTS, 0).to(tl.int32)
    stops = tl.load(bounds_ptr + experts + 1, experts < EXPERTS, 0).to(tl.int32)
    padded = tl.cdiv(stops - firsts, TILE) * TILE
    starts = tl.cumsum(padded, 0) - padded
    if tile == 0:
        tl.store(starts_ptr + experts, starts, experts <= EXPERTS)
    expert = tl.sum(((starts + padded <= tile * TILE) & (experts < EXPERTS)).to(tl.int32), 0)
    tl.store(tile_experts_ptr + tile, expert)

    rows = tile * TILE + tl.arange(0, TILE)
    places = rows + tl.sum(tl.where(experts == expert, firsts - starts, 0), 0)
    real = places < tl.sum(tl.where(experts == expert, stops, 0), 0)
    choices = tl.load(order_ptr + places, real, -1).to(tl.int32)
    tl.store(choices_ptr + rows, choices)
    tl.store(tokens_ptr + rows, tl.where(real, choices // TOP_K, -1))
    tl.store(rows_ptr + choices, rows, real)


@triton.jit
def _combine(
    values_ptr: tl.tensor, rows_ptr: tl.tensor, out_ptr: tl.tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + _COMBINED_COLUMNS - 1) // _COMBINED_COLUMNS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * _COMBINED_COLUMNS + tl.arange(0, _COMBINED_COLUMNS)
    total = tl.zeros([_COMBINED_COLUMNS], tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(rows_ptr + token * TOP_K + choice).to(tl.int64)
        total += tl.load(values_ptr + row * WIDTH + columns, columns < tl.where(row >= 0, WIDTH, 0), 0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, total, columns < WIDTH)
