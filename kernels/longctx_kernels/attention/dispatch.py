"""Chooses the fastest backend that can run a call, and says why when that is not the usual one."""

import importlib
from typing import cast

import torch
from torch import Tensor

from longctx_kernels import runtime
from longctx_kernels.attention.contract import Backend, Problem

BACKENDS = ("hopper", "triton", "torch")  # fastest first


def choose_backend(problem: Problem, requested: str | None) -> str:
    """The requested backend, or else the fastest that can run `problem`."""
    if requested is not None:
        if obstacle := _obstacle(requested, problem):
            raise NotImplementedError(f"the {requested} backend cannot run this attention: {obstacle}")
        return requested
    if problem.fp8:
        return _backend_for_fp8(problem)
    passed_over = None
    for name in BACKENDS[BACKENDS.index(_usual_backend(problem.q)) :]:
        if (obstacle := _obstacle(name, problem)) is None:
            break
        passed_over = f"{name} ({obstacle})"
    if passed_over:
        runtime.say_once(f"attention runs on the slower {name} backend instead of {passed_over}")
    return name


def load_backend(name: str) -> Backend:
    """Imported on first use, because two of the three need Triton."""
    return cast(Backend, importlib.import_module(f"longctx_kernels.attention.{name}"))


def _backend_for_fp8(problem: Problem) -> str:
    """On a GPU a slow stand-in would defeat the purpose."""
    if problem.q.device.type == "cpu":
        runtime.say_once("on a CPU, FP8 attention is emulated: it rounds as on an H100, and is no faster")
        return "torch"
    if obstacle := _obstacle("hopper", problem):
        raise NotImplementedError(f"FP8 attention cannot run here: {obstacle}")
    if problem.q.shape[2] <= 64:
        runtime.say_once("at head dims up to 64, FP8 attention is slower than 16 bits")
    return "hopper"


def _usual_backend(q: Tensor) -> str:
    if q.device.type == "cpu":
        return "torch"
    return "hopper" if runtime.is_hopper(q.device) else "triton"


def _obstacle(backend: str, problem: Problem) -> str | None:
    q, dim, value_dim = problem.q, problem.q.shape[2], problem.v.shape[2]
    if backend == "torch":
        return None
    if reason := runtime.why_no_triton(q.device, q.dtype):
        return reason
    if max(dim, value_dim) > 256:
        return f"it takes head dims up to 256, not {max(dim, value_dim)}"
    if backend == "triton":
        return "it has no FP8" if problem.fp8 else None
    if not runtime.is_hopper(q.device) or runtime.INTERPRETED:
        return "it needs an H100 or H200"
    if q.dtype == torch.float32:
        return "it takes bfloat16 and float16, not float32"
    if problem.dropout or problem.slopes is not None:
        return "it has no dropout and no ALiBi"
    if dim % 8 or value_dim % 8:
        return f"it takes head dims that are multiples of 8, not {dim if dim % 8 else value_dim}"
    return None
