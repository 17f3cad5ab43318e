"""The operands of the backward's first two products: Q and K for the scores, dO and V for dP.

With `fp8` these are in 8 bits. The other three products take the originals, whose tiles ride on the same barriers.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.compat import tma_load
from longctx_kernels.attention.hopper.pipeline import Pipeline
from longctx_kernels.attention.hopper.quantize import quantize, quantize_inputs
from longctx_kernels.attention.hopper.tiles import load_tile, tile_layout
from longctx_kernels.attention.quantize import FP8


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    scales: tuple[Tensor | None, ...] = (None,) * 4  # of each, in the same order


def score_operands(problem: Problem, d_out: Tensor) -> Operands:
    """Return Q, K, V and dO, quantized if the problem asks for FP8. TMA can address all four."""
    if not problem.fp8:
        return Operands(problem.q, problem.k, problem.v, d_out)
    q, k, v = quantize_inputs(problem, v_in_slabs=False)
    do = quantize(d_out, problem.lo, problem.hi, FP8)
    return Operands(q.values, k.values, v.values, do.values, (q.scales, k.scales, v.scales, do.scales))


@gluon.jit
def allocate_originals(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate shared memory for the 16-bit tiles that travel beside the 8-bit ones."""
    ROWS: gl.constexpr = source.block_type.shape[1]
    WIDTH: gl.constexpr = source.block_type.shape[2]
    return gl.allocate_shared_memory(source.dtype, [STAGES, ROWS, WIDTH], tile_layout(16, WIDTH))


@gluon.jit
def load_operand(
    pipeline: Pipeline, originals: gl.shared_memory_descriptor, i: gl.tensor, source: tma.tensor_descriptor,
    original_source: tma.tensor_descriptor, head: gl.tensor, first: gl.tensor, MORE_BYTES: gl.constexpr = 0,
) -> gl.shared_memory_descriptor:  # fmt: skip
    """Start loading a tile as `load_tile` does, and its 16-bit original too if `originals` is given."""
    if originals is None:
        arrival = load_tile(pipeline, i, source, head, first, MORE_BYTES)
    else:
        arrival = load_tile(pipeline, i, source, head, first, MORE_BYTES + original_source.block_type.nbytes)
        tile = originals.index(pipeline.slot(i)).reshape(original_source.block_type.shape)
        tma_load(original_source, [head, first, 0], arrival, tile)
    return arrival
