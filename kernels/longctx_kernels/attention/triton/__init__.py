"""The `triton` backend: portable FlashAttention-2 kernels, deterministic in both directions."""

import torch

from longctx_kernels import runtime
from longctx_kernels.attention.contract import Kernels, Problem

MAX_HEAD_DIM = 512
MAX_SELECTING_HEAD_DIM = 256


def is_default_on(device: torch.device) -> bool:
    return device.type != "cpu"


def why_not(problem: Problem) -> str | None:
    """Return the reason that these kernels cannot run `problem`, or None if they can."""
    if reason := runtime.why_no_triton(problem.q.device, problem.q.dtype):
        return reason
    if (dim := max(problem.q.shape[2], problem.v.shape[2])) > MAX_HEAD_DIM:
        return f"it takes head dims up to {MAX_HEAD_DIM}, not {dim}"
    if problem.indices is not None and dim > MAX_SELECTING_HEAD_DIM:
        return f"with selected keys it takes head dims up to {MAX_SELECTING_HEAD_DIM}, not {dim}"
    return "it has no FP8" if problem.fp8 else None


def load() -> Kernels:
    from longctx_kernels.attention.triton.backward import backward
    from longctx_kernels.attention.triton.forward import forward

    return Kernels(forward, backward)
