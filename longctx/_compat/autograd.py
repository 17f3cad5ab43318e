"""What longctx uses of autograd beyond its public interface. Each can go once PyTorch has a public name for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node


def current_saved_tensors_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """Return the pack and unpack functions of the innermost `saved_tensors_hooks`, if there is one."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def creation_order(node: Node) -> int:
    """Return a number that is larger for each node that the same thread has created later."""
    return node._sequence_nr()
