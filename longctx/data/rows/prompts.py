"""Rows that hold a prompt and an answer, or messages, with the system prompt, context and tools beside them."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from longctx.data.rows.messages import MessageReader, read_tools
from longctx.data.rows.types import Conversation, JsonObject, Message, Text
from longctx.data.rows.values import as_json, as_text, decoded
from longctx.errors import UserError

_MESSAGES_AS_JSON = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def is_messages_as_json(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_MESSAGES_AS_JSON.match(cell))


def alpaca_row(
    row: JsonObject, instruction: str, output: str, reader: MessageReader, has_chat_template: bool
) -> Text | Conversation:
    """Return an instruction and its output, removing from `row` each column that goes with them."""
    given = as_text(row.pop("input", ""), "input")
    given = _paragraphs(given, _pop_context(row, [instruction, given]))
    history = decoded(row.pop("history", None), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError("history must be a list of [instruction, output] pairs")
    if not has_chat_template and not history:
        sections = {"": _pop_system(row, reader), "### Instruction:\n": instruction, "### Input:\n": given}
        prompt = "".join(f"{heading}{body}\n\n" for heading, body in sections.items() if body)
        return Text(output, prompt + "### Response:\n")
    pairs = [*history, [_paragraphs(instruction, given), output]]
    roles = ("user", "assistant")
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return conversation_row(row, reader.read(turns), reader)


def prompted_row(
    row: JsonObject, prompt: Any, completion: Any, reader: MessageReader, completion_only: bool = True
) -> Text | Conversation:
    """Return a prompt and its completion, each text or messages, removing from `row` what goes with them."""
    if is_messages_as_json(prompt) and is_messages_as_json(completion):
        prompt, completion = decoded(prompt, "prompt"), decoded(completion, "completion")
    if not isinstance(prompt, list) and not isinstance(completion, list):
        prompt, system = as_text(prompt, "prompt"), _pop_system(row, reader)
        before = _paragraphs("" if system in prompt else system, _pop_context(row, [prompt]))
        return Text(as_text(completion, "completion"), f"{before}\n\n{prompt}" if before else prompt)
    if not isinstance(prompt, list):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(completion, list):
        is_message = isinstance(completion, dict) and ("role" in completion or "from" in completion)
        completion = [completion if is_message else {"role": "assistant", "content": completion}]
    trained = [not completion_only] * len(prompt) + [True] * len(completion)
    return conversation_row(row, reader.read(prompt + completion, trained), reader)._replace(has_prompt=completion_only)


def conversation_row(row: JsonObject, messages: list[Message], reader: MessageReader) -> Conversation:
    """Return the messages with the row's context, system prompt, tools and options."""
    earlier = row.get("context")
    if isinstance(earlier, list) and all(isinstance(turn, dict) and "role" in turn for turn in earlier):
        messages = reader.read(row.pop("context"), [False] * len(earlier)) + messages
    asking = next((number for number, message in enumerate(messages) if message.role == "user"), None)
    if asking is not None and (context := _pop_context(row, (message.content for message in messages))):
        question = messages[asking]
        messages[asking] = dataclasses.replace(question, content=_paragraphs(context, question.content))
    if messages and messages[0].role != "system":
        if system := _pop_system(row, reader):
            messages = [Message("system", system), *messages]
    elif messages and row.get("system") == messages[0].content:
        del row["system"]
    if not isinstance(options := decoded(row.pop("chat_template_kwargs", None), "chat_template_kwargs") or {}, dict):
        raise UserError("chat_template_kwargs must be an object")
    tools = read_tools(row.pop("tools", None), "tools")
    tools += [tool for tool in read_tools(row.pop("functions", None), "functions") if tool not in tools]
    return Conversation(messages, tools, options)


def _pop_system(row: JsonObject, reader: MessageReader) -> str:
    system = row.pop("system") if "system" in row else row.pop("system_prompt", "")
    return reader.read([{"role": "system", "content": system}])[0].content if system else ""


def _pop_context(row: JsonObject, texts: Iterable[str]) -> str:
    """Remove and return the row's context, unless one of its texts quotes that already."""
    if "context" not in row:
        return ""
    context = row.pop("context")
    passages = [p if isinstance(p, str) else as_json(p) for p in (context if isinstance(context, list) else [context])]
    known = "\n".join(texts)
    return "" if all(passage.strip() in known for passage in passages) else _paragraphs(*passages)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
