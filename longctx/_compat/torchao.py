"""What longctx uses of torchao's optimizers beyond their public interface."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from torchao.optim import AdamW8bit


def new_moment(optimizer: AdamW8bit, weight: Tensor, *, signed: bool) -> Tensor:
    """Return a zero moment for `weight`, as the optimizer would make it in its first step.

    Remove this when torchao can make its state before a step, for a checkpoint to fill.
    """
    return optimizer._new_buffer(weight.detach(), signed=signed)


def codes_and_scales(moment: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the tensors that hold an 8-bit moment, or None for a weight that is too small to be given one.

    Remove this when torchao's state can be saved without pickle.
    """
    return (moment.codes, moment.scale) if hasattr(moment, "codes") else None  # type: ignore[attr-defined]
