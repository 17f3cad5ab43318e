"""Turning rows into documents of token ids, none longer than max_length."""

import contextlib
import enum
import functools
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

import numpy as np
import tokenizers
import transformers
from datasets.fingerprint import Hasher

from longctx.config import Source
from longctx.data.chat import ChatFormat
from longctx.data.notes import Notes
from longctx.data.rows import Conversation, Record, RowReader, Text, Tokens
from longctx.data.tokenizing import Passage, TextEncoder, batches
from longctx.errors import UserError
from longctx_kernels.layers.cross_entropy import IGNORE

# Raise it whenever the same files would give other documents. Caches are then rebuilt, and older checkpoints whose
# tokens change can resume with allow_recipe_change.
DATA_VERSION = 3


class Document(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray | None  # None if every token is a target

    @property
    def targets(self) -> int:
        """The number of targets. A document's first token is never one: nothing comes before it."""
        return len(self.input_ids[1:]) if self.labels is None else int((self.labels[1:] != IGNORE).sum())


_EMPTY = Document(np.zeros(0, np.int32), None)


class Status(enum.IntEnum):
    KEPT = 0
    TRUNCATED = 1
    TOO_LONG = 2
    NO_TARGET = 3


class Outcome(NamedTuple):
    """What became of a row, or of one of the documents that it was split into."""

    origin: str
    document: Document  # empty if nothing is kept
    status: Status
    dropped_tokens: int
    is_chat: bool
    notes: Notes


class _Pending(NamedTuple):
    """A row that waits for its batch to be tokenized."""

    origin: str
    content: str | Passage | Tokens | None  # a string is plain text, all of which trains
    is_chat: bool
    notes: Notes


class Encoder:
    """`tokenizer` is None if the model has none. `stop_ids` and `markup` are as for `ChatFormat`."""

    def __init__(
        self,
        tokenizer: transformers.PreTrainedTokenizerBase | None,
        vocab_size: int,
        max_length: int,
        overlong: str,
        stop_ids: Collection[int] = (),
        markup: Collection[str] = (),
    ) -> None:
        self.tokenizer, self.vocab_size, self.max_length, self.overlong = tokenizer, vocab_size, max_length, overlong
        self._stop_ids, self._markup = sorted(stop_ids), sorted(markup)
        libraries = [transformers.__version__, tokenizers.__version__]
        settings = [vocab_size, max_length, overlong, self._stop_ids, self._markup]
        self.version = Hasher.hash([DATA_VERSION, libraries, settings, tokenizer])  # using a tokenizer changes its hash

    @functools.cached_property
    def chat(self) -> ChatFormat:
        if self.tokenizer is None or not self.tokenizer.chat_template:
            raise UserError("this is a conversation, but the model has no chat template; set chat_template")
        return ChatFormat(self.tokenizer, self._stop_ids, self._markup)

    @functools.cached_property
    def _text_encoder(self) -> TextEncoder:
        assert self.tokenizer is not None
        return TextEncoder(self.tokenizer)

    def encode(self, records: Iterable[Record], source: Source, date: datetime) -> Iterator[Outcome]:
        """Yield the documents of a dataset. Templates that print today's date get `date`, which stays the same."""
        reader = RowReader(source, has_chat_template=bool(getattr(self.tokenizer, "chat_template", None)))
        for batch in batches((self._pending(record, reader, date) for record in records), _size):
            texts = [row.content for row in batch if isinstance(row.content, str)]
            passages = [row.content for row in batch if isinstance(row.content, Passage)]
            plain = self._text_encoder.stream(texts) if texts else iter(())
            masked = iter(self._text_encoder.with_targets(passages) if passages else ())
            for origin, content, is_chat, notes in batch:
                documents: Iterable[Document]
                if isinstance(content, str):
                    documents = self._split(next(plain))
                elif isinstance(content, Passage):
                    documents = [self._labelled(*next(masked), framed=not is_chat)]  # a template frames by itself
                else:
                    documents = [_EMPTY] if content is None else map(Document._make, content.documents)
                for document in documents:
                    self._check_vocabulary(document, origin, given=isinstance(content, Tokens))
                    yield Outcome(origin, *self._fitted(document), is_chat, notes)
                    notes = Notes()

    def _pending(self, record: Record, reader: RowReader, date: datetime) -> _Pending:
        content: str | Passage | Tokens | None
        with _naming(record.origin):
            row, notes = reader.read(record)
            if isinstance(row, Text | Conversation) and self.tokenizer is None:
                raise UserError("this is text, but the model has no tokenizer; give rows of input_ids instead")
            if isinstance(row, Conversation):
                content = self.chat.render(row, date, notes) if row.messages else None
            elif not isinstance(row, Text):
                content = row
            elif row.prompt is None:
                content = None if not row.text or row.text.isspace() else row.text
            else:
                content = Passage(row.prompt + row.text, [(len(row.prompt), len(row.prompt) + len(row.text))])
            if isinstance(text := content.text if isinstance(content, Passage) else content, str):
                text.encode()  # fails on half of a surrogate pair, which JSON can spell and no tokenizer takes
        return _Pending(record.origin, content, isinstance(row, Conversation), notes)

    def _split(self, chunks: Iterator[np.ndarray]) -> Iterator[Document]:
        """Yield a text's ids, between the tokenizer's special tokens, in documents of max_length."""
        first = next(chunks)
        opening, closing = self._text_encoder.frame(first)
        ids = np.concatenate([opening, first])
        for chunk in chunks:
            whole = len(ids) - len(ids) % self.max_length
            yield from self._cut(ids[:whole])
            ids = np.concatenate([ids[whole:], chunk])
            _, closing = self._text_encoder.frame(ids)
        yield from self._cut(np.concatenate([ids, closing]))

    def _cut(self, ids: np.ndarray) -> Iterator[Document]:
        return (Document(ids[first : first + self.max_length], None) for first in range(0, len(ids), self.max_length))

    def _labelled(self, ids: np.ndarray, targets: np.ndarray, framed: bool) -> Document:
        if framed:
            opening, closing = self._text_encoder.frame(ids)
            ids = np.concatenate([opening, ids, closing])
            targets = np.concatenate([np.zeros(len(opening), bool), targets, np.full(len(closing), targets.any())])
        return Document(ids, np.where(targets, ids, IGNORE))

    def _fitted(self, whole: Document) -> tuple[Document, Status, int]:
        """Return what is kept of a document, its status, and how many tokens it lost."""
        ids, labels = whole
        kept = Document(ids[: self.max_length], None if labels is None else labels[: self.max_length])
        if len(ids) > self.max_length and self.overlong != "truncate" and whole.targets:
            return _EMPTY, Status.TOO_LONG, len(ids)
        if not kept.targets:
            return _EMPTY, Status.NO_TARGET, len(ids)
        return kept, Status.TRUNCATED if len(ids) > self.max_length else Status.KEPT, len(ids) - len(kept.input_ids)

    def _check_vocabulary(self, document: Document, origin: str, given: bool) -> None:
        columns = {"input_ids" if given else "the tokenizer's output": document.input_ids}
        if given and document.labels is not None:
            columns["labels"] = document.labels[document.labels != IGNORE]
        for name, ids in columns.items():
            if len(outside := ids[(ids < 0) | (ids >= self.vocab_size)]):
                raise UserError(f"{origin}: {name} holds {outside[0]}, outside the model's {self.vocab_size} tokens")


@contextlib.contextmanager
def _naming(origin: str) -> Iterator[None]:
    """Start each error with the row that it is about."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    except RecursionError:
        raise UserError(f"{origin}: the row is nested too deeply") from None
    except UnicodeEncodeError:
        raise UserError(f"{origin}: the text holds half of a surrogate pair") from None


def _size(row: _Pending) -> int:
    if isinstance(row.content, Tokens):
        return 100 + sum(len(ids) for ids, _ in row.content.documents)
    return 100 + len(row.content.text if isinstance(row.content, Passage) else row.content or "")
