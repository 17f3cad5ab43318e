"""What an evaluation needs of the model and of the processes that hold it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from longctx.data.steps import Step, Steps

# Returns the greedy continuation of a prompt by a number of tokens, or None if its KV cache does not fit.
Generate = Callable[[Tensor, int], Tensor | None]


class Scores(NamedTuple):
    loss: float  # of the whole step, as training would report it
    # The rest has one entry for each of this rank's targets.
    positions: Tensor  # in the target's document
    losses: Tensor
    missed: Tensor  # whether the model's first choice was another token


class Scorer(Protocol):
    """A model that may be spread over several ranks. All of them call each method."""

    data_rank: int  # this rank's data-parallel group
    data_size: int  # how many of those there are

    def score(self, step: Step) -> Scores:
        """Run the step's forward passes, without dropout."""

    def preferences(self, steps: Steps) -> dict[str, float]:
        """Return DPO's loss and metrics over the pairs of all these steps."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum over all ranks."""
