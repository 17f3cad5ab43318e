"""What an evaluation needs of the model and of the processes that hold it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from longctx.data.steps import Step

# The greedy continuation of a prompt by so many tokens, or None if its KV cache does not fit.
Writer = Callable[[Tensor, int], Tensor | None]


class Scores(NamedTuple):
    loss: float  # of the whole step, as training would report it
    # The rest has one entry for each of this rank's targets.
    positions: Tensor  # in the target's document
    losses: Tensor
    missed: Tensor


class Scorer(Protocol):
    @property
    def data_place(self) -> tuple[int, int]:
        """This rank's data-parallel group, and how many there are."""

    def score(self, step: Step) -> Scores: ...

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks."""
