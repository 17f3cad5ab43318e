"""Labels that cross documents: those on padding, and on the first token of a packed or left-padded document.

Nothing in their own document predicts them, so they are no targets. The model's loss skips them, but a trainer reads
the labels too. So `patch_trainer` removes them from each batch, and a trainer that would use them is refused.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor

from longctx._compat.trainer import is_called_by_trainer, labels_kept_by_trainer
from longctx._compat.trl import labels_of_fused_head
from longctx.hf.batch.documents import Documents
from longctx.hf.batch.masks import real_tokens
from longctx_kernels.layers.cross_entropy import IGNORE
from longctx_kernels.runtime import say_once


def without_crossing_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a collated batch in which every label that is no target is IGNORE."""
    cleaned, input_ids = dict(batch), batch.get("input_ids")
    inputs = batch.get("inputs_embeds") if input_ids is None else input_ids
    labels, shift_labels = batch.get("labels"), batch.get("shift_labels")
    if inputs is None or (labels is None and shift_labels is None):
        return cleaned
    real = real_tokens(batch.get("attention_mask"), inputs)
    positions = batch.get("position_ids")
    documents = Documents.find(real, positions, batch.get("cu_seq_lens_q"), batch.get("seq_idx"))
    documents = documents.branching(batch.get("branch_starts"), positions)
    if labels is not None and labels.shape == real.shape:  # the model says what is wrong with any other shape
        crossing = documents.begins | ~real
        crossing[:, 0] = False  # no trainer predicts this column, and `compute_metrics` gets it as it was
        cleaned["labels"] = labels.masked_fill(crossing, IGNORE)
    if shift_labels is not None:
        cleaned["shift_labels"] = documents.targets_from(None, shift_labels, input_ids)
    return cleaned


def check_num_items(labels: Tensor | None, shift_labels: Tensor | None, targets: Tensor) -> None:
    """Refuse a `num_items_in_batch` in which `Trainer` has counted labels that are no targets. Warn other callers."""
    counted = labels[:, 1:] if shift_labels is None and labels is not None else shift_labels
    if counted is None or (counted != IGNORE).sum().item() <= (targets != IGNORE).sum():
        return
    if is_called_by_trainer():
        _refuse("Trainer counts them in num_items_in_batch, which makes the loss too small")
    if shift_labels is None:
        say_once(
            "labels on padding or at a document's start are no targets; if num_items_in_batch counts them, "
            "the loss is too small by their share. Set those labels to -100"
        )


def refuse_crossing_labels(documents: Documents, input_ids: Tensor | None) -> None:
    """Raise if the trainer that calls the decoder computes the loss itself, from labels that cross documents."""
    labels, shift_labels = labels_of_fused_head()
    if labels is None and shift_labels is None:
        labels = labels_kept_by_trainer()
    real = documents.real
    if shift_labels is not None and shift_labels.shape == real.shape:
        targets = documents.targets_from(None, shift_labels, input_ids)
        assert targets is not None
        crossing = shift_labels.to(real.device) != targets
    elif labels is not None and labels.shape == real.shape:
        # The trainer predicts each label from the column before it.
        follows = real[:, :-1] & real[:, 1:] & ~documents.begins[:, 1:]
        crossing = (labels[:, 1:].to(real.device) != IGNORE) & ~follows
    else:
        return
    if crossing.any():
        _refuse("this trainer would predict them from another document or from padding")


def _refuse(consequence: str) -> NoReturn:
    raise ValueError(
        f"this batch has labels on padding, just after it, or on a packed document's first token, and {consequence}. "
        "Call longctx.patch_trainer(trainer), or set those labels to -100"
    )
