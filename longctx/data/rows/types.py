"""A record as a file has it, and the kinds of row that records become."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from longctx.data.notes import Note

Span = tuple[int, int]  # of characters, without the end
JsonObject = dict[str, Any]
UNREAD = ...  # stands for a table's cell that nothing would use, and that was therefore not converted


class Record(NamedTuple):
    file: str
    origin: str  # the file and the line, for errors
    fields: JsonObject
    notes: tuple[Note, ...] = ()  # what the reader passed over on its way here


class Text(NamedTuple):
    text: str
    prompt: str | None = None  # comes before the text, and is no target


class ToolCall(NamedTuple):
    name: str
    arguments: Any  # an object, or JSON text, as the file has them
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str | None = None  # if it is given apart from the content
    calls: tuple[ToolCall, ...] = ()
    results: tuple[JsonObject, ...] = ()  # Gemma's `tool_responses`, which lie in the message that made the calls
    trained: bool = True  # only ever followed for the assistant
    untrained_spans: tuple[Span, ...] = ()  # of the content
    reasoning_trained: bool = True
    extra: JsonObject = field(default_factory=dict)  # other keys, which go to the template as they are

    def from_place(self, start: int) -> "Message":
        """Return the message with its content from `start` on."""
        spans = tuple((max(first - start, 0), end - start) for first, end in self.untrained_spans if end > start)
        return replace(self, content=self.content[start:], untrained_spans=spans)


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[JsonObject]  # each as {"type": "function", "function": {...}}
    template_options: JsonObject
    has_prompt: bool = False  # whether all before the first target is a prompt, of which no role trains


class Tokens(NamedTuple):
    documents: list[tuple[np.ndarray, np.ndarray | None]]  # the ids and labels of each


class Pair(NamedTuple):
    """A preference pair. Each side is the prompt and then one answer."""

    chosen: Text | Conversation
    rejected: Text | Conversation


class TokenPair(NamedTuple):
    prompt: np.ndarray
    chosen: np.ndarray
    rejected: np.ndarray


Row = Text | Conversation | Tokens | Pair | TokenPair


class Reading(NamedTuple):
    """What a run takes of its rows, by the recipe's keys."""

    pairs: bool = False  # objective: dpo
    completion_only: bool = True
    assistant_only: bool = True
    every_turn: bool = True  # reasoning_turns: all
    max_prompt_length: int | None = None
    limits_each_side: bool = False  # max_length_counts: longer_answer
    shares_prefixes: bool = True  # whether the model can run a branch off a trunk
