"""Messages and tools as OpenAI, Anthropic, ShareGPT and Gemma spell them, brought to one form."""

import dataclasses
import re
from collections.abc import Container, Iterator
from typing import Any

from longctx.data.notes import Note, Notes, Topic, remark
from longctx.data.rows.loss_flags import pop_flag, pop_untrained_spans
from longctx.data.rows.types import JsonObject, Message, ToolCall
from longctx.data.rows.values import as_json, as_text, decoded, describe_keys, is_empty, is_null
from longctx.errors import UserError

MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos", "pixel_values")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    "human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant",
    "function_call": "assistant", "tool_call": "assistant", "observation": "tool", "function": "tool",
    "function_response": "tool", "tool_response": "tool", "tool_result": "tool",
}  # fmt: skip
_TEXT_TYPES = ("text", "input_text", "output_text")
_TEXT_PART_KEYS = {"type", "text", "value", "content", "annotations", "cache_control", "weight", "train"}
_MEDIA_TYPE = re.compile(r"(input_)?(image|audio|video)(_url)?")
_MEDIA_PART_KEYS = {"type", "source", "data", "url", "path", "mimeType", "input_audio", *MEDIA}
# Traces that were logged as one completion hold the results in the assistant's own text.
_INLINE_RESULTS = re.compile(r"(?<=</tool_call>)(\s*<(tool_response|tool_result)>.*?(</\2>|\Z))+", re.DOTALL)


class MessageReader:
    def __init__(self, ignored: Container[str], notes: Notes) -> None:
        self._ignored, self._notes = ignored, notes

    def read(self, turns: Any, trained: list[bool] | None = None) -> list[Message]:
        """Return the messages of a list of turns. A turn that holds tools' results becomes several."""
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise UserError('messages must be a list of objects, such as {"role": "user", "content": "..."}')
        messages: list[Message] = []
        for turn, allowed in zip(turns, trained or [True] * len(turns), strict=True):
            is_call = turn.get("role") == "tool_call" or turn.get("type") == "function_call"
            for message in self._messages(_with_a_role(self._known(turn))):
                message = message if allowed else dataclasses.replace(message, trained=False)
                last = messages[-1] if messages else None
                if is_call and last and last.role == "assistant" and last.trained == message.trained:
                    messages[-1] = dataclasses.replace(last, calls=last.calls + message.calls)  # one turn, in pieces
                else:
                    messages.append(message)
        return messages

    def _known(self, fields: JsonObject) -> JsonObject:
        return {key: value for key, value in fields.items() if not is_null(value) and key.lower() not in self._ignored}

    def _messages(self, fields: JsonObject) -> Iterator[Message]:
        found = describe_keys(fields)
        spelled = _pop_first(fields, "role", "from")
        if not isinstance(spelled, str):
            raise UserError(f"a message needs a role, and one has {found}")
        spelled = spelled.strip().lower()
        role = role_of(spelled)
        if media := [key for key in MEDIA if not is_empty(fields.get(key))]:
            raise UserError(f"a message has {media[0]!r}, and longctx trains on text only")
        content = _pop_first(fields, "content", "value", "refusal")
        calls = _pop_first(fields, "tool_calls", "function_call")
        if spelled in ("function_call", "tool_call") and not calls:
            calls, content = content, ""
        reasoning = self._reasoning(fields) if role == "assistant" else None
        results = _objects(fields.pop("tool_responses", None), "tool_responses")
        if content is None and not (calls or reasoning or results or role == "tool"):
            raise UserError(f"a message needs content, and one has {found}")
        flag, untrained = pop_flag(fields), pop_untrained_spans(fields)
        if flag and role in ("user", "system", "tool"):
            self._notes[remark("messages marked for training, which are not the assistant's and are no targets")] += 1
        message = Message(role, "", reasoning, (), tuple(results), flag is not False, tuple(untrained), extra=fields)

        if role == "tool":
            pieces = [dataclasses.replace(message, content=self._result(content))]
        else:
            pieces = self._with_content(message, content)
        if calls:
            pieces[-1] = self._with_calls(pieces[-1], _objects(calls, "tool_calls"))
        for piece in pieces:
            yield self._without_inline_results(piece) if piece.role == "assistant" else piece

    def _reasoning(self, fields: JsonObject) -> str | None:
        given = {key: fields.pop(key) for key in REASONING_KEYS if key in fields}
        texts = {key: self._joined_text(value, key) for key, value in given.items()}
        chosen = next(filter(None, texts.values()), "" if texts else None)
        self._notes.update(Note(Topic.UNUSED_KEY, key) for key, text in texts.items() if text and text != chosen)
        return chosen

    def _with_content(self, message: Message, content: Any) -> list[Message]:
        if isinstance(content, dict) and content.get("type") != "text":
            content = as_json(content)
        if not isinstance(content, dict | list):
            text = as_json(content) if isinstance(content, bool) else "" if content is None else content
            return [dataclasses.replace(message, content=as_text(text, "content"))]
        done: list[Message] = []
        blank = dataclasses.replace(message, reasoning=None, results=(), untrained_spans=())
        for part in content if isinstance(content, list) else [content]:
            part = self._known(part) if isinstance(part, dict) else {"text": part}
            if part.get("type") == "tool_result":
                ids = {"tool_call_id": part.pop("tool_use_id")} if "tool_use_id" in part else {}
                done += [message] * (message != blank)
                done.append(Message("tool", self._result(part.pop("content", None)), extra=ids))
                self._note_unused(part)
                message = blank
            else:
                message = self._with_part(message, part)
        if message.untrained_spans and sum(end - start for start, end in message.untrained_spans) >= len(
            message.content
        ):  # nothing is left that an end of turn could follow
            message = dataclasses.replace(message, trained=message.trained and bool(message.calls or message.reasoning))
        return done + [message] * (not done or message != blank)

    def _with_part(self, message: Message, part: JsonObject) -> Message:
        kind = part.get("type", "text")
        if kind in ("tool_use", "tool_call"):
            return self._with_calls(message, [part])
        if kind == "redacted_thinking":
            self._notes[remark("parts of redacted reasoning, which hold no text")] += 1
            return message
        trained = pop_flag(part) is not False
        if kind in _TEXT_TYPES:
            text = as_text(_pop_first(part, "text", "value", "content"), "a part's text")
            span = (len(message.content), len(message.content) + len(text))
            spans = message.untrained_spans + (() if trained else (span,))
            message = dataclasses.replace(message, content=message.content + text, untrained_spans=spans)
        elif kind in ("thinking", "reasoning") and message.role == "assistant":
            text = self._joined_text(_pop_first(part, kind, "text", "value", "content"), kind)
            trained &= message.reasoning_trained
            message = dataclasses.replace(
                message, reasoning=(message.reasoning or "") + text, reasoning_trained=trained
            )
        else:
            raise UserError(f"a message has a part of type {kind!r}, and longctx trains on text parts only")
        self._note_unused(part)
        return message

    def _with_calls(self, message: Message, calls: list[JsonObject]) -> Message:
        calls = [self._known(call) for call in calls]
        if False in (flags := {pop_flag(call) is not False for call in calls}):
            if len(flags) > 1 or message.content.strip() or message.calls:
                raise UserError("a tool call cannot have a weight of its own; put the weight on its message")
            message = dataclasses.replace(message, trained=False)
        return dataclasses.replace(message, calls=message.calls + tuple(map(self._call, calls)))

    def _call(self, call: JsonObject) -> ToolCall:
        call_id = _pop_first(call, "call_id", "id")
        function = decoded(call.pop("function"), "a tool call's function") if "function" in call else call
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError("a tool call needs a function's name and its arguments")
        rest = call | self._known(function)
        name, arguments = rest.pop("name"), _pop_first(rest, "arguments", "parameters", "input", "args")
        if arguments is None and (others := rest.keys() - {"type", "index"}):
            raise UserError(f"a tool call has {min(others)!r} where its arguments should be")
        self._note_unused(rest)
        return ToolCall(name, arguments or {}, call_id)

    def _result(self, content: Any) -> str:
        """Return a tool's result as text. Anything but text and text parts is data, and is written as JSON."""
        if content is None or isinstance(content, str):
            return content or ""
        parts = content if isinstance(content, list) else [content]
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else None
            if isinstance(kind, str) and _MEDIA_TYPE.fullmatch(kind) and part.keys() <= _MEDIA_PART_KEYS:
                raise UserError(f"a tool's result has a part of type {kind!r}, and longctx trains on text parts only")
        if parts and all(
            isinstance(p, dict) and p.get("type") in _TEXT_TYPES and p.keys() <= _TEXT_PART_KEYS for p in parts
        ):
            return self._joined_text(parts, "a part's text")
        return as_json(content)

    def _joined_text(self, value: Any, name: str) -> str:
        parts = value if isinstance(value, list) else [value]
        texts = (
            _pop_first(dict(part), "text", "value", "content") if isinstance(part, dict) else part for part in parts
        )
        return "".join(as_text(text, name) for text in texts)

    def _without_inline_results(self, message: Message) -> Message:
        if spans := tuple(match.span() for match in _INLINE_RESULTS.finditer(message.content)):
            self._notes[remark("tools' results inside the assistant's text, which are no targets")] += len(spans)
            return dataclasses.replace(message, untrained_spans=message.untrained_spans + spans)
        return message

    def _note_unused(self, part: JsonObject) -> None:
        self._notes.update(Note(Topic.UNUSED_KEY, key) for key in part if key != "type" and not is_empty(part[key]))


