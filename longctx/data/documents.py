"""Turning records into documents of token ids, none longer than a row."""

import contextlib
import enum
import functools
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from datasets.fingerprint import Hasher

from longctx.config import UserError
from longctx.data.chat import ChatFormat
from longctx.data.formats import Record
from longctx.data.rows import Text, Tokens, recognise
from longctx.data.tokenising import Tokeniser, batches
from longctx_kernels.layers.cross_entropy import IGNORE


class Document(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray | None  # None if every token is a target

    @property
    def targets(self) -> int:
        """A document's first token is never one: nothing comes before it."""
        return len(self.input_ids[1:]) if self.labels is None else int((self.labels[1:] != IGNORE).sum())


class Fate(enum.IntEnum):
    KEPT = 0
    TRUNCATED = 1
    TOO_LONG = 2
    NO_TARGET = 3


class Outcome(NamedTuple):
    origin: str
    document: Document  # empty if nothing is kept
    fate: Fate
    dropped_tokens: int
    is_chat: bool


class _Passage(NamedTuple):
    text: str
    targets: list[tuple[int, int]] | None  # spans of characters; None for plain text
    is_chat: bool = False


class Encoder:
    """`tokenizer` is None if the model has none."""

    def __init__(self, tokenizer: Any, vocab_size: int, max_length: int, overlong: str) -> None:
        self.tokenizer, self.vocab_size, self.max_length, self.overlong = tokenizer, vocab_size, max_length, overlong
        self.version = Hasher.hash([tokenizer, vocab_size, max_length, overlong])  # using a tokenizer changes its hash

    @functools.cached_property
    def chat(self) -> ChatFormat:
        if not self.tokenizer.chat_template:
            raise UserError("this is a conversation, but the model has no chat template; set chat_template")
        return ChatFormat(self.tokenizer)

    @functools.cached_property
    def _tokeniser(self) -> Tokeniser:
        return Tokeniser(self.tokenizer)

    def encode(self, records: Iterable[Record], columns: dict[str, str] | None, date: datetime) -> Iterator[Outcome]:
        """Chat templates that print today's date get `date`, so that the same data gives the same tokens tomorrow."""
        for batch in batches(self._rows(records, columns, date), lambda located: _characters(located[1])):
            passages = [row for _, row in batch if isinstance(row, _Passage)]
            plain: Iterator[np.ndarray] = iter(())
            masked: Iterator[tuple[np.ndarray, np.ndarray]] = iter(())
            if passages:
                plain = iter(self._tokeniser.plain([text for text, spans, _ in passages if spans is None]))
                masked = iter(
                    self._tokeniser.with_targets([(t, spans) for t, spans, _ in passages if spans is not None])
                )
            for origin, row in batch:
                with _located(origin):
                    if isinstance(row, Tokens):
                        documents = self._as_given(row)
                    elif row.targets is None:
                        documents = self._split(next(plain))
                    else:
                        documents = [self._labelled(*next(masked), framed=not row.is_chat)]
                for document in documents:
                    yield Outcome(origin, *self._fitted(document), isinstance(row, _Passage) and row.is_chat)

    def _rows(self, records: Iterable[Record], columns: Any, date: datetime) -> Iterator[tuple[str, Tokens | _Passage]]:
        for origin, fields in records:
            with _located(origin):
                row = self._rendered(fields, columns, date)
            if isinstance(row, _Passage) and row.targets is None and (not row.text or row.text.isspace()):
                continue
            yield origin, row

    def _rendered(self, fields: dict[str, Any], columns: Any, date: datetime) -> Tokens | _Passage:
        row = recognise(fields, columns, chat=bool(getattr(self.tokenizer, "chat_template", None)))
        if isinstance(row, Tokens):
            return row
        if self.tokenizer is None:
            raise UserError("this is text, but the model has no tokenizer; give rows of input_ids instead")
        if not isinstance(row, Text):
            passage = _Passage(*self.chat.render(row, date), is_chat=True) if row.messages else _Passage("", [], True)
        elif row.prompt is None:
            passage = _Passage(row.text, None)
        else:
            passage = _Passage(row.prompt + row.text, [(len(row.prompt), len(row.prompt + row.text))])
        try:
            passage.text.encode()
        except UnicodeEncodeError:
            raise UserError("the text holds half of a surrogate pair") from None
        return passage

    def _split(self, ids: np.ndarray) -> list[Document]:
        opening, closing = self._tokeniser.frame(ids)
        ids = np.concatenate([opening, ids, closing])
        self._check_vocabulary(ids, "the tokenizer's output")
        return [Document(ids[first : first + self.max_length], None) for first in range(0, len(ids), self.max_length)]

    def _labelled(self, ids: np.ndarray, targets: np.ndarray, framed: bool) -> Document:
        if framed:  # a chat template writes its own special tokens
            opening, closing = self._tokeniser.frame(ids)
            ids = np.concatenate([opening, ids, closing])
            targets = np.concatenate([np.zeros(len(opening), bool), targets, np.full(len(closing), targets.any())])
        self._check_vocabulary(ids, "the tokenizer's output")
        return Document(ids, np.where(targets, ids, IGNORE))

    def _as_given(self, row: Tokens) -> list[Document]:
        ids, labels, mask, positions = (_integers(row, name) for name in Tokens._fields)
        if ids is None:
            raise UserError("input_ids must be a list of whole numbers")
        if mask is not None and not np.isin(mask, (0, 1)).all():
            raise UserError("attention_mask must hold only 0 and 1")
        real = np.arange(len(ids)) if mask is None else np.flatnonzero(mask)
        self._check_vocabulary(ids[real], "input_ids")
        if labels is not None:
            self._check_vocabulary(labels[real][labels[real] != IGNORE], "labels")
        parts = np.split(real, real[:0] if positions is None else np.flatnonzero(positions[real] == 0)[1:])
        if positions is not None and any((positions[part] != np.arange(len(part))).any() for part in parts):
            raise UserError("position_ids must count 0, 1, 2, ... within each document")
        return [Document(ids[part], None if labels is None else labels[part]) for part in parts]

    def _fitted(self, whole: Document) -> tuple[Document, Fate, int]:
        ids, labels = whole
        kept = Document(ids[: self.max_length], None if labels is None else labels[: self.max_length])
        if len(ids) > self.max_length and self.overlong != "truncate" and whole.targets:
            return Document(ids[:0], None), Fate.TOO_LONG, len(ids)
        if not kept.targets:
            return Document(ids[:0], None), Fate.NO_TARGET, len(ids)
        return kept, Fate.TRUNCATED if len(ids) > self.max_length else Fate.KEPT, len(ids) - len(kept.input_ids)

    def _check_vocabulary(self, ids: np.ndarray, name: str) -> None:
        if len(outside := ids[(ids < 0) | (ids >= self.vocab_size)]):
            raise UserError(f"{name} holds {outside[0]}, outside the model's {self.vocab_size} tokens")


@contextlib.contextmanager
def _located(origin: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


def _characters(row: Tokens | _Passage) -> int:
    return 100 + (len(row[0]) if isinstance(row[0], str | list) else 0)


def _integers(row: Tokens, name: str) -> np.ndarray | None:
    values = getattr(row, name)
    if values is None:
        return None
    if not isinstance(values, list) or not all(type(value) is int and abs(value) < 2**63 for value in values):
        raise UserError(f"{name} must be a list of whole numbers")
    if len(values) != len(row.input_ids or ()):
        raise UserError(f"{len(values)} {name} for {len(row.input_ids or ())} input_ids")
    return np.array(values, dtype=np.int64)
