"""PyTorch's private `_foreach` operations, which handle a list of tensors in a few kernels."""

import torch
from torch import Tensor


def total_norm(tensors: list[Tensor]) -> Tensor:
    """Return the L2 norm of all the tensors together, summed in float32 whatever their dtype.

    Remove this when `torch.nn.utils.get_total_norm` takes a dtype: it gives bfloat16 tensors a bfloat16 norm.
    """
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)))


def scale_in_place(tensors: list[Tensor], factor: float) -> None:
    """Multiply each tensor by `factor`.

    Remove this when `torch.nn.utils.clip_grads_with_norm_` takes plain tensors, such as FSDP2's local shards.
    """
    torch._foreach_mul_(tensors, factor)