def role_of(spelled: str) -> str:
    """Return the role that chat templates know for one that a file spells."""
    return _ROLES.get(name := spelled.strip().lower(), name)


def read_tools(tools: Any, name: str) -> list[JsonObject]:
    """Return tools' definitions, each in the `function` wrapper that templates expect."""
    wrapped = []
    for tool in _objects(tools, name):
        if "function" not in tool and "name" in tool and tool.get("type", "function") == "function":
            function = {"parameters" if key == "input_schema" else key: v for key, v in tool.items() if key != "type"}
            tool = {"type": "function", "function": function}
        wrapped.append(tool if "type" in tool else {"type": "function"} | tool)
    return wrapped


def _with_a_role(item: JsonObject) -> JsonObject:
    """Turn the calls and results of OpenAI's Responses API, which have no role, into messages."""
    if "role" not in item and item.get("type") == "function_call":
        return {"role": "assistant", "tool_calls": [item]}
    if "role" not in item and item.get("type") == "function_call_output":
        return {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    return item


def _objects(value: Any, name: str) -> list[JsonObject]:
    """Return a list of objects, of which the whole or each item may be JSON text."""
    value = [] if is_empty(value) else decoded(value, name) or []
    items = [decoded(item, name) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise UserError(f"{name} must be a list of objects")
    return items


def _pop_first(fields: JsonObject, *keys: str) -> Any:
    """Remove and return the first of the keys that holds something, or else the first that is there."""
    present = [key for key in keys if key in fields]
    values = {key: fields.pop(key) for key in present if fields[key] in ("", [])}
    return next((fields.pop(key) for key in present if key not in values), next(iter(values.values()), None))
