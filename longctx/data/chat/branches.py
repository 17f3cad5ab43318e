"""Training each turn in the context that it has at inference, where a template rewrites earlier turns.

The oracle is a *row* for each trained turn: the conversation through that turn, with only that turn as its target.
The last turn's row is the trunk. A row with which the trunk begins only adds its targets to it, and so does a row with
which a later branch begins, as a tool call's does in the round of its answer. Any other row is a branch.
"""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from longctx.data.chat.grammar import any_of
from longctx.data.chat.marks import Layout, Part
from longctx.data.chat.renderer import Renderer, Rendering, trained_turns
from longctx.data.chat.spelling import is_wrapped_result
from longctx.data.chat.template import ANSWER, CALL, QUESTION, RESULT, TOOL, Setting
from longctx.data.notes import BRANCHED_TURNS, Notes
from longctx.data.rows.types import Conversation, JsonObject, Message, Span
from longctx.data.tokenizing import Passage
from longctx.errors import UserError

_ALWAYS_IN_FULL = 16  # messages; rows up to this long are not worth splicing
_REMEMBERED_OPTIONS = 64


class Branched(NamedTuple):
    """A trunk and its branches. The trunk is cut before special tokens, where that changes no token."""

    trunk: list[Passage]
    branches: list[tuple[int, Passage]]  # each after the number of the trunk's pieces that go before it


class _Row(NamedTuple):
    """A conversation through one turn's last target."""

    text: str
    targets: list[Span]

    @staticmethod
    def of(rendering: Rendering, message: int) -> "_Row":
        turns = [turn for turn in rendering.turns if turn.message == message]
        targets = [span for span in rendering.targets if turns and turns[0].start <= span[0] < turns[-1].end]
        return _Row(rendering.text[: targets[-1][1]] if targets else "", targets)


