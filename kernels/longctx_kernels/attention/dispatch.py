"""Chooses the fastest backend that can run a call, and says once why a faster one was passed over.

A backend whose kernels fail to import or compile, as Gluon's may after a Triton release, is passed over from then on.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from longctx_kernels import runtime
from longctx_kernels.attention import cudnn, hopper, triton
from longctx_kernels.attention import torch as plain
from longctx_kernels.attention.contract import Backend, BackwardInParts, Kernels, Options, Problem

Result = TypeVar("Result")

BACKENDS: dict[str, Backend] = {"hopper": hopper, "cudnn": cudnn, "triton": triton, "torch": plain}  # fastest first

_failed: set[tuple[object, ...]] = set()  # variants, from `_variant`
_first_errors: dict[str, str] = {}  # one for each backend, so that it is reported once
_tried_in_parts: set[tuple[object, ...]] = set()


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse` from the fastest backend that works."""
    return _run(problem, lambda name: kernels_for(name, problem).forward(problem))


def backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v from the fastest backend that works."""
    return _run(problem, lambda name: kernels_for(name, problem).backward(problem, out, lse, d_out, d_lse))


def choose_backward_in_parts(problem: Problem) -> type[BackwardInParts] | None:
    """Return the chosen backend's own backward in parts, if it has one for `problem` and that works."""

    def tried(name: str) -> type[BackwardInParts] | None:
        in_parts = kernels_for(name, problem).backward_in_parts
        if in_parts is None or not in_parts.takes(problem):
            return None
        if _variant(name, problem) not in _tried_in_parts:  # half-way around a ring is too late to change backends
            _run_on_one_token(in_parts, problem)
            _tried_in_parts.add(_variant(name, problem))
        return in_parts

    return _run(problem, tried)


def choose_backend(problem: Problem) -> str:
    """Return the name of the backend that `problem` insists on, or else of the fastest that can run it."""
    if problem.backend is not None:
        if reason := BACKENDS[problem.backend].why_not(problem):
            raise NotImplementedError(f"the {problem.backend} backend cannot run this attention: {reason}")
        return problem.backend
    if problem.fp8:
        return _backend_for_fp8(problem)
    passed_over = None
    for name, backend in BACKENDS.items():
        if backend.is_default_on(problem.q.device):
            has_failed = _failed and _variant(name, problem) in _failed
            if (reason := _first_errors[name] if has_failed else backend.why_not(problem)) is None:
                break
            passed_over = passed_over or f"{name} ({reason})"
    if passed_over:
        runtime.say_once(f"attention runs on the slower {name} backend instead of {passed_over}")
    return name


def backend_for(
    head_dim: int, dtype: torch.dtype, device: torch.device, options: Options, value_dim: int | None = None
) -> str:
    """Return the backend that attention of this kind would run on, before any of its tensors exist.

    Raises NotImplementedError, with the reason, if `options` insist on a backend or on FP8 that cannot run it.
    """
    check_backend_name(options.backend)
    q, v = (torch.empty(0, 1, dim, dtype=dtype, device=device) for dim in (head_dim, value_dim or head_dim))
    bounds = q.new_empty(0, dtype=torch.int32)
    problem = Problem(q, q, v, bounds, bounds, **replace(options, scale=1.0).keywords())
    return choose_backend(problem.with_torch_settings())


def check_backend_name(name: str | None) -> None:
    """Raise ValueError unless `name` is None or a backend's."""
    if name is not None and name not in BACKENDS:
        raise ValueError(f"the attention backend must be one of {', '.join(BACKENDS)}, not {name!r}")


@functools.cache
def load_backend(name: str) -> Kernels:
    """Import a backend's kernels on first use, and return them."""
    return BACKENDS[name].load()


def kernels_for(name: str, problem: Problem) -> Kernels:
    """Return a backend's entry points for `problem`. On a GPU, a selection adds the kernels that gather keys."""
    if problem.indices is None or name == "torch":
        return load_backend(name)
    from longctx_kernels.attention.sparse.plan import with_selection

    return with_selection(load_backend(name))


def _run(problem: Problem, step: Callable[[str], Result]) -> Result:
    """Return `step` of the chosen backend's name, choosing again for as long as backends fail."""
    while True:
        name = choose_backend(problem)
        try:
            with runtime.launching_on(problem.q.device):
                return step(name)
        except Exception as error:  # a Triton release can break a kernel with an error of any type
            has_no_other = problem.backend is not None or problem.fp8 or name == "torch"
            if has_no_other or runtime.is_device_error(error) or _variant(name, problem) in _failed:
                raise
            _first_errors.setdefault(name, f"its kernels failed to load or compile: {runtime.summary_of(error)}")
            _failed.add(_variant(name, problem))


def _variant(name: str, problem: Problem) -> tuple[object, ...]:
    """Return what decides which of a backend's kernels a call compiles."""
    q, v = problem.q, problem.v
    features = problem.softcap, problem.deterministic, *(t is None for t in problem.tensors())
    return name, q.device, q.dtype, q.shape[1:], v.shape[1:], *features


def _run_on_one_token(in_parts: type[BackwardInParts], problem: Problem) -> None:
    """Compile all the kernels of a backward in parts."""
    lo = problem.lo.new_zeros(1)
    token = replace(problem, q=problem.q[:1], k=problem.k[:1], v=problem.v[:1], lo=lo, hi=lo + 1)
    heads, value_dim = problem.q.shape[1], problem.v.shape[2]
    out, lse = problem.q.new_zeros(1, heads, value_dim), problem.q.new_zeros(heads, 1, dtype=torch.float32)
    parts = in_parts(token, out, lse, out, None)
    parts.add(token)
    parts.query_gradient()


def _backend_for_fp8(problem: Problem) -> str:
    """Choose for FP8, which on a GPU has no fallback: a slow one would defeat its purpose."""
    if problem.q.device.type == "cpu":
        runtime.say_once("on a CPU, FP8 attention is emulated: it rounds as on an H100, and is no faster")
        return "torch"
    if reason := hopper.why_not(problem):
        raise NotImplementedError(f"FP8 attention cannot run here: {reason}")
    if problem.q.shape[2] <= 64:
        runtime.say_once("at head dims up to 64, FP8 attention is slower than 16 bits")
    return "hopper"
