"""One rank's part of a batch under sequence parallelism."""

from functools import cached_property

import torch
from torch import Tensor

from longctx.hf.batch.documents import Documents
from longctx.hf.batch.ordered.segments import Segments
from longctx.parallel.groups import Groups
from longctx.parallel.sequence import ShardedSequence
from longctx_kernels import Spans


class Shard:
    """What a patched model must know of the whole batch, whose real tokens lie end to end in one row."""

    def __init__(self, documents: Documents, input_ids: Tensor, position_ids: Tensor, groups: Groups) -> None:
        self.documents, self.input_ids, self.position_ids = documents, input_ids, position_ids
        self.sequence = ShardedSequence(input_ids.shape[1], groups, input_ids.device)
        self.loss_weight: Tensor | float = 1.0
        self._spans: dict[tuple[int | None, int | None], list[Spans | None]] = {}

    def local_part(self, whole: Tensor, padding: int = 0) -> Tensor:
        """Return this rank's [1, tokens] of the whole batch's."""
        return self.sequence.local_part(whole[0], padding)[None]

    @cached_property
    def segments(self) -> Segments:
        return Segments.of(self.documents, self.sequence)

    def spans(self, window: int | None, chunk: int | None) -> list[Spans | None]:
        if (window, chunk) not in self._spans:
            begins = self.documents.begins if chunk is None else self.documents.offsets() % chunk == 0
            starts = begins[0].nonzero()[:, 0]
            cu_seq_lens = torch.cat([starts, starts.new_full((1,), self.sequence.tokens)])
            whole = Spans.from_cu_seqlens(cu_seq_lens, cu_seq_lens, window=window)
            self._spans[window, chunk] = self.sequence.local_spans(whole)
        return self._spans[window, chunk]