class Brancher:
    """Renders conversations with one template."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._probed: dict[str, JsonObject | None] = {}

    @functools.cached_property
    def _splitting_tokens(self) -> re.Pattern[str]:
        """The turn tokens before which a text can be cut, and tokenized in two parts, without changing a token."""
        encode = functools.partial(self._renderer.template.tokenizer.encode, add_special_tokens=False)

        def splits(token: str) -> bool:
            around = itertools.product(("a", "a ", "a\n", token), ("b", " b", "\nb"))
            return all(encode(left + token + right) == encode(left) + encode(token + right) for left, right in around)

        return any_of(filter(splits, self._renderer.grammar.turn_tokens & self._renderer.spelling.reserved))

    def render(self, messages: list[Message], setting: Setting, notes: Notes) -> Passage | Branched:
        """Return prepared messages as a trunk with branches, or as one text if they need none."""
        renderer, trained = self._renderer, trained_turns(messages)
        has_earlier_turn = bool(trained) and trained[0] < len(messages) - 1
        if not has_earlier_turn or (thinking := self._probe(setting)) is None:
            rendering = renderer.render(messages, setting)
            renderer.count(rendering, len(messages), notes)
            return renderer.passage(rendering.text, rendering.targets, notes)
        if len(trained) > 1 and any(_has_reasoning(messages[number], renderer) for number in trained):
            setting = setting.with_options(thinking)  # for all turns, since it may change the system prompt
        return self._branched(messages, setting, notes)

    def _probe(self, setting: Setting) -> JsonObject | None:
        """Return None if the template leaves earlier turns as they were, or else the options that reasoning needs."""
        if not self._renderer.grammar.knows_reasoning:
            return None
        options = {name: value for name, value in (setting.options or {}).items() if not isinstance(value, list | dict)}
        if (key := repr((options, bool(setting.tools)))) not in self._probed:
            if len(self._probed) >= _REMEMBERED_OPTIONS:
                self._probed.clear()
            self._probed[key] = self._thinking(options) if self._rewrites(options, bool(setting.tools)) else None
        return self._probed[key]

    def _rewrites(self, options: JsonObject, with_tools: bool) -> bool:
        think = self._renderer.grammar.think
        reasoned, reasoned_call = (dataclasses.replace(message, reasoning="zqReasoning") for message in (ANSWER, CALL))
        inline = Message("assistant", f"{think.opening}zqReasoning{think.closing}{ANSWER.content}") if think else ANSWER
        for first_round in ([reasoned], [inline], [ANSWER], [reasoned_call, RESULT, CALL, RESULT, reasoned]):
            messages = [QUESTION, *first_round, QUESTION, ANSWER, QUESTION, reasoned, QUESTION, first_round[-1]]
            try:
                prepared = self._renderer.prepare(Conversation(messages, [TOOL] * with_tools, options), None, Notes())
                if isinstance(self._branched(*prepared, Notes()), Branched):
                    return True
            except UserError:  # the template refuses such messages
                continue
        return False

    def _thinking(self, options: JsonObject) -> JsonObject:
        """Return the options that a last turn needs to keep its reasoning."""
        setting = self._renderer.template.plain.with_options(options)
        rendering = self._renderer.render([QUESTION, dataclasses.replace(ANSWER, reasoning="zqReasoning")], setting)
        return rendering.layout.setting.options or {}

    def _branched(self, messages: list[Message], setting: Setting, notes: Notes) -> Passage | Branched:
        renderer, trained = self._renderer, trained_turns(messages)
        rendering = renderer.render(messages, setting)
        ends = _row_ends(messages, trained, rendering)
        if ends[trained[-1]] < len(rendering.layout.messages):
            rendering = renderer.render(messages[: ends[trained[-1]]], setting)
        earlier = set(trained[:-1])
        renderer.count(rendering, len(messages), notes, (p for p in rendering.layout.parts if p.message not in earlier))

        trunk = _Row(rendering.text, _Row.of(rendering, trained[-1]).targets)
        tokens = [match.span() for match in self._splitting_tokens.finditer(trunk.text)]
        tails: list[tuple[int, _Row]] = []
        latest = _Row("", [])  # the last branch that was rendered in full, with which earlier rows may begin
        for row, is_in_full in _EarlierRows(renderer, messages, setting, ends, notes).before(rendering):
            if trunk.text.startswith(row.text):
                trunk.targets.extend(row.targets)
                continue
            notes[BRANCHED_TURNS] += 1
            if latest.text.startswith(row.text):
                latest.targets.extend(row.targets)
                continue
            if is_in_full:
                latest, row = row, latest
            tails += [_tail(row, trunk.text, tokens)] if row.targets else []
        tails += [_tail(latest, trunk.text, tokens)] if latest.targets else []
        if not tails:
            return renderer.passage(trunk.text, sorted(trunk.targets), notes)
        cuts = sorted({0, *(cut for cut, _ in tails)})
        pieces = [renderer.passage(*piece, notes) for piece in _pieces(trunk, cuts)]
        branches = [(bisect.bisect_left(cuts, cut), renderer.passage(*tail, Notes())) for cut, tail in reversed(tails)]
        return Branched(pieces, branches)


class _EarlierRows:
    """The rows of a conversation's trained turns before the last, in time that does not grow with their square.

    A row is spliced from two renderings: its history from that of a later turn, and its turn from that of a few
    messages. That is right only if the messages between the two turns do not rewrite the history. So the first time
    that messages of some kinds follow messages of some kinds, the splice is compared with the row rendered in full,
    and it is used again only if they are equal.
    """

    def __init__(
        self, renderer: Renderer, messages: list[Message], setting: Setting, ends: dict[int, int], notes: Notes
    ) -> None:
        self._renderer, self._messages, self._setting, self._ends, self._notes = (
            renderer,
            messages,
            setting,
            ends,
            notes,
        )
        self._kinds = [_kind(message, renderer) for message in messages]
        self._questions: list[int] = []  # for each message, the number of the user's last before it
        self._rounds: list[Hashable] = []  # and the kinds of message before it, in its round and in the one before
        question, earlier, current = 0, frozenset[Hashable](), frozenset[Hashable]()
        for number, (message, kind) in enumerate(zip(messages, self._kinds, strict=True)):
            self._questions.append(question)
            self._rounds.append((earlier, current))
            if message.role == "user" and not is_wrapped_result(message):
                question, earlier, current = number, current, frozenset()
            current |= {kind}

    def before(self, last: Rendering) -> Iterator[tuple[_Row, bool]]:
        """Yield the rows from the latest to the first, each with whether it was rendered in full."""
        history, anchors = last, _anchors(last.layout)
        can_splice: dict[Hashable, bool] = {}
        for later, number in itertools.pairwise(sorted(self._ends, reverse=True)):
            situation = self._rounds[number], tuple(self._kinds[max(number - 1, 0) : self._ends[later]])
            spliced = None
            if number >= _ALWAYS_IN_FULL and can_splice.get(situation, True):
                spliced = self._spliced(number, history, anchors.get(number - 1))
            if spliced and situation in can_splice:
                row, rendering, place = spliced
            else:
                # A template may refuse a row that the model never generates, such as a greeting before any question.
                with contextlib.suppress(UserError):
                    history = self._renderer.render(self._messages[: self._ends[number]], self._setting)
                row, rendering, place, anchors = _Row.of(history, number), history, number, _anchors(history.layout)
                if spliced:
                    can_splice[situation] = spliced[0] == row
            parts = (part for part in rendering.layout.parts if part.message == place)
            self._renderer.count_parts(rendering, parts, self._notes)
            yield row, rendering is history

    def _spliced(
        self, number: int, history: Rendering, anchor: tuple[int, Part] | None
    ) -> tuple[_Row, Rendering, int] | None:
        """Return a turn's row, the short rendering that it ends with, and the turn's number there; or else None."""
        messages, question = self._messages, self._questions[number]
        first = next((n for n in range(number - 1, question, -1) if messages[n].role == "assistant"), question)
        system = [0] * (messages[0].role in ("system", "developer"))
        window = sorted({*system, question, *range(first, self._ends[number])})
        try:
            short = self._renderer.render([messages[n] for n in window], self._setting)
        except UserError:
            return None
        place = window.index(number)
        own_anchor, own = _anchors(short.layout).get(place - 1), _Row.of(short, place)
        if anchor is None or own_anchor is None or short.layout.setting.options != history.layout.setting.options:
            return None
        (cut, part), (own_cut, own_part) = anchor, own_anchor
        if (part.kind, part.source, part.text) != (own_part.kind, own_part.source, own_part.text) or not own.targets:
            return None
        return _Row(history.text[:cut] + own.text[own_cut:], _moved(own.targets, cut - own_cut)), short, place


def _row_ends(messages: Sequence[Message], trained: list[int], rendering: Rendering) -> dict[int, int]:
    """Return how many messages each trained turn's row has. Gemma 4 writes a call's text after the call's results."""
    interrupted = {one.message for one, other in itertools.pairwise(rendering.turns) if one.message == other.message}
    ends = {number: number + 1 for number in trained}
    for number in interrupted.intersection(trained):
        while ends[number] < len(messages) and messages[ends[number]].role == "tool":
            ends[number] += 1
    return ends


