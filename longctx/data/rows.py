"""Recognising what kind of row a record is, and bringing all kinds down to three."""

import json
import math
import re
from typing import Any, NamedTuple

from longctx.config import COLUMNS, UserError

# The first kind whose columns a row has is its kind: many datasets carry a `text` beside the real columns.
_KINDS = {
    "input_ids": ("input_ids",),
    "messages": ("messages",),
    "conversations": ("conversations",),
    "prompt": ("prompt", "completion"),
    "instruction": ("instruction", "output"),
    "text": ("text",),
}
_LISTS = {
    "input_ids", "labels", "attention_mask", "position_ids",
    "messages", "conversations", "history", "tools", "chat_template_kwargs",
}  # fmt: skip
_MESSAGES_AS_JSON = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_MAY_BE_ABSENT = ("tools", "system", "history", "chat_template_kwargs")
_TRLS_MASKS = ("completion_mask", "assistant_masks", "seq_lengths")
_ROLES = {
    "human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant",
    "function_call": "assistant", "observation": "tool", "function": "tool", "function_response": "tool",
}  # fmt: skip


class Text(NamedTuple):
    text: str
    prompt: str | None = None  # comes before the text, and is no target


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    trained: list[bool]  # for each message
    tools: list[dict[str, Any]] | None
    template_options: dict[str, Any]


class Tokens(NamedTuple):
    input_ids: Any
    labels: Any
    attention_mask: Any
    position_ids: Any


def columns_to_read(columns: dict[str, str] | None) -> set[str]:
    return {*COLUMNS, *_TRLS_MASKS, *(name.strip().lower() for name in (columns or {}).values())}


def recognise(fields: dict[str, Any], columns: dict[str, str] | None, chat: bool) -> Text | Conversation | Tokens:
    """`chat` says whether the model has a chat template, which Alpaca rows then go through."""
    row = {name.strip().lower(): value for name, value in fields.items()} | fields
    for role, name in (columns or {}).items():
        if name not in row and name.strip().lower() not in row and role not in _MAY_BE_ABSENT:
            raise UserError(f"columns names {name!r}, but the row has {_found(fields)}")
    mapped = {role: row.get(name, row.get(name.strip().lower())) for role, name in (columns or {}).items()}
    spoken_for = {name.strip().lower() for name in (columns or {}).values()}
    row = {name: value for name, value in row.items() if name not in spoken_for} | mapped
    row = {name: value for name, value in row.items() if not _is_null(value) and (value != "" or name not in _LISTS)}
    named = [kind for kind, needed in _KINDS.items() if (columns or {}).keys() & needed]
    kind = next((kind for kind in named or _KINDS if row.keys() >= set(_KINDS[kind])), None)
    if kind is None:
        raise UserError(
            "a row needs text, messages, conversations, prompt and completion, instruction and output, or input_ids, "
            f"and this has {_found(fields)}; name your own in `columns`, or give the dataset `format: text`"
        )
    if kind == "text":
        return Text(_text(row["text"], "text"))
    if kind == "input_ids":
        if masks := [name for name in _TRLS_MASKS if row.get(name)]:  # ignoring one would train wrongly
            raise UserError(f"{masks[0]} is not supported; use labels and position_ids")
        return Tokens(*(_structure(row, name) for name in Tokens._fields))
    if kind == "instruction":
        return _alpaca(row, chat)
    if kind != "prompt":
        return _conversation(row, [], _structure(row, kind))
    prompt, completion = row["prompt"], row["completion"]
    if all(isinstance(cell, str) and _MESSAGES_AS_JSON.match(cell) for cell in (prompt, completion)):
        prompt, completion = _structure(row, "prompt"), _structure(row, "completion")
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return Text(_text(completion, "completion"), _text(prompt, "prompt"))
    prompt = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    return _conversation(
        row, prompt, completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
    )


