"""What longctx must know of anything that moves information between tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from longctx.hf.model_info import LayerShape
from longctx.memory.layer_plan import Activations


@dataclass(frozen=True)
class TokenMixer(ABC):
    """One layer's token mixer. It says how it stops at a document's edge, how it is sharded, and what it costs.

    A batch that needs what a mixer cannot do is refused, with the mixer's `name`.
    """

    name: str  # completes "this model has ..."
    shape: LayerShape

    stops_at_document_edges: ClassVar[bool]  # so that rows can be packed
    skips_padding: ClassVar[bool]  # otherwise each row's padding is moved to its end
    can_be_sharded: ClassVar[bool]  # by sequence parallelism

    @abstractmethod
    def flops(self, lengths: np.ndarray) -> float:
        """Return the FLOPs of a forward and backward pass over documents of these lengths, without its projections."""

    @abstractmethod
    def kept_bytes(self, value_bytes: int) -> list[int]:
        """Return, for one token, the bytes of each tensor that a checkpointed layer keeps so as not to mix twice."""

    @abstractmethod
    def activations(self) -> Activations:
        """Return its share of the layer's activations."""
