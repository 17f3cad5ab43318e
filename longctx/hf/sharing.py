"""Running a decoder once on what a batch's documents share, with the outputs that each would have had alone."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longctx._compat.torch import map_tensors
from longctx.hf.batch.context import BATCH_KEYWORD, BatchContext, InputForm
from longctx.hf.batch.documents import Documents, text_positions
from longctx.hf.batch.ordered.prefixes import find_shared_prefixes
from longctx.hf.batch.ordered.segments import Segments
from longctx.hf.batch.shard import Shard
from longctx.hf.layers.rope_tables import length_dependent_from
from longctx.hf.model_info import DROPOUT_NAME
from longctx.hf.state import PatchState
from longctx.parallel.exchange import Exchange

_OF_THE_FORMER_LAYOUT = ("attention_mask", "cu_seq_lens", "max_length_", "seq_idx", "position_ids", BATCH_KEYWORD)


class Sharing(NamedTuple):
    """A decoder's arguments and batch as one row of trunks and branches, and the way back."""

    arguments: dict[str, Any]
    batch: BatchContext
    shape: torch.Size  # of the batch as it was given
    restore: Exchange

    @staticmethod
    def if_it_pays(
        state: PatchState, arguments: dict[str, Any], batch: BatchContext, input_ids: Tensor | None
    ) -> Sharing | None:
        """Return the shared form of a call that has no cache, if it is exact and saves enough."""
        whole = batch.shard or batch
        input_ids = input_ids if batch.shard is None else batch.shard.input_ids
        if not _may_share(state, whole.documents) or input_ids is None or input_ids.shape != whole.documents.real.shape:
            return None
        segments, real, shape = batch.segments, whole.documents.real, batch.documents.real.shape
        if len(segments.lengths) < 2:
            return None
        positions = text_positions(whole.position_ids).to(real.device).expand(real.shape)
        tokens = torch.stack([input_ids, positions], 2)[real]
        if (found := find_shared_prefixes(tokens.cpu(), segments.lengths)) is None or _is_random(state.info.decoder):
            return None

        begins, forks = (part.to(real.device)[None] for part in (found.begins, found.forks))
        documents = Documents(torch.ones_like(begins), begins, forks if found.forks.any() else None)
        ids, positions = tokens[found.sources.to(real.device)].T[:, None]
        shard = batch.shard and Shard(documents, ids, positions, batch.shard.sequence.groups)
        if shard is not None:
            positions = shard.local_part(positions)
            documents = Documents.of_shard(torch.ones_like(positions, dtype=torch.bool))
        shared = batch.with_tokens(documents, positions, InputForm(tuple(positions.shape), False, False), shard)
        take = segments.fetch(_by_rank(found.sources, shared.segments))
        restore = shared.segments.fetch(_by_rank(found.places, segments))

        moved = {name: value for name, value in arguments.items() if not name.startswith(_OF_THE_FORMER_LAYOUT)}
        for name, value in moved.items():
            if isinstance(value, Tensor) and value.shape[:2] == shape:
                moved[name] = take(value.flatten(0, 1))[None]
                # Such as token types. A shard has nothing but what follows from its ids.
                if shard is None and name != "input_ids" and not _agree(restore, moved[name], value, real):
                    return None
        axes = batch.position_ids.shape[:-2]  # of multimodal RoPE, which agree on text
        moved["position_ids"] = positions.to(batch.position_ids).expand(*axes, *positions.shape)
        return Sharing(moved, shared, shape, restore)

    def undo(self, output: Any) -> Any:
        """Return the decoder's output in the shape of the batch as it was given, with zeros at padding."""
        shared = self.batch.documents.real.shape

        def restored(tensor: Tensor) -> Tensor:
            if tensor.shape[:2] == shared:
                return self.restore(tensor[0]).unflatten(0, self.shape)
            return self.restore(tensor) if tensor.ndim == 2 and len(tensor) == shared[1] else tensor  # router logits

        return map_tensors(restored, output)


def _may_share(state: PatchState, documents: Documents) -> bool:
    # RoPE that follows a document's length would differ between the documents of one trunk.
    is_exact = state.mixers.are_all_found and length_dependent_from(state.info.config) is None
    return state.options.share_prefixes and is_exact and documents.forks is None


def _is_random(decoder: nn.Module) -> bool:
    """Return whether two documents with the same tokens would get different values, as under dropout."""
    for module in (module for module in decoder.modules() if module.training):
        rates = [
            rate for name, rate in vars(module).items() if DROPOUT_NAME.search(name) and type(rate) in (int, float)
        ]
        if any(rates) or vars(module).get("neftune_noise_alpha") or (isinstance(module, nn.Dropout) and module.p):
            return True
    return False


def _by_rank(by_token: Tensor, segments: Segments) -> tuple[Tensor, ...]:
    """Return for each rank the values of the tokens in its slots, and -1 at padding."""
    return torch.cat([by_token, torch.tensor([-1])])[segments.tokens_by_slot].chunk(segments.group.size)


@torch.no_grad()
def _agree(restore: Exchange, shared: Tensor, given: Tensor, real: Tensor) -> bool:
    differs = (restore(shared[0]) != given.flatten(0, 1)).view(real.numel(), -1).any(1)
    return not (differs & real.flatten()).any()
