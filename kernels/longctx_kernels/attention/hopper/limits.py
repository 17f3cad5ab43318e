"""What the `hopper` backend can run. Importing this needs neither Triton nor Gluon."""

import torch

from longctx_kernels import runtime
from longctx_kernels.attention.contract import Problem

MAX_HEAD_DIM = 512
MAX_FP8_HEAD_DIM = 256
MAX_SELECTING_HEAD_DIM = 256


def is_default_on(device: torch.device) -> bool:
    return runtime.is_hopper(device)


def why_not(problem: Problem) -> str | None:
    """Return the reason that these kernels cannot run `problem`, or None if they can."""
    q, dim, value_dim = problem.q, problem.q.shape[2], problem.v.shape[2]
    if reason := runtime.why_no_triton(q.device, q.dtype):
        return reason
    if not runtime.is_hopper(q.device) or runtime.INTERPRETED:
        return "it needs an H100 or H200"
    if max(dim, value_dim) > MAX_HEAD_DIM:
        return f"it takes head dims up to {MAX_HEAD_DIM}, not {max(dim, value_dim)}"
    if problem.fp8 and max(dim, value_dim) > MAX_FP8_HEAD_DIM:
        return f"in FP8 it takes head dims up to {MAX_FP8_HEAD_DIM}, not {max(dim, value_dim)}"
    if problem.indices is not None and max(dim, value_dim) > MAX_SELECTING_HEAD_DIM:
        return f"with selected keys it takes head dims up to {MAX_SELECTING_HEAD_DIM}, not {max(dim, value_dim)}"
    if q.dtype == torch.float32:
        return "it takes bfloat16 and float16, not float32"
    if problem.dropout or problem.slopes is not None:
        return "it has no dropout and no ALiBi"
    if dim % 8 or value_dim % 8:
        return f"it takes head dims that are multiples of 8, not {dim if dim % 8 else value_dim}"
    return None
