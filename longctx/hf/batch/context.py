"""The one description of a batch, which is worked out once and handed to every patched part."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from longctx.hf.batch.cached_layout import CachedLayout
from longctx.hf.batch.documents import Documents
from longctx.hf.batch.layout import Layout
from longctx.hf.batch.masks import CausalMask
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
    _layouts: _Layouts = field(default_factory=_Layouts)

    def layout(self, mask: CausalMask, query: Tensor, key: Tensor, decodes: bool) -> Layout | CachedLayout:
        """Return the layout for one layer's attention. Layers with the same kind of mask share one."""
        kind = mask.window, mask.first_key, mask.padding is None, key.shape[2], query.device, decodes
        if kind not in self._layouts.by_kind:
            documents = Documents(*(part.to(query.device) for part in self.documents))
            build = CachedLayout.of if decodes else Layout.of
            self._layouts.by_kind[kind] = build(mask, query, key, documents, self.position_ids)
        return self._layouts.by_kind[kind]
