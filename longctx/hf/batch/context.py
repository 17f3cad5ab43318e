"""The one description of a batch, which is worked out once and handed to every patched part."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from longctx.hf.batch.cached_layout import CachedLayout
from longctx.hf.batch.documents import Documents
from longctx.hf.batch.layout import Layout, query_offsets
from longctx.hf.batch.masks import CausalMask
from longctx.hf.batch.ordered.branches import BranchSpans
from longctx.hf.batch.ordered.key_blocks import KeyBlocks
from longctx.hf.batch.ordered.recurrence import Recurrence
from longctx.hf.batch.ordered.segments import Segments
from longctx.hf.batch.shard import Shard
from longctx.memory.layer_plan import LayerPlan

# The only keyword that longctx adds to a model's arguments, which transformers hands on down to attention.
# `SequenceParallel.shard` puts a `Shard` there, and the patched model replaces that with the whole `BatchContext`.
BATCH_KEYWORD = "longctx_batch"


class InputForm(NamedTuple):
    """What a wrapper must leave as it is, for the description of its inputs to hold for its decoder's too."""

    shape: tuple[int, ...]
    is_padded: bool
    has_cache: bool


class _Layouts:
    """The layouts that have been built so far. It is no dict, since FSDP2 would copy that for each layer."""

    def __init__(self) -> None:
        self.by_kind: dict[tuple[object, ...], Layout | CachedLayout] = {}
        self.branches: dict[tuple[int | None, int | None], BranchSpans] = {}
        self.segments: Segments | None = None


@dataclass(frozen=True, eq=False)
class BatchContext:
    documents: Documents
    position_ids: Tensor
    form: InputForm | None = None  # None where only attention is longctx's, and nothing is handed down
    shard: Shard | None = None
    rope_lengths: Tensor | None = None  # of each token's document, if RoPE's frequencies depend on that
    plan: LayerPlan = field(default_factory=LayerPlan)
    fp8_attention: bool = False
    fp8_linear: bool = False
    attention_backend: str | None = None
    recurrence: Recurrence | None = None  # in a hybrid, unless the call has a cache and so each row is one sequence
    key_blocks: KeyBlocks | None = None  # the same, in a model with indexed attention
    _layouts: _Layouts = field(default_factory=_Layouts)

    def with_tokens(
        self, documents: Documents, position_ids: Tensor, form: InputForm, shard: Shard | None
    ) -> BatchContext:
        """Return the context of other tokens, under the same options."""
        return replace(
            self, documents=documents, position_ids=position_ids, form=form, shard=shard, _layouts=_Layouts()
        )

    @property
    def segments(self) -> Segments:
        """The host's view of the whole batch. The first use waits for the device."""
        if self._layouts.segments is None:
            self._layouts.segments = Segments.of(self.documents) if self.shard is None else self.shard.segments
        return self._layouts.segments

    @property
    def has_branches(self) -> bool:
        return (self.shard or self).documents.forks is not None and self.segments.has_branches

    @cached_property
    def has_plain_rows(self) -> bool:
        """Whether each row is one document from its first slot on, with any padding behind it. Waits for the device."""
        real, begins, _ = self.documents
        return self.shard is None and not (begins[:, 1:] | (real[:, 1:] & ~real[:, :-1])).any()

    def branch_spans(self, mask: CausalMask) -> BranchSpans:
        if (kind := (mask.window, mask.chunk)) not in self._layouts.branches:
            self._layouts.branches[kind] = BranchSpans.of(self.segments, *kind)
        return self._layouts.branches[kind]

    def query_offsets(self, mask: CausalMask) -> Tensor:
        """Return how many tokens of its document come before each of this rank's."""
        if self.shard is not None:
            return self.shard.local_part(self.shard.documents.offsets())
        return query_offsets(self.documents, self.position_ids, mask)

    def layout(self, mask: CausalMask, query: Tensor, key: Tensor, decodes: bool) -> Layout | CachedLayout:
        """Return the layout for one layer's attention. Layers with the same kind of mask share one."""
        kind = mask.window, mask.chunk, mask.first_key, mask.padding is None, key.shape[2], query.device, decodes
        if kind not in self._layouts.by_kind:
            documents = self.documents.to(query.device)
            build = CachedLayout.of if decodes else Layout.of
            self._layouts.by_kind[kind] = build(mask, query, key, documents, self.position_ids)
        return self._layouts.by_kind[kind]
