"""The arithmetic that a step needs, for MFU. Recomputation is not counted."""

import itertools
from typing import Any

import numpy as np
from torch import nn

from longctx.hf.decoder import output_head, text_decoder
from longctx.hf.model_info import attention_width, experts_per_token, layer_configs


class ModelFlops:
    """Called with the lengths of a step's documents, it returns that step's FLOPs."""

    def __init__(self, model: Any) -> None:
        decoder, head = text_decoder(model), output_head(model)
        config = decoder.config
        tables = [decoder.get_input_embeddings(), *(m for m in decoder.modules() if isinstance(m, nn.Embedding))]
        lookups = {p for table in tables for p in table.parameters()}
        matrices = {p for p in decoder.parameters() if p not in lookups} | set(head.parameters())
        experts = max(map(experts_per_token, layer_configs(config)))
        self.per_token = self.layers_forward = 0.0  # of the matrices, in a step and in the decoder's forward alone
        in_head = set(head.parameters())
        for matrix in matrices:
            used = experts / len(matrix) if matrix.ndim == 3 and experts else 1
            # A frozen matrix needs two products, forward and to its input; one that trains needs a third.
            self.per_token += matrix.numel() * used * (6 if matrix.requires_grad else 4)
            self.layers_forward += 0 if matrix in in_head else 2 * matrix.numel() * used
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None)
        kinds = kinds or ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
        windows = {"full_attention": None, "sliding_attention": window}
        widths = itertools.cycle(map(attention_width, layer_configs(config)))
        self._layers = [(windows[kind], width) for kind, width in zip(kinds, widths, strict=False) if kind in windows]

    def __call__(self, lengths: np.ndarray) -> float:
        return self.per_token * int(lengths.sum()) + self.attention(lengths)

    def attention(self, lengths: np.ndarray) -> float:
        attention = 0.0
        for window, width in self._layers:
            reach = lengths if window is None else np.minimum(lengths, window)
            attention += 12 * width * float((reach * (reach + 1) / 2 + (lengths - reach) * reach).sum())
        return attention
