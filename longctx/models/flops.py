"""The arithmetic that a step needs, for MFU. Recomputation is not counted."""

import numpy as np
from torch import nn

from longctx.hf.mixers.finding import find_mixers
from longctx.hf.model_info import ModelInfo


class ModelFlops:
    """Called with the lengths of a step's documents, it returns that step's FLOPs.

    Attributes:
        per_token: the FLOPs of the matrices, forward and backward.
        layers_forward: those of the decoder's matrices in the forward alone, which is what a recompute repeats.
    """

    def __init__(self, info: ModelInfo) -> None:
        decoder, in_head, experts = info.decoder, set(info.head.parameters()), info.experts_per_token
        tables = [decoder.get_input_embeddings(), *(m for m in decoder.modules() if isinstance(m, nn.Embedding))]
        lookups = {p for table in tables for p in table.parameters()}
        self.per_token = self.layers_forward = 0.0
        for matrix in {p for p in decoder.parameters() if p not in lookups} | in_head:
            used = experts / len(matrix) if matrix.ndim == 3 and experts else 1
            # A frozen matrix needs two products, forward and to its input; one that trains needs a third.
            self.per_token += matrix.numel() * used * (6 if matrix.requires_grad else 4)
            self.layers_forward += 0 if matrix in in_head else 2 * matrix.numel() * used
        self._mixers = find_mixers(info).all

    def __call__(self, lengths: np.ndarray) -> float:
        return self.per_token * int(lengths.sum()) + self.mixers(lengths)

    def mixers(self, lengths: np.ndarray) -> float:
        """Return the FLOPs of attention and the other token mixers."""
        return sum(mixer.flops(lengths) for mixer in self._mixers)
