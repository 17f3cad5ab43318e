"""Keeping a message's text apart from the template's: `<|im_end|>` in a message is text, and ends no turn.

Each such token is replaced by a placeholder before rendering and put back afterwards, when its place is known.
"""

import bisect
import contextlib
import dataclasses
import json
import re
import uuid
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from longctx.data.chat.grammar import Grammar, any_of
from longctx.data.rows.types import Message, Span, ToolCall

# Marks and placeholders start with this. It is plain ASCII, which JSON leaves alone, and no data can hold it.
STEM = f"zq{uuid.uuid4().hex[:10]}"
_PLACEHOLDER = re.compile(rf"{STEM}t([0-9a-f]+)z")
# Qwen's templates take a user's message that is wrapped in these for tools' results.
_RESULT_TAGS = ("<tool_response>", "</tool_response>")


class Replaced(NamedTuple):
    text: str
    spans: list[Span]  # of the replacements in the text
    move: Callable[[int], int]  # from a place in the old text to the same place in this


class Spelling:
    """`markup` are tokens that the user added for use in messages."""

    def __init__(self, grammar: Grammar, special_tokens: Collection[str], markup: Collection[str]) -> None:
        in_others = grammar.turn_tokens | (set(special_tokens) - grammar.written_tokens - set(markup))
        self.reserved = frozenset(in_others & grammar.tokens)
        self._in_answers, self._in_others = any_of(grammar.turn_tokens), any_of(in_others)
        self._in_wrapped_results = any_of(in_others - set(_RESULT_TAGS))

    def hide(self, message: Message) -> Message:
        """Return the message with a placeholder for each token that only the template may write."""
        pattern = self._in_answers if message.role == "assistant" else self._in_others
        return dataclasses.replace(
            hide_in_content(message, self._in_wrapped_results if is_wrapped_result(message) else pattern),
            reasoning=_hidden(message.reasoning, pattern),
            calls=tuple(_hidden_call(call, pattern) for call in message.calls),
            results=tuple(self.hide_in(list(message.results))),
            extra=_hidden(message.extra, pattern),
        )

    def hide_in(self, value: Any) -> Any:
        """Return tools, options or other JSON with placeholders in all its text."""
        return _hidden(value, self._in_others)


def is_wrapped_result(message: Message) -> bool:
    """Return whether a user's message is, to Qwen's templates, a tool's result."""
    body = message.content.strip()
    return message.role == "user" and body.startswith(_RESULT_TAGS[0]) and body.endswith(_RESULT_TAGS[1])


def hide_in_content(message: Message, pattern: re.Pattern[str], start: int = 0) -> Message:
    if not pattern.search(message.content, start):
        return message
    content, _, move = _replace(pattern, _placeholder, message.content, start)
    spans = tuple((move(first), move(end)) for first, end in message.untrained_spans)
    return dataclasses.replace(message, content=content, untrained_spans=spans)


def reveal(text: str) -> Replaced:
    """Put back what the placeholders stand for."""
    return _replace(_PLACEHOLDER, lambda match: bytes.fromhex(match[1]).decode(), text)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of a JSON value with each string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list) else value


def _hidden(value: Any, pattern: re.Pattern[str]) -> Any:
    return map_strings(value, lambda text: pattern.sub(_placeholder, text))


def _hidden_call(call: ToolCall, pattern: re.Pattern[str]) -> ToolCall:
    if isinstance(call.arguments, str) and "\\" in call.arguments:  # JSON may spell a token with escapes
        with contextlib.suppress(ValueError):
            if (hidden := _hidden(arguments := json.loads(call.arguments), pattern)) != arguments:
                call = call._replace(arguments=hidden)
    return ToolCall(*_hidden(list(call), pattern))


def _placeholder(token: re.Match[str]) -> str:
    return f"{STEM}t{token[0].encode().hex()}z"


def _replace(pattern: re.Pattern[str], new: Callable[[re.Match[str]], str], text: str, start: int = 0) -> Replaced:
    pieces: list[str] = []
    spans: list[Span] = []
    old_ends, growth = [0], [0]
    for match in pattern.finditer(text, start):
        pieces += [text[old_ends[-1] : match.start()], replacement := new(match)]
        spans.append((match.start() + growth[-1], match.start() + growth[-1] + len(replacement)))
        old_ends.append(match.end())
        growth.append(spans[-1][1] - match.end())

    def move(place: int) -> int:
        passed = bisect.bisect_right(old_ends, max(place, 0)) - 1
        moved = place + growth[passed]
        return min(moved, spans[passed][1]) if passed < len(spans) else moved

    return Replaced("".join([*pieces, text[old_ends[-1] :]]), spans, move)
