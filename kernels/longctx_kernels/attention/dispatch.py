"""Chooses the fastest backend that can run a call, and says once why a faster one was passed over."""

import functools

import torch
from torch import Tensor

from longctx_kernels import runtime
from longctx_kernels.attention import hopper, triton
from longctx_kernels.attention import torch as plain
from longctx_kernels.attention.contract import Backend, Kernels, Options, Problem

BACKENDS: dict[str, Backend] = {"hopper": hopper, "triton": triton, "torch": plain}  # fastest first


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse` from the backend that `choose_backend` names."""
    with runtime.launching_on(problem.q.device):
        return load_backend(choose_backend(problem)).forward(problem)


def backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v from the backend that `choose_backend` names."""
    with runtime.launching_on(problem.q.device):
        return load_backend(choose_backend(problem)).backward(problem, out, lse, d_out, d_lse)


def choose_backend(problem: Problem) -> str:
    """Return the name of the backend that `problem` insists on, or else of the fastest that can run it."""
    if problem.backend is not None:
        if reason := BACKENDS[problem.backend].why_not(problem):
            raise NotImplementedError(f"the {problem.backend} backend cannot run this attention: {reason}")
        return problem.backend
    if problem.fp8:
        return _backend_for_fp8(problem)
    passed_over: dict[str, str] = {}  # the fastest backend that gave each reason
    for name, backend in BACKENDS.items():
        if backend.is_default_on(problem.q.device):
            if (reason := backend.why_not(problem)) is None:
                break
            passed_over.setdefault(reason, name)
    if passed_over:
        others = " or ".join(f"{other} ({reason})" for reason, other in passed_over.items())
        runtime.say_once(f"attention runs on the slower {name} backend instead of {others}")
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
    return choose_backend(Problem(q, q, v, bounds, bounds, **options.keywords() | {"scale": 1.0}))


def check_backend_name(name: str | None) -> None:
    """Raise ValueError unless `name` is None or a backend's."""
    if name is not None and name not in BACKENDS:
        raise ValueError(f"the attention backend must be one of {', '.join(BACKENDS)}, not {name!r}")


@functools.cache
def load_backend(name: str) -> Kernels:
    """Import a backend's kernels on first use, and return them."""
    return BACKENDS[name].load()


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