def _alpaca(row: dict[str, Any], chat: bool) -> Text | Conversation:
    instruction, given, output = (_text(row.get(name, ""), name) for name in ("instruction", "input", "output"))
    history = _structure(row, "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError("history must be a list of [instruction, output] pairs")
    if not chat and not history:
        sections = {
            "": _text(row.get("system", ""), "system"),
            "### Instruction:\n": instruction,
            "### Input:\n": given,
        }
        return Text(output, "".join(f"{head}{body}\n\n" for head, body in sections.items() if body) + "### Response:\n")
    pairs = [*history, ["\n\n".join(filter(None, (instruction, given))), output]]
    roles = ("user", "assistant")
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return _conversation(row, [], turns)


def _conversation(row: dict[str, Any], context: list[Any], turns: Any) -> Conversation:
    """Only the assistant's messages among `turns` are trained on."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in [*context, *turns]):
        raise UserError('messages must be a list of objects, such as {"role": "user", "content": "..."}')
    messages = [_message(turn) for turn in [*context, *turns]]
    weights = [0] * len(context) + [1 if turn.get("weight") is None else turn["weight"] for turn in turns]
    if any(weight not in (0, 1) for weight in weights):
        raise UserError("a message's weight must be 0 or 1")
    trained = [bool(w) and message["role"] == "assistant" for message, w in zip(messages, weights, strict=True)]
    if row.get("system") and messages and messages[0]["role"] != "system":
        messages, trained = (
            [{"role": "system", "content": _text(row["system"], "system")}, *messages],
            [False, *trained],
        )
    if not isinstance(options := _structure(row, "chat_template_kwargs") or {}, dict):
        raise UserError("chat_template_kwargs must be an object")
    return Conversation(messages, trained, _structure(row, "tools") or None, options)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT's and OpenAI's spellings, as transformers' templates expect them."""
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if not isinstance(role, str):
        raise UserError(f"a message needs a role, and one has {_found(turn)}")
    role = role.strip().lower()
    calls = turn.get("tool_calls") or turn.get("function_call")
    if role == "function_call":
        calls, content = content, ""
    if content is None and not calls:
        raise UserError(f"a message needs content, and one has {_found(turn)}")
    spellings = ("from", "value", "weight", "tool_calls", "function_call")
    message = {name: value for name, value in turn.items() if name not in spellings and value is not None}
    message |= {"role": _ROLES.get(role, role), "content": _content(content)}
    if calls:
        calls = _decoded(calls, "tool_calls")
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _content(content: Any) -> str:
    if isinstance(content, dict) and content.get("type") == "text":
        content = [content]
    if isinstance(content, dict):  # a tool's result
        return json.dumps(content, ensure_ascii=False)
    if not isinstance(content, list):
        return "" if content is None else _text(content, "content")
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    if others := [
        part["type"] for part in parts if part.get("type", "text") not in ("text", "input_text", "output_text")
    ]:
        raise UserError(f"a message has a part of type {others[0]!r}, and longctx trains on text parts only")
    return "".join(_text(part.get("text"), "a part's text") for part in parts)


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("a tool call needs a function's name and its arguments")
    arguments = function.get("arguments", function.get("parameters"))
    if arguments is None and (others := function.keys() - {"name", "id", "type", "arguments"}):
        raise UserError(f"a tool call has {min(others)!r} where its arguments should be")
    function = {"name": function["name"], "arguments": _decoded(arguments or {}, "arguments")}
    return ({"id": call["id"]} if "id" in call else {}) | {"type": "function", "function": function}


def _structure(row: dict[str, Any], name: str) -> Any:
    return _decoded(row.get(name), name)


def _decoded(value: Any, name: str) -> Any:
    """CSV cells, and the arguments of OpenAI's tool calls, hold lists and objects as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise UserError(f"{name} is text, and not valid JSON: {error}") from None


def _text(value: Any, name: str) -> str:
    if type(value) in (int, float) and math.isfinite(value):  # an answer such as 42
        return str(value)
    if not isinstance(value, str):
        raise UserError(f"{name} must be a string, not {json.dumps(value, default=str)[:40]}")
    return value


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # as pandas leaves an empty cell


def _found(fields: dict[str, Any]) -> str:
    return ", ".join(repr(name[:40]) + " (empty)" * _is_null(value) for name, value in fields.items()) or "no keys"
