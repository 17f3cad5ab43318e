"""The chat templates that TRL ships, and conversations to run through them."""

import functools
import re
from datetime import datetime
from pathlib import Path

import trl

from longctx.config import Source
from longctx.data.chat import ChatFormat
from longctx.data.notes import Topic
from longctx.data.rows import Record, RowReader
from tests.tokenizer import byte_tokenizer

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_SPECIAL = r"<\|[\w/\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</s>"  # noqa: RUF001
_ORDINARY = r"</?(?:think|tool_call|tool_response|assistant)>"

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "GIVEN_description",
            "parameters": {"type": "object", "properties": {"q": {"type": "string", "description": "GIVEN_q"}}},
        },
    }
    for name in ("lookup", "fetch")
]


def user(number):
    return {"role": "user", "content": f"GIVEN_question{number}"}


def answer(number, **keys):
    return {"role": "assistant", "content": f"OWN_answer{number}", **keys}


def calling(*numbers, **keys):
    calls = [
        {
            "id": f"call{n:05}",
            "type": "function",
            "function": {"name": _tool(n), "arguments": {"q": f"OWN_argument{n}"}},
        }
        for n in numbers
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls, **keys}


def result(number):
    return {
        "role": "tool",
        "tool_call_id": f"call{number:05}",
        "name": _tool(number),
        "content": f"GIVEN_result{number}",
    }


def _tool(number):
    return TOOLS[number % 2]["function"]["name"]


def _inline(number):
    return answer(number, content=f"<think>\nOWN_reasoning{number}\n</think>\n\nOWN_answer{number}")


def _reasoned(number):
    return {"reasoning_content": f"OWN_reasoning{number}"}


# What the model must write starts with OWN, and what it is given with GIVEN.
CONVERSATIONS = {
    "plain": {"messages": [user(1), answer(1), user(2), answer(2)]},
    "system": {"messages": [{"role": "system", "content": "GIVEN_system"}, user(1), answer(1)]},
    "reasoning": {"messages": [user(1), answer(1, **_reasoned(1)), user(2), answer(2, **_reasoned(2))]},
    "inline reasoning": {"messages": [user(1), _inline(1), user(2), _inline(2)]},
    "last call": {"messages": [user(1), calling(1)], "tools": TOOLS},
    "parallel calls": {"messages": [user(1), calling(1, 2), result(1), result(2), answer(1)], "tools": TOOLS},
    "text beside a call": {"messages": [user(1), calling(1, content="OWN_text"), result(1), answer(1)], "tools": TOOLS},
    "tool chain": {
        "messages": [
            user(1),
            *(message for n in range(1, 7) for message in (calling(n, **_reasoned(n) if n % 2 else {}), result(n))),
            answer(1),
            user(2),
            calling(7),
            result(7),
            answer(2),
        ],
        "tools": TOOLS,
    },
}


@functools.cache
def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(name):
    """Bytes, and tokens for the template's markup. EOS is none of them, so it tells longctx nothing."""
    found = (sorted(set(re.findall(pattern, source(name)))) for pattern in (_SPECIAL, _ORDINARY))
    return byte_tokenizer(source(name), *found)


def render(chat, row):
    """Return the text, its targets as pieces of text and as spans, and what was left out."""
    conversation, notes = RowReader(Source(path="-")).read(Record("-", "-", row))
    passage = chat.render(conversation, datetime.now(), notes)
    left_out = {note.name: count for note, count in notes.items() if note.topic == Topic.LEFT_OUT}
    return passage.text, list(passage.targets), left_out


def trained(name_or_tokenizer, messages, **row):
    """Return each stretch of text that is a target."""
    tokenizer = tokenizer_for(name_or_tokenizer) if isinstance(name_or_tokenizer, str) else name_or_tokenizer
    text, spans, _ = render(ChatFormat(tokenizer), {"messages": messages, **row})
    return [text[start:end] for start, end in spans]