def _has_reasoning(message: Message, renderer: Renderer) -> bool:
    think = renderer.grammar.think
    return bool(message.reasoning or (think and think.closing in message.content))


def _kind(message: Message, renderer: Renderer) -> Hashable:
    """Return all of a message by which a template is likely to choose how to render it, or those before it."""
    has = message.content.strip(), message.reasoning, _has_reasoning(message, renderer), message.results
    return (
        message.role,
        is_wrapped_result(message),
        min(len(message.calls), 2),
        frozenset(message.extra),
        *map(bool, has),
    )


def _anchors(layout: Layout) -> dict[int, tuple[int, Part]]:
    """Return for each message that is in the text where its first part starts, and that part."""
    shown = (part for part in reversed(layout.parts) if part.first in layout.places)
    return {part.message: (layout.places[part.first], part) for part in shown}


def _tail(row: _Row, trunk: str, tokens: list[Span]) -> tuple[int, _Row]:
    """Return the last of the trunk's `tokens` that comes before a row differs or trains, and the row from there on."""
    targets = sorted(row.targets)
    shared = _common_length(trunk, row.text[: targets[0][0]])
    count = bisect.bisect_right(tokens, shared, key=lambda token: token[1])
    cut = tokens[count - 1][0] if count else 0
    return cut, _Row(row.text[cut:], _moved(targets, -cut))


def _pieces(row: _Row, cuts: list[int]) -> Iterator[_Row]:
    """Yield a row's text from each cut to the next."""
    targets = sorted(row.targets)
    for start, end in itertools.pairwise([*cuts, len(row.text)]):
        first = bisect.bisect_right(targets, start, key=lambda span: span[1])
        last = bisect.bisect_left(targets, end, key=lambda span: span[0])
        yield _Row(row.text[start:end], _moved([(max(a, start), min(b, end)) for a, b in targets[first:last]], -start))


def _moved(spans: list[Span], by: int) -> list[Span]:
    return [(start + by, end + by) for start, end in spans]


def _common_length(one: str, other: str) -> int:
    """Return how many characters two texts begin with alike. Halving leaves the comparing to C."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one.startswith(other[low:middle], low) else (low, middle - 1)
    return low
