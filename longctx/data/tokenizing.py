"""Text to token ids, on all cores and in bounded memory."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tokenizers
from transformers import BatchEncoding, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from longctx.config import T
from longctx.errors import UserError

_BYTES_PER_BATCH = 2**21  # the tokenizer spreads a batch over all cores, and takes some 100 times its size in memory
_PIECE = 2**16  # characters
_AROUND_A_CUT = 256
_WORD_ENDS = re.compile(r"(?<=\w)(?=\W)")
_FIRST_STAND_IN = 0x100000  # Unicode's last plane is for private use


class Passage(NamedTuple):
    """A text of which only some is trained."""

    text: str
    targets: Sequence[tuple[int, int]]  # spans of characters, in order
    spelled: Sequence[tuple[int, int]] = ()  # spans that spell a token of `reserved`, and must not become it
    reserved: frozenset[str] = frozenset()


class _Piece(NamedTuple):
    """A stretch of a long text. It starts a little early, so that its own first token comes out as in the whole."""

    start: int
    end: int
    lead_in: int = 0  # tokens at its start that belong to the piece before


class TextEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        bare, framed = self._ids(["a"])[0], tokenizer("a").input_ids
        start = next(place for place in range(len(framed) + 1) if framed[place : place + len(bare)] == bare)
        self._opening, self._closing = framed[:start], framed[start + len(bare) :]
        if tokenizer.eos_token_id is not None and self._closing[-1:] != [tokenizer.eos_token_id]:
            self._closing.append(tokenizer.eos_token_id)
        self._speller = functools.cache(functools.partial(_Speller, tokenizer))

    def plain(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.concatenate(list(chunks)) for chunks in self.stream(texts)]

    def stream(self, texts: Sequence[str]) -> Iterator[Iterator[np.ndarray]]:
        """Yield each text's ids in chunks, which must be taken before the next text's."""

        def chunks() -> Iterator[tuple[int, np.ndarray]]:
            for batch in self._batches_of_pieces(texts):
                encoded = self._ids([texts[owner][piece.start : piece.end] for owner, piece in batch])
                for (owner, piece), ids in zip(batch, encoded, strict=True):
                    yield owner, np.array(ids[piece.lead_in :], dtype=np.int32)

        return ((ids for _, ids in own) for _, own in itertools.groupby(chunks(), lambda chunk: chunk[0]))

    def with_targets(self, passages: Sequence[Passage]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the ids of each passage, and which of them touch one of its target spans."""
        if passages and not self._tokenizer.is_fast:
            raise UserError("chat and prompt rows need a tokenizer that gives offsets: one with a tokenizer.json")
        results: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for reserved in {passage.reserved if passage.spelled else None for passage in passages}:
            own = {n: p for n, p in enumerate(passages) if (p.reserved if p.spelled else None) == reserved}
            if reserved is None:
                encoded = self.masked(list(own.values()))
            else:
                speller = self._speller(reserved)
                encoded = speller.text_encoder.masked([speller.rewritten(passage) for passage in own.values()])
            results.update(zip(own, encoded, strict=True))
        return [results[number] for number in range(len(passages))]

    def frame(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the special tokens that go before and after a text, unless it spells them out."""
        opened = ids[: len(self._opening)].tolist() == self._opening
        closed = ids[len(ids) - len(self._closing) :].tolist() == self._closing
        opening, closing = [] if opened else self._opening, [] if closed else self._closing
        return np.array(opening, ids.dtype), np.array(closing, ids.dtype)

    def masked(self, passages: Sequence[Passage]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Do as `with_targets` does, for passages whose special tokens are all meant as such."""
        texts = [passage.text for passage in passages]
        spans = [np.array([s for s in p.targets if s[0] < s[1]], np.int64).reshape(-1, 2).T for p in passages]
        chunks: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in passages]
        for batch in self._batches_of_pieces(texts):
            encoded = self._encode([texts[owner][p.start : p.end] for owner, p in batch], return_offsets_mapping=True)
            for (owner, piece), ids, offsets in zip(batch, encoded.input_ids, encoded.offset_mapping, strict=True):
                starts, ends = np.array(offsets[piece.lead_in :], np.int64).reshape(-1, 2).T + piece.start
                # A token touches a span if more spans start before its end than are over by its start.
                touches = np.searchsorted(spans[owner][0], ends) > np.searchsorted(spans[owner][1], starts, "right")
                chunks[owner].append((np.array(ids[piece.lead_in :], np.int32), touches))
        return [(np.concatenate([ids for ids, _ in own]), np.concatenate([mask for _, mask in own])) for own in chunks]

    def _batches_of_pieces(self, texts: Sequence[str]) -> Iterator[list[tuple[int, _Piece]]]:
        pieces = ((owner, piece) for owner, text in enumerate(texts) for piece in self._pieces(text))
        return batches(pieces, lambda owned: (owned[1].end - owned[1].start) * _bytes_a_character(texts[owned[0]]))

    def _pieces(self, text: str) -> Iterator[_Piece]:
        """Cut a long text, but only where that is seen to change no token."""
        start = lead_in = 0
        for nearby in range(_PIECE, len(text) - _AROUND_A_CUT, _PIECE):
            for early, cut in self._places_to_cut(text, start, nearby):
                left, together = self._ids([text[early:cut], text[early : cut + _AROUND_A_CUT]])
                if together[: len(left)] == left and len(together) > len(left):
                    yield _Piece(start, cut, lead_in)
                    start, lead_in = early, len(left)
                    break
        yield _Piece(start, len(text), lead_in)

    def _places_to_cut(self, text: str, start: int, nearby: int) -> Iterator[tuple[int, int]]:
        """Yield places to cut, each after the place from which the next piece would lead in."""
        last = min(nearby + _PIECE // 2, len(text) - _AROUND_A_CUT)
        for word_end in itertools.islice(_WORD_ENDS.finditer(text, nearby, last), 8):
            yield max(word_end.start() - _AROUND_A_CUT, 0), word_end.start()
        # Without words, as in DNA or a long number, only the tokens since the last cut say where one ends.
        start = max(start, nearby - 2 * _PIECE)
        if self._tokenizer.is_fast:
            (offsets,) = self._encode(
                [text[start : nearby + _AROUND_A_CUT]], return_offsets_mapping=True
            ).offset_mapping
            edges = sorted({start + first for first, _ in offsets if start + first <= nearby})
            earlier = [edge for edge in edges if edge <= edges[-1] - _AROUND_A_CUT]
            yield from ((earlier[-1], cut) for cut in edges[:-9:-1] if earlier and cut > earlier[-1])
        else:
            yield from ((max(cut - _AROUND_A_CUT, 0), cut) for cut in range(nearby, nearby + 32))

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self._encode(texts).input_ids

    def _encode(self, texts: list[str], return_offsets_mapping: bool = False) -> BatchEncoding:
        return self._tokenizer(
            texts,
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=return_offsets_mapping,
            verbose=False,
        )


class _Speller:
    """A copy of a tokenizer that knows its reserved tokens by other names, and so reads their spellings as text.

    Each stand-in is as long as its token, so that offsets hold. Tokenizing the spelled spans apart would not do: their
    ends would not merge with the text around them, and many tokenizers put a space before each text.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, reserved: frozenset[str]) -> None:
        by_length = sorted(reserved, key=lambda token: (-len(token), token))
        self._names = names = {token: chr(_FIRST_STAND_IN + n) * len(token) for n, token in enumerate(by_length)}
        self._tokens, self._stand_ins = (re.compile("|".join(map(re.escape, s))) for s in (names, names.values()))
        state = json.loads(tokenizer.backend_tokenizer.to_str()) | {"post_processor": None}
        for token in state["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        model = state["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(token, token): number for token, number in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
        if "merges" in model:
            pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
            model["merges"] = [pair for pair in pairs if reserved.isdisjoint((*pair, "".join(pair)))]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        copy = tokenizers.Tokenizer.from_str(json.dumps(state))
        self.text_encoder = TextEncoder(PreTrainedTokenizerFast(tokenizer_object=copy))

    def rewritten(self, passage: Passage) -> Passage:
        """Return the passage with stand-ins for the reserved tokens, except where it only spells them."""
        if self._stand_ins.search(passage.text):
            raise UserError("a message holds both a special token's spelling and a run of private-use characters")
        edges = [0, *itertools.chain.from_iterable(passage.spelled), len(passage.text)]
        pieces = [passage.text[start:end] for start, end in itertools.pairwise(edges)]
        pieces[::2] = [self._tokens.sub(lambda token: self._names[token[0]], piece) for piece in pieces[::2]]
        return Passage("".join(pieces), passage.targets)


def batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield the items in lists of about as many bytes as the tokenizer should take at once."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= _BYTES_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _bytes_a_character(text: str) -> int:
    return 1 if text.isascii() else 3
