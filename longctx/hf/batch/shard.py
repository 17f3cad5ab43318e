"""One rank's part of a batch under sequence parallelism."""

import torch
from torch import Tensor

from longctx.parallel.sequence import ShardedSequence
from longctx_kernels import Spans


class Shard:
    """What a patched model must know of the whole batch, whose real tokens lie end to end."""

    def __init__(self, sequence: ShardedSequence, begins: Tensor, document_lengths: Tensor) -> None:
        self.sequence = sequence
        self.document_lengths = sequence.local_part(document_lengths)[None]  # for length-dependent RoPE
        self.loss_weight: Tensor | float = 1.0
        self._cu_seq_lens = torch.cat([begins.nonzero()[:, 0], begins.new_full((1,), len(begins), dtype=torch.int64)])
        self._spans: dict[int | None, list[Spans | None]] = {}

    def spans(self, window: int | None) -> list[Spans | None]:
        if window not in self._spans:
            whole = Spans.from_cu_seqlens(self._cu_seq_lens, self._cu_seq_lens, window=window)
            self._spans[window] = self.sequence.local_spans(whole)
        return self._spans[window]
