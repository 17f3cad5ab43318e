"""The backward's plan: which kernels compute which gradients.

Usually one kernel computes all three, in five matrix products. It adds dQ up in no fixed order, so a deterministic
call leaves dQ to a second kernel, for seven. Above head dim 128 the registers hold one gradient at a time, for eight.
"""

from torch import Tensor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.key_gradients import key_gradients
from longctx_kernels.attention.hopper.query_gradient import query_gradient
from longctx_kernels.attention.hopper.query_sums import finish, prepare
from longctx_kernels.attention.hopper.tiles import addressable, tile_width


def backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if fits_one_kernel(problem):
        gradients = OneKernelBackward(problem, out, lse, d_out, d_lse)
        dk, dv = gradients.add(problem)
        return gradients.query_gradient(), dk, dv

    problem, d_out, width = _addressable(problem), addressable(d_out), _width(problem)
    sums = prepare(out, lse, d_out, d_lse, width, sums_dq=False)
    dk, dv = problem.k.new_empty(problem.k.shape), problem.v.new_empty(problem.v.shape)
    for wanted in [(dk, dv)] if width <= 128 else [(dk, None), (None, dv)]:
        key_gradients(problem, d_out, sums, *wanted)
    return query_gradient(problem, d_out, sums), dk, dv


def fits_one_kernel(problem: Problem) -> bool:
    return _width(problem) <= 128 and not problem.deterministic


class OneKernelBackward:
    """The backward of one set of queries, whose keys may come in several parts."""

    def __init__(self, problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> None:
        self._problem, self._d_out = problem, addressable(d_out)
        self._sums = prepare(out, lse, self._d_out, d_lse, _width(problem), sums_dq=True)

    def add(self, part: Problem) -> tuple[Tensor, Tensor]:
        """Add these keys' share to dQ, and return their dK and dV."""
        dk, dv = part.k.new_empty(part.k.shape), part.v.new_empty(part.v.shape)
        key_gradients(_addressable(part), self._d_out, self._sums, dk, dv)
        return dk, dv

    def query_gradient(self) -> Tensor:
        assert self._sums.dq is not None
        return finish(self._sums.dq, self._problem.q, self._problem.scale, _width(self._problem))


def _width(problem: Problem) -> int:
    return max(tile_width(problem.q), tile_width(problem.v))


def _addressable(problem: Problem) -> Problem:
    return problem._replace(q=addressable(problem.q), k=addressable(problem.k), v=addressable(problem.v))
