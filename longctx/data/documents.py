"""Turning records into documents of token ids, none longer than a row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from longctx.config import UserError
from longctx.data.sources import Record
from longctx_kernels.layers.cross_entropy import IGNORE

_CHARACTERS_PER_BATCH = 2**22  # the tokenizer spreads a batch over all cores


class Document(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray | None  # None if every token is a target
    dropped_tokens: int = 0

    @property
    def targets(self) -> int:
        """A document's first token is never one: nothing comes before it."""
        return len(self.input_ids[1:]) if self.labels is None else int((self.labels[1:] != IGNORE).sum())


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any  # None if the model has none
    vocab_size: int
    max_length: int
    overlong: str

    def encode(self, records: Iterable[Record]) -> Iterator[Document]:
        """What has no target comes out as an empty document, which only counts the tokens dropped."""
        for batch in _batches(records):
            texts = [self._text(record) for record in batch if record.fields.get("input_ids") is None]
            tokenised = iter(
                self.tokenizer(texts, return_attention_mask=False, verbose=False).input_ids if texts else ()
            )
            for record in batch:
                plain = record.fields.get("input_ids") is None
                for document in self._split(record, next(tokenised)) if plain else self._as_given(record):
                    yield document if document.targets else _dropped(document)

    def _text(self, record: Record) -> str:
        text = record.fields.get("text")
        if not isinstance(text, str):
            found = ", ".join(f"{name} ({type(value).__name__})" for name, value in record.fields.items())
            raise UserError(
                f'{record.origin}: a row needs a "text" string or "input_ids", and has {found or "no keys"}'
            )
        if self.tokenizer is None:
            raise UserError(f"{record.origin} is text, but the model has no tokenizer; give rows of input_ids instead")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(f"{record.origin}: the text holds half of a surrogate pair") from None
        return text

    def _split(self, record: Record, tokens: list[int]) -> Iterator[Document]:
        if not record.fields["text"].strip():
            return
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        if tokens[:2] == [bos, bos]:  # the text spelled it out, and the tokenizer added another
            tokens = tokens[1:]
        if eos is not None and tokens[-1:] != [eos]:
            tokens = [*tokens, eos]
        ids = self._within_vocabulary(np.array(tokens, dtype=np.int64), record, "the tokenizer's output")
        for first in range(0, len(ids), self.max_length):
            yield Document(ids[first : first + self.max_length], None)

    def _as_given(self, record: Record) -> Iterator[Document]:
        ids = _integers(record, "input_ids")
        assert ids is not None
        for name in ("completion_mask", "assistant_masks", "seq_lengths"):  # TRL's; ignoring one would train wrongly
            if record.fields.get(name) is not None:
                raise UserError(f"{record.origin}: {name} is not supported; use labels and position_ids")
        labels, mask, positions = (_integers(record, name) for name in ("labels", "attention_mask", "position_ids"))
        if mask is not None and not np.isin(mask, (0, 1)).all():
            raise UserError(f"{record.origin}: attention_mask must hold only 0 and 1")
        real = np.arange(len(ids)) if mask is None else np.flatnonzero(mask)
        self._within_vocabulary(ids[real], record, "input_ids")
        if labels is not None:
            self._within_vocabulary(labels[real][labels[real] != IGNORE], record, "labels")
        starts = real[:0] if positions is None else np.flatnonzero(positions[real] == 0)[1:]
        for rows in np.split(real, starts):
            if positions is not None and (positions[rows] != np.arange(len(rows))).any():
                raise UserError(f"{record.origin}: position_ids must count 0, 1, 2, ... within each document")
            yield self._fitted(Document(ids[rows], None if labels is None else labels[rows]), record)

    def _fitted(self, document: Document, record: Record) -> Document:
        ids, labels, _ = document
        if len(ids) <= self.max_length:
            return document
        if self.overlong == "error":
            raise UserError(
                f"{record.origin}: {len(ids)} tokens do not fit in max_length {self.max_length}; "
                "raise it, or set overlong to drop or truncate"
            )
        if self.overlong == "drop":
            return _dropped(document)
        kept = slice(self.max_length)
        return Document(ids[kept], None if labels is None else labels[kept], len(ids) - self.max_length)

    def _within_vocabulary(self, ids: np.ndarray, record: Record, name: str) -> np.ndarray:
        if len(outside := ids[(ids < 0) | (ids >= self.vocab_size)]):
            raise UserError(f"{record.origin}: {name} holds {outside[0]}, outside the model's {self.vocab_size} tokens")
        return ids


def _dropped(document: Document) -> Document:
    return Document(document.input_ids[:0], None, len(document.input_ids) + document.dropped_tokens)


def _integers(record: Record, name: str) -> np.ndarray | None:
    values = record.fields.get(name)
    if values is None:
        return None
    if not isinstance(values, list) or not all(type(value) is int and abs(value) < 2**63 for value in values):
        raise UserError(f"{record.origin}: {name} must be a list of whole numbers")
    if len(values) != len(record.fields["input_ids"]):
        raise UserError(f"{record.origin}: {len(values)} {name} for {len(record.fields['input_ids'])} input_ids")
    return np.array(values, dtype=np.int64)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += 100 + sum(len(value) for value in record.fields.values() if isinstance(value, str | list))
        if size >= _CHARACTERS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
