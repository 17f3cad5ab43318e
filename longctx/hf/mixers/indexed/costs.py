"""What indexed attention costs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from longctx.hf.mixers.attention import Attention, visible_pairs
from longctx.hf.mixers.base import TokenMixer
from longctx.memory.layer_plan import Activations
from longctx_kernels.attention.sparse.settings import break_even_blocks

_INDEX_BYTES = 4
_MASKING_SLOWDOWN, _SCORING_SLOWDOWN = 1.2, 2.1  # against the dense kernels, as measured on an H100


@dataclass(frozen=True)
class IndexedAttention(Attention):
    """Attention on selected keys. The batch's `KeyBlocks` keep it within each document, and shard it."""

    selects: bool  # or else it takes an earlier layer's selection
    is_gated: bool  # whether q_proj also gives a gate for the output

    def flops(self, lengths: np.ndarray) -> float:
        return self.pair_flops * visible_pairs(lengths, self.shape.index_budget) + self._scoring_flops(lengths)

    def flops_in_as_much_time(self, lengths: np.ndarray) -> float:
        shape, size = self.shape, self.shape.index_block_size
        group = 1 if shape.latent_dims else shape.heads // shape.kv_heads
        # A query masks its whole span, unless gathering costs less.
        pairs = visible_pairs(lengths, size * break_even_blocks(self.selection_bytes // _INDEX_BYTES, group, size))
        return _MASKING_SLOWDOWN * self.pair_flops * pairs + _SCORING_SLOWDOWN * self._scoring_flops(lengths)

    def _scoring_flops(self, lengths: np.ndarray) -> float:
        """The indexer has no backward."""
        return self.selects * 2 * self.shape.index_width * visible_pairs(lengths) / self.shape.index_block_size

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


def reused_selection_bytes(mixers: Sequence[TokenMixer]) -> int:
    """Return a token's bytes of the selections that later layers reuse. As arguments, those stay on the GPU."""
    indexed = [mixer for mixer in mixers if isinstance(mixer, IndexedAttention)]
    return sum(one.selection_bytes for one, later in itertools.pairwise(indexed) if one.selects and not later.selects)
