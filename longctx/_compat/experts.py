"""The private names of transformers' experts interface. Each can go once the interface has a public one for it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def interface_activation(experts: Any) -> Callable[[Tensor], Tensor]:
    """Return the function that the interface applies between the two projections."""
    return experts._apply_gate if experts.has_gate else experts.act_fn


def post_norm_of(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return the norm of each expert's output, if there is one. It takes the rows and their experts."""
    return experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None
