"""Attention as a token mixer. `attention_function.py` runs it."""

import numpy as np

from longctx.hf.mixers.base import TokenMixer
from longctx.memory.layer_plan import Activations

_LSE_BYTES = 4


class Attention(TokenMixer):
    """Spans keep each query within its document and off padding, and Ulysses and the ring shard it."""

    def flops(self, lengths: np.ndarray) -> float:
        reach = lengths if self.shape.window is None else np.minimum(lengths, self.shape.window)
        visible_pairs = float((reach * (reach + 1) / 2 + (lengths - reach) * reach).sum())
        return 12 * self.shape.query_width * visible_pairs  # two products forward, and four backward

    def kept_bytes(self, value_bytes: int) -> list[int]:
        return [value_bytes * self.shape.query_width, _LSE_BYTES * self.shape.heads]

    def activations(self) -> Activations:
        queries, keys = self.shape.query_width, self.shape.key_width
        return Activations(rest=queries + 2 * keys, in_attention=5 * queries + 4 * keys, around_mlp=queries + 2 * keys)
