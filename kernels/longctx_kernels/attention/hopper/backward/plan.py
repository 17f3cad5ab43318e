"""The backward's plan: which kernels compute which gradients.

- Up to head dim 128, one kernel computes all three, in five matrix products. It adds dQ up in no fixed order, so a
  deterministic call leaves dQ to a second kernel, for seven.
- Up to 256, dQ always has its own kernel, for seven products. In FP8, so do dK and dV, for eight.
- Above that, `wide/` takes five products, by way of a scratch buffer.
"""

from torch import Tensor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.backward.key_gradients import key_gradients
from longctx_kernels.attention.hopper.backward.key_gradients_256 import key_gradients_256
from longctx_kernels.attention.hopper.backward.operands import Operands, score_operands
from longctx_kernels.attention.hopper.backward.query_gradient import query_gradient
from longctx_kernels.attention.hopper.backward.row_stats import RowStats, postprocess, preprocess
from longctx_kernels.attention.hopper.tiles import tile_width, tma_aligned, with_tma_aligned_inputs
from longctx_kernels.attention.hopper.wide import backward as wide


def backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return dQ, dK and dV."""
    problem, d_out, width = with_tma_aligned_inputs(problem), tma_aligned(d_out), _width(problem)
    operands = score_operands(problem, d_out)
    stats = preprocess(out, lse, operands.d_out, operands.scales[3], d_lse, width, _fits_one_kernel(problem))
    if width > 256:
        return wide.backward(problem, d_out, stats)
    dk, dv = _key_gradients(problem, d_out, operands, stats)
    if stats.dq is None:
        return query_gradient(problem, operands, stats), dk, dv
    del operands
    return postprocess(stats.dq, problem.q, problem.scale, width), dk, dv


class BackwardInParts:
    """The backward of one set of queries whose keys come in several parts, with one sum of dQ for them all."""

    def __init__(self, problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> None:
        self._problem, self._d_out = problem, tma_aligned(d_out)
        self._sums = preprocess(out, lse, self._d_out, None, d_lse, _width(problem), sums_dq=True)

    @staticmethod
    def takes(problem: Problem) -> bool:
        """Return whether the parts can share a sum of dQ. In 8 bits they cannot: each quantizes dO by its own spans."""
        return _fits_one_kernel(problem) and not problem.fp8

    def add(self, part: Problem) -> tuple[Tensor, Tensor]:
        """Add these keys' share to dQ, and return their dK and dV."""
        part = with_tma_aligned_inputs(part)
        return _key_gradients(part, self._d_out, score_operands(part, self._d_out), self._sums)

    def query_gradient(self) -> Tensor:
        """Return dQ, once all parts have been added."""
        assert self._sums.dq is not None
        return postprocess(self._sums.dq, self._problem.q, self._problem.scale, _width(self._problem))


def _key_gradients(problem: Problem, d_out: Tensor, operands: Operands, stats: RowStats) -> tuple[Tensor, Tensor]:
    if _width(problem) > 128 and not problem.fp8:
        return key_gradients_256(problem, d_out, stats)
    dk, dv = problem.k.new_empty(problem.k.shape), problem.v.new_empty(problem.v.shape)
    for wanted in [(dk, dv)] if _width(problem) <= 128 else [(dk, None), (None, dv)]:
        key_gradients(problem, d_out, operands, stats, *wanted)
    return dk, dv


def _fits_one_kernel(problem: Problem) -> bool:
    return _width(problem) <= 128 and not problem.deterministic


def _width(problem: Problem) -> int:
    return max(tile_width(problem.q), tile_width(problem.v))
