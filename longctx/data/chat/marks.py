"""Finding where each part of a conversation lies in its rendering, or that it is missing there.

The conversation is rendered a second time with a numbered mark in each part. If removing the marks gives the first
rendering, they changed nothing, and their places hold for it.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from longctx.data.chat.reasoning import ThinkTags
from longctx.data.chat.spelling import STEM, map_strings
from longctx.data.chat.template import Setting, Template
from longctx.data.rows.types import JsonObject, Message, Span
from longctx.errors import UserError

_MARK = re.compile(rf"{STEM}m(\d+)z")
_FIRST_WORD = re.compile(r"<[^<>]{1,40}>|/\w+|.", re.DOTALL)

# "given" is the text of any role but the assistant, and "untrained" a span within the assistant's.
Kind = Literal["text", "reasoning", "call", "given", "result", "tools", "untrained"]


class Part(NamedTuple):
    """A piece of a conversation that a template may show or leave out."""

    message: int  # -1 for the tools
    kind: Kind
    first: int  # the numbers of its first and last marks
    last: int
    source: Span = (0, 0)  # what lies between those, as a span of the message's content or reasoning
    text: str = ""
    number: int = 0  # of a call, among its message's

    @property
    def is_the_models(self) -> bool:
        return self.kind in ("text", "reasoning", "call")


class Layout(NamedTuple):
    text: str
    setting: Setting
    messages: Sequence[Message]
    marked: list[Message]
    parts: list[Part]
    places: dict[int, int]  # in the text, of each mark that is there, in their order

    def span(self, part: Part) -> Span | None:
        """Return where a part lies, or None unless both its ends are there."""
        found = part.first in self.places and part.last in self.places
        return (self.places[part.first], self.places[part.last]) if found else None

    def is_whole(self, part: Part) -> bool:
        """Return whether a part is there, and has lost no more than white space."""
        span = self.span(part)
        if span is None or span[1] - span[0] >= len(part.text):
            return span is not None
        return _printing(self.text[span[0] : span[1]]) >= _printing(part.text)


def lay_out(template: Template, think: ThinkTags | None, messages: Sequence[Message], setting: Setting) -> Layout:
    """Render a conversation, and find its parts in the text."""
    text = template.render(messages, setting)
    # Some templates look at how a message starts or ends, or at whether it is empty.
    for inside, empty_ones in itertools.product((False, True), (True, False)):
        marker = _Marker(think, inside, empty_ones)
        marked = [marker.message(number, message) for number, message in enumerate(messages)]
        unmarked, places = remove_marks(template.probe(*marked, setting=marker.setting(setting)))
        if unmarked == text:
            return Layout(text, setting, messages, marked, marker.parts, places)
    raise UserError("cannot find the assistant's turns: the chat template changes the text that it is given")


def remove_marks(text: str) -> tuple[str, dict[int, int]]:
    """Return the text without marks, and where each first was: a tool's name may come again with its result."""
    pieces = _MARK.split(text)
    places: dict[int, int] = {}
    for number, place in zip(pieces[1::2], itertools.accumulate(map(len, pieces[::2])), strict=False):
        places.setdefault(int(number), place)
    return "".join(pieces[::2]), places


class _Marker:
    def __init__(self, think: ThinkTags | None, inside: bool, empty_ones: bool) -> None:
        self._think, self._inside, self._empty_ones = think, inside, empty_ones
        self._numbers = itertools.count()
        self.parts: list[Part] = []

    def setting(self, setting: Setting) -> Setting:
        """Mark the name of the first tool that is a function."""
        tools = list(setting.tools)
        for number, tool in enumerate(tools):
            if isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str):
                tools[number] = tool | {"function": function | {"name": self._point(-1, "tools") + function["name"]}}
                break
        return setting._replace(tools=tools)

    def message(self, number: int, message: Message) -> Message:
        results = tuple(self._result(number, result) for result in message.results)
        if message.role != "assistant":
            content = self._given(number, message.content) if message.content or not results else ""
            return dataclasses.replace(message, content=content, results=results)
        reasoning = message.reasoning
        if reasoning:
            untrained = () if message.reasoning_trained else ((0, len(reasoning)),)
            reasoning = _insert(
                reasoning, self._written(number, "reasoning", reasoning, (0, len(reasoning)), untrained)
            )
        content, spans = message.content, message.untrained_spans
        thought, answer = (self._think and self._think.split(content)) or ((0, 0), 0)
        marks = self._written(number, "reasoning", content, thought, spans)
        marks += self._written(number, "text", content, (answer, len(content)), spans)
        if not content[answer:].strip() and not message.calls and not results and self._empty_ones:
            marks.append((answer, self._point(number, "text")))
        calls = (
            call._replace(name=self._point(number, "call", place) + call.name)
            for place, call in enumerate(message.calls)
        )
        return dataclasses.replace(
            message, content=_insert(content, marks), reasoning=reasoning, calls=tuple(calls), results=results
        )

    def _given(self, number: int, content: str) -> str:
        """Mark the text of a user, a tool or the system. If need be one mark will do, as none of it is a target."""
        start, end = _stripped(content, (0, len(content)))
        if start == end and not self._empty_ones:
            return content
        if start < end and not self._inside:
            return _insert(content, self._pair(number, "given", content, (start, end)))
        if word := _FIRST_WORD.match(content, start, end):
            end = word.end()
        return _insert(content, [(end, self._point(number, "given"))])

    def _result(self, number: int, result: JsonObject) -> JsonObject:
        """Mark each string of a result alike, since a template may print its name, its response or both."""
        mark = self._point(number, "result")
        return {
            key: map_strings(value, lambda text: _insert(text, [(_stripped(text, (0, len(text)))[0], mark)]))
            if key in ("name", "response")
            else value
            for key, value in result.items()
        }

    def _written(
        self, number: int, kind: Kind, text: str, span: Span, untrained: Sequence[Span]
    ) -> list[tuple[int, str]]:
        """Return marks for both ends of what the assistant wrote, and of the untrained spans within it."""
        start, end = _stripped(text, span)  # templates trim, which the marks must not hinder
        if start == end:
            return []
        if self._inside and text[start] == "<" and (tag := _FIRST_WORD.match(text, start, end)):
            start = tag.end()
        first, last = self._pair(number, kind, text, (start, end))
        inner = [(max(a, start), min(b, end)) for a, b in untrained if a < end and b > start]
        return [first, *(mark for span in inner for mark in self._pair(number, "untrained", text, span)), last]

    def _pair(self, number: int, kind: Kind, text: str, span: Span) -> list[tuple[int, str]]:
        first, last = next(self._numbers), next(self._numbers)
        self.parts.append(Part(number, kind, first, last, span, text[span[0] : span[1]]))
        return [(span[0], f"{STEM}m{first}z"), (span[1], f"{STEM}m{last}z")]

    def _point(self, number: int, kind: Kind, place: int = 0) -> str:
        mark = next(self._numbers)
        self.parts.append(Part(number, kind, mark, mark, number=place))
        return f"{STEM}m{mark}z"


def _stripped(text: str, span: Span) -> Span:
    """Return a span without the white space at its ends."""
    piece = text[span[0] : span[1]]
    end = span[0] + len(piece.rstrip())
    return min(span[1] - len(piece.lstrip()), end), end


def _printing(text: str) -> int:
    return sum(map(len, text.split()))


def _insert(text: str, marks: list[tuple[int, str]]) -> str:
    pieces, done = [], 0
    for place, mark in sorted(marks, key=lambda placed: placed[0]):
        pieces += [text[done:place], mark]
        done = place
    return "".join([*pieces, text[done:]])
