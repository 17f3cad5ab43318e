"""What longctx must know of anything that moves information between tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from longctx.hf.model_info import LayerShape
from longctx.memory.layer_plan import Activations


@dataclass(frozen=True)
class TokenMixer(ABC):
    """One of a layer's token mixers, and what it costs.

    Every kind stops at a document's edge and can be sharded: attention by its `Spans`, and the others by the batch's
    `Recurrence`.
    """

    name: str
    shape: LayerShape

    @abstractmethod
    def flops(self, lengths: np.ndarray) -> float:
        """Return the FLOPs of a forward and backward pass over documents of these lengths, without its projections."""

    @abstractmethod
    def kept_bytes(self, value_bytes: int) -> list[int]:
        """Return, for one token, the bytes of each tensor that a checkpointed layer keeps so as not to mix twice."""

    @abstractmethod
    def activations(self) -> Activations:
        """Return its share of the layer's activations."""
