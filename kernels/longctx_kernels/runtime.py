"""What this machine can run, and how a slower path is announced."""

import contextlib
import functools
import importlib.util
import logging
import os

import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

_ALREADY_THERE = contextlib.nullcontext()


def why_no_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return the reason that Triton kernels cannot run on such tensors, or None if they can."""
    if not HAS_TRITON:
        return "Triton is not installed"
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"it does not take {dtype}"
    if INTERPRETED:
        return "Triton's interpreter gets bfloat16 wrong" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return f"the tensors are on {device.type}, not on a CUDA or ROCm GPU"
    if capability(device) < (8, 0):
        return "Triton needs a GPU of compute capability 8.0 or later"
    return None


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Return a context that makes `device` current, since Triton launches there wherever its arguments live."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else _ALREADY_THERE


# Triton's own two go through its compiler's wrappers, which shows in a decoding step.
def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and capability(device) == (9, 0)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Return the GPU's count of multiprocessors, or 1 on a CPU, where kernels are only compiled."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@functools.cache
def say_once(message: str) -> None:
    logging.getLogger("longctx").warning("longctx: %s", message)


def is_device_error(error: Exception) -> bool:
    """Return whether the GPU ran out of memory or faulted, which says nothing about the kernel that raised."""
    return isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or "Triton Error [CUDA]" in str(error)


def summary_of(error: Exception) -> str:
    """Return an error in one line: its last, since a compiler's first lines quote the source."""
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line[:300]}"


def fuses(tensor: torch.Tensor) -> bool:
    """Return whether a layer runs its Triton kernel on `tensor`, rather than its PyTorch twin."""
    if torch.compiler.is_compiling() or tensor.numel() == 0:  # the compiler fuses the twin by itself
        return False
    reason = why_no_triton(tensor.device, tensor.dtype)
    if reason and tensor.is_cuda:
        say_once(f"norms, RoPE, activations and the loss run unfused: {reason}")
    return reason is None


def launch_bound(tensor: torch.Tensor) -> bool:
    """Return whether a pass over `tensor` takes less time than Triton needs to launch it, as in a decoding step."""
    return not torch.is_grad_enabled() and tensor.numel() <= 2**22


def as_rows(tensor: torch.Tensor | None) -> tuple[torch.Tensor | None, int]:
    """Return a tensor as contiguous rows of its last dim, and their stride. It is copied only if no view will do."""
    if tensor is None:
        return None, 0
    rows = (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).reshape(-1, tensor.shape[-1])
    return rows, rows.stride(0)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in float32, unless it is in float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def wants_gradient(*tensors: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_traced() -> bool:
    """Return whether something compiles, transforms or watches PyTorch's ops, and so must see a custom op run."""
    if torch.compiler.is_compiling():
        return True
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


def require(condition: torch.Tensor, message: str) -> None:
    """Raise ValueError unless `condition`. On a GPU the device asserts it, so the host does not wait."""
    if torch.compiler.is_compiling() or condition.device.type in ("cuda", "meta"):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
