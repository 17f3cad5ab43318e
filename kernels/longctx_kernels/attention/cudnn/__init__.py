"""The `cudnn` backend: cuDNN's fused attention, through PyTorch, on the dense blocks of a mask.

cuDNN takes only whole rectangles and causal triangles. `plan.py` finds those that are worth it in the spans, and the
`triton` backend's kernels compute what they leave.
"""

import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from longctx_kernels import runtime
from longctx_kernels.attention.contract import Kernels, Problem


def is_default_on(device: torch.device) -> bool:
    """From Blackwell on, and on Hopper in case the `hopper` backend fails."""
    return _is_nvidia(device) and runtime.capability(device) >= (9, 0)


def why_not(problem: Problem) -> str | None:
    """Return the reason that cuDNN cannot run `problem`, or None if it can."""
    q, dim, value_dim = problem.q, problem.q.shape[2], problem.v.shape[2]
    if reason := runtime.why_no_triton(q.device, q.dtype):
        return reason
    if not _is_nvidia(q.device):
        return "it needs an NVIDIA GPU"
    if q.dtype == torch.float32:
        return "it takes bfloat16 and float16, not float32"
    if problem.dropout or problem.slopes is not None:
        return "it has no dropout and no ALiBi"
    if problem.softcap is not None:
        return "it has no softcap"
    if problem.indices is not None:
        return "it takes no selected keys"
    if problem.fp8:
        return "it has no FP8"
    if problem.deterministic:
        return "its backward is not deterministic"
    if dim % 8 or value_dim % 8:
        return f"it takes head dims that are multiples of 8, not {dim if dim % 8 else value_dim}"
    if not _pytorch_offers(q.device, q.dtype, dim, value_dim):
        return f"PyTorch has no cuDNN attention on this GPU for keys of dim {dim} and values of dim {value_dim}"
    return None


def load() -> Kernels:
    from longctx_kernels.attention.cudnn.run import backward, forward

    return Kernels(forward, backward)


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


@functools.cache
def _pytorch_offers(device: torch.device, dtype: torch.dtype, dim: int, value_dim: int) -> bool:
    """Ask PyTorch, which knows what each cuDNN release runs correctly on each GPU, about a small training call."""
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        q, k, v = (
            torch.empty(1, 1, 128, width, device=device, dtype=dtype, requires_grad=True)
            for width in (dim, dim, value_dim)
        )
        call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, True, False)
        return torch.backends.cuda.can_use_cudnn_attention(call)
