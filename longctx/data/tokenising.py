"""Text to token ids, on all cores and in bounded memory."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from longctx.config import T, UserError

_CHARACTERS_PER_BATCH = 2**21  # the tokenizer spreads a batch over all cores, at some 100 bytes a character
_PIECE = 2**16
_AROUND_A_CUT = 256
_CUTS = re.compile(r"(?<=\n)(?=\S)|(?<=\S)(?= \S)")


class Tokeniser:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        bare, framed = self._ids(["a"])[0], tokenizer("a").input_ids
        start = next(place for place in range(len(framed) + 1) if framed[place : place + len(bare)] == bare)
        self._opening, self._closing = framed[:start], framed[start + len(bare) :]
        if tokenizer.eos_token_id is not None and self._closing[-1:] != [tokenizer.eos_token_id]:
            self._closing.append(tokenizer.eos_token_id)

    def plain(self, texts: list[str]) -> list[np.ndarray]:
        pieces = ((owner, piece) for owner, text in enumerate(texts) for piece in self._pieces(text))
        parts: list[list[np.ndarray]] = [[] for _ in texts]
        for batch in batches(pieces, lambda owned: len(owned[1])):
            for (owner, _), ids in zip(batch, self._ids([piece for _, piece in batch]), strict=True):
                parts[owner].append(np.array(ids, dtype=np.int32))
        return [np.concatenate(own) for own in parts]

    def with_targets(self, passages: list[tuple[str, list[tuple[int, int]]]]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each text, and which of them touch one of its spans of characters."""
        if not passages:
            return []
        if not self._tokenizer.is_fast:
            raise UserError("chat and prompt rows need a tokenizer that gives offsets: one with a tokenizer.json")
        encoded = self._encode([text for text, _ in passages], return_offsets_mapping=True)
        results = []
        for ids, offsets, (_, spans) in zip(encoded.input_ids, encoded.offset_mapping, passages, strict=True):
            starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
            targets = np.zeros(len(ids), dtype=bool)
            for start, end in spans:
                if start < end:
                    targets[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
            results.append((np.array(ids, dtype=np.int32), targets))
        return results

    def frame(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The special tokens that go before and after a text, unless it spells them out."""
        opened = ids[: len(self._opening)].tolist() == self._opening
        closed = ids[len(ids) - len(self._closing) :].tolist() == self._closing
        return np.array([] if opened else self._opening, ids.dtype), np.array(
            [] if closed else self._closing, ids.dtype
        )

    def _pieces(self, text: str) -> Iterator[str]:
        """Cut only where that is seen to change no token."""
        start = 0
        for nearby in range(_PIECE, len(text), _PIECE):
            cuts = (match.start() for match in itertools.islice(_CUTS.finditer(text, nearby, nearby + _PIECE - 1), 8))
            if (cut := next((cut for cut in cuts if self._separates(text, cut)), None)) is not None:
                yield text[start:cut]
                start = cut
        yield text[start:]

    def _separates(self, text: str, cut: int) -> bool:
        before, after = text[max(cut - _AROUND_A_CUT, 0) : cut], text[cut : cut + _AROUND_A_CUT]
        left, right, together = self._ids([before, after, before + after])
        return left + right == together

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self._encode(texts).input_ids

    def _encode(self, texts: list[str], **options: bool) -> Any:
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)


def batches(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += characters(item)
        if size >= _CHARACTERS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
