"""What indexed attention costs."""

from dataclasses import dataclass

import numpy as np

from longctx.hf.mixers.attention import Attention, visible_pairs
from longctx.memory.layer_plan import Activations

_INDEX_BYTES = 4


@dataclass(frozen=True)
class IndexedAttention(Attention):
    """Attention on selected keys. The batch's `KeyBlocks` keep it within each document, and shard it."""

    selects: bool  # or else it takes an earlier layer's selection
    is_gated: bool  # whether q_proj also gives a gate for the output

    def flops(self, lengths: np.ndarray) -> float:
        shape = self.shape
        scoring = 2 * shape.index_width * visible_pairs(lengths) / shape.index_block_size  # it has no backward
        return self.pair_flops * visible_pairs(lengths, shape.index_budget) + self.selects * scoring

    def kept_bytes(self, value_bytes: int) -> list[int]:
        return [*super().kept_bytes(value_bytes), *([self.selection_bytes] if self.selects else [])]

    @property
    def selection_bytes(self) -> int:
        """For one token."""
        size = self.shape.index_block_size
        return _INDEX_BYTES * (self.shape.index_budget // size + (size > 1))

    def activations(self) -> Activations:
        # The backward also holds K and V in blocks, their gradients in float32, and the selection as bits.
        dense, more = super().activations(), 6 * self.shape.key_width + self.shape.index_budget
        gate = 3 * self.shape.query_width * self.is_gated  # before and after its sigmoid, and the gated output
        return Activations(dense.rest + gate, dense.in_attention + gate + more, dense.around_mlp + gate)
