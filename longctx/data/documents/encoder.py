"""Turning rows into documents of token ids, none longer than max_length."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import tokenizers
import transformers
from datasets.fingerprint import Hasher

from longctx.config import Source
from longctx.data.chat import Branched, ChatFormat
from longctx.data.documents.branches import common_length, merged, truncated, unshared
from longctx.data.documents.document import EMPTY, Document, Fitted, Status, with_targets
from longctx.data.documents.pairs import Side, pair_document
from longctx.data.notes import Notes, remark
from longctx.data.rows import Conversation, Pair, Reading, Record, Row, RowReader, Text, TokenPair, Tokens
from longctx.data.tokenizing import Passage, TextEncoder, batches
from longctx.errors import UserError
from longctx_kernels.layers.cross_entropy import IGNORE

# Raise it whenever the same files would give other documents. Caches are then rebuilt, and older checkpoints whose
# tokens change can resume with allow_recipe_change.
DATA_VERSION = 3


class Outcome(NamedTuple):
    """What became of a row, or of one of the documents that it was split into."""

    origin: str
    fitted: Fitted
    starts_row: bool
    is_chat: bool
    notes: Notes


class _PairText(NamedTuple):
    chosen: Passage  # each of these two starts with the prompt
    rejected: Passage
    prompt: Passage


_Content = str | Passage | Branched | _PairText | Tokens | TokenPair | None  # a string is text, all of which trains
_Encoded = tuple[np.ndarray, np.ndarray]  # a passage's ids, and which of them are targets
_SUPERVISED = Reading()


class _Pending(NamedTuple):
    """A row that waits for its batch to be tokenized."""

    origin: str
    content: _Content
    is_chat: bool
    notes: Notes

    @property
    def passages(self) -> Sequence[Passage]:
        match self.content:
            case Passage() as passage:
                return [passage]
            case Branched(trunk, branches):
                return [*trunk, *(passage for _, passage in branches)]
            case _PairText() as passages:
                return passages
        return []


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
        reading: Reading = _SUPERVISED,
    ) -> None:
        self.tokenizer, self.vocab_size, self.max_length, self.overlong = tokenizer, vocab_size, max_length, overlong
        self._stop_ids, self._markup, self.reading = sorted(stop_ids), sorted(markup), reading
        libraries = [transformers.__version__, tokenizers.__version__]
        settings = [vocab_size, max_length, overlong, self._stop_ids, self._markup, list(reading)]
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
        reader = RowReader(source, bool(getattr(self.tokenizer, "chat_template", None)), self.reading)
        for batch in batches((self._pending(record, reader, date) for record in records), _size):
            texts = [row.content for row in batch if isinstance(row.content, str)]
            passages = [passage for row in batch for passage in row.passages]
            plain = self._text_encoder.stream(texts) if texts else iter(())
            masked = iter(self._text_encoder.with_targets(passages) if passages else ())
            for row in batch:
                encoded = list(itertools.islice(masked, len(row.passages)))
                if isinstance(row.content, _PairText | TokenPair):
                    documents: Iterable[Fitted] = [self._pair(row, encoded)]
                else:
                    whole = self._split(next(plain)) if isinstance(row.content, str) else self._documents(row, encoded)
                    documents = (self._fitted(self._checked(document, row)) for document in whole)
                for number, fitted in enumerate(documents):
                    yield Outcome(row.origin, fitted, number == 0, row.is_chat, Notes() if number else row.notes)

    # From a row to its text

    def _pending(self, record: Record, reader: RowReader, date: datetime) -> _Pending:
        with _naming(record.origin):
            row, notes = reader.read(record)
            if isinstance(row, Text | Conversation | Pair) and self.tokenizer is None:
                raise UserError("this is text, but the model has no tokenizer; give rows of input_ids instead")
            is_chat = isinstance(row.chosen if isinstance(row, Pair) else row, Conversation)
            pending = _Pending(record.origin, self._content(row, date, notes), is_chat, notes)
            for text in _texts(pending):
                text.encode()  # fails on half of a surrogate pair, which JSON can spell and no tokenizer takes
        return pending

    def _content(self, row: Row | None, date: datetime, notes: Notes) -> _Content:
        if isinstance(row, Pair):
            return self._pair_text(row, date, notes)
        if isinstance(row, Conversation):
            if not row.messages:
                return None
            if not self.reading.assistant_only:
                return self.chat.render_all_roles(row, date, notes)
            return (self.chat.render_every_turn if self.reading.every_turn else self.chat.render)(row, date, notes)
        if not isinstance(row, Text):
            return row
        if row.prompt is None:
            return None if not row.text or row.text.isspace() else row.text
        text = row.prompt + row.text
        return Passage(text, [(len(row.prompt) if self.reading.completion_only else 0, len(text))])

    def _pair_text(self, pair: Pair, date: datetime, notes: Notes) -> _PairText | None:
        sides = []
        for side in pair:
            if isinstance(side, Conversation):
                sides.append(self.chat.render_answer(side, date, notes))
            else:
                text = (side.prompt or "") + side.text
                sides.append(Passage(text, [(len(text) - len(side.text), len(text))]))
        chosen, rejected = sides
        if not chosen.targets or not rejected.targets:
            return None
        end = min(chosen.targets[0][0], rejected.targets[0][0])
        if chosen.text[:end] != rejected.text[:end]:
            notes[remark("pairs whose prompt the chat template renders differently before each answer")] += 1
            end = 0
        spelled = [span for span in chosen.spelled if span[1] <= end]
        return _PairText(chosen, rejected, Passage(chosen.text[:end], [], spelled, chosen.reserved))

    # From its tokens to its documents

    def _documents(self, row: _Pending, encoded: list[_Encoded]) -> list[Document]:
        match row.content:
            case Passage():
                ids, is_target = encoded[0]
                if not row.is_chat:  # a chat template writes its own special tokens
                    ids, is_target = self._framed(ids, is_target, bool(is_target.any()))
                return [with_targets(ids, is_target)]
            case Branched(trunk, branches):
                pieces, others = encoded[: len(trunk)], encoded[len(trunk) :]
                offsets = [0, *itertools.accumulate(len(ids) for ids, _ in pieces)]
                placed = (
                    (offsets[after], with_targets(*own)) for (after, _), own in zip(branches, others, strict=True)
                )
                document = merged(with_targets(*map(np.concatenate, zip(*pieces, strict=True))), placed)
                return [document if self.reading.shares_prefixes else unshared(document)]
            case Tokens(documents):
                return [Document(ids, labels) for ids, labels in documents]
        return [EMPTY]

    def _pair(self, row: _Pending, encoded: list[_Encoded]) -> Fitted:
        if isinstance(row.content, TokenPair):
            prompt, *answers = row.content
            whole = (np.concatenate([prompt, answer]) for answer in answers)
            sides = [Side(ids, np.arange(len(ids)) >= len(prompt)) for ids in whole]
        else:
            sides = self._sides(row, encoded)
        for side in sides:
            self._checked(Document(side.input_ids, None), row)
        return pair_document(sides[0], sides[1], self.max_length, self.overlong == "truncate", self.reading, row.notes)

    def _sides(self, row: _Pending, encoded: list[_Encoded]) -> list[Side]:
        """Return a pair's two sequences. If a token of the prompt merges with either answer, both start there."""
        *answered, (prompt, _) = encoded
        first = min(common_length(prompt, ids) for ids, _ in answered)
        sides = []
        for (ids, is_target), passage in zip(answered, row.passages, strict=False):
            if passage.targets[0][0] == len(row.passages[2].text):
                is_target[first : is_target.argmax() if is_target.any() else len(ids)] = True
            sides.append(Side(ids, is_target) if row.is_chat else Side(*self._framed(ids, is_target, True)))
        return sides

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

    def _framed(self, ids: np.ndarray, is_target: np.ndarray, trains_the_end: bool) -> _Encoded:
        """Return a passage between the tokenizer's special tokens."""
        opening, closing = self._text_encoder.frame(ids)
        around = np.zeros(len(opening), bool), np.full(len(closing), trains_the_end)
        return np.concatenate([opening, ids, closing]), np.concatenate([around[0], is_target, around[1]])

    def _fitted(self, whole: Document) -> Fitted:
        length, kept = len(whole.input_ids), truncated(whole, self.max_length)
        if length > self.max_length and self.overlong != "truncate" and whole.targets:
            return Fitted(EMPTY, Status.TOO_LONG, length)
        if not kept.targets:
            return Fitted(EMPTY, Status.NO_TARGET, length)
        return Fitted(kept, Status.TRUNCATED if length > self.max_length else Status.KEPT, length - len(kept.input_ids))

    def _checked(self, document: Document, row: _Pending) -> Document:
        """Return the document, unless it holds a token that the model lacks."""
        given = isinstance(row.content, Tokens)
        name = "input_ids" if given else "the pair" if isinstance(row.content, TokenPair) else "the tokenizer's output"
        columns = {name: document.input_ids}
        if given and document.labels is not None:
            columns["labels"] = document.labels[document.labels != IGNORE]
        for name, ids in columns.items():
            if len(outside := ids[(ids < 0) | (ids >= self.vocab_size)]):
                raise UserError(
                    f"{row.origin}: {name} holds {outside[0]}, outside the model's {self.vocab_size} tokens"
                )
        return document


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


def _texts(row: _Pending) -> list[str]:
    return [row.content] if isinstance(row.content, str) else [passage.text for passage in row.passages]


def _size(row: _Pending) -> int:
    if isinstance(row.content, Tokens):
        return 100 + sum(len(ids) for ids, _ in row.content.documents)
    return 100 + sum(map(len, row.content if isinstance(row.content, TokenPair) else _texts(row)))
