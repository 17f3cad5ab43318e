"""Counts of what was not trained just as the file has it. They are cached with the tokens and shown before training."""

import enum
from collections import Counter
from typing import NamedTuple


class Topic(str, enum.Enum):
    UNUSED_COLUMN = "unused column"
    UNUSED_KEY = "unused key"  # of a message, or of one of its parts
    LEFT_OUT = "left out"  # a part of a conversation that the chat template did not render
    RENDERED = "rendered"  # one that it did
    REMARK = "remark"  # anything else; the name is a plural phrase


class Note(NamedTuple):
    topic: Topic
    name: str


Notes = Counter[Note]


def remark(phrase: str) -> Note:
    return Note(Topic.REMARK, phrase)


BRANCHED_TURNS = remark("earlier turns that the chat template rewrites, each trained as it was generated")

# The parts of a conversation that a template may leave out, by their names in `allow_left_out`.
PARTS = {
    "system": "system messages",
    "user": "users' messages",
    "answers": "answers, or some of their text",
    "reasoning": "reasoning",
    "earlier_reasoning": "the reasoning of earlier turns",
    "text_beside_calls": "text beside tool calls",
    "tool_calls": "tool calls",
    "parallel_calls": "a message's tool calls after its first",
    "arguments": "the arguments of tool calls",
    "tool_results": "tools' results",
    "tools": "the definitions of tools",
}
