"""Attention as a token mixer. `attention_function.py` runs it."""

import numpy as np

from longctx.hf.mixers.base import TokenMixer
from longctx.memory.layer_plan import Activations

_LSE_BYTES = 4


def visible_pairs(lengths: np.ndarray, most: int | None = None) -> float:
    """Return the pairs of a query and a key in causal attention, where a query sees `most` keys at most."""
    reach = lengths if most is None else np.minimum(lengths, most)
    return float((reach * (reach + 1) / 2 + (lengths - reach) * reach).sum())


class Attention(TokenMixer):
    """Spans keep each query within its document and off padding, and Ulysses and the ring shard it."""

    def flops(self, lengths: np.ndarray) -> float:
        if (chunk := self.shape.chunk) is not None:
            lengths = np.append(lengths % chunk, np.full((lengths // chunk).sum(), chunk))
        return self.pair_flops * visible_pairs(lengths, self.shape.window)

    def flops_in_as_much_time(self, lengths: np.ndarray) -> float:
        """Return the FLOPs that the dense kernels do in the time that this takes."""
        return self.flops(lengths)

    @property
    def pair_flops(self) -> int:
        """For a query and a key: two products forward, and four backward."""
        return 6 * (self.shape.query_width + self.shape.output_width)

    def kept_bytes(self, value_bytes: int) -> list[int]:
        return [value_bytes * self.shape.output_width, _LSE_BYTES * self.shape.heads]

    def activations(self) -> Activations:
        queries, keys = self.shape.query_width, self.shape.key_width
        return Activations(rest=queries + 2 * keys, in_attention=5 * queries + 4 * keys, around_mlp=queries + 2 * keys)
