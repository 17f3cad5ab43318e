"""Running a chat template on messages in the form that it wants them."""

import functools
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from longctx.data.rows.messages import REASONING_KEYS
from longctx.data.rows.types import JsonObject, Message, ToolCall
from longctx.data.rows.values import as_json, decoded
from longctx.errors import UserError, as_user_error

THINKING_SWITCHES = ("enable_thinking", "thinking")

# What probes are made of. Each text is one that no template prints by itself.
QUESTION, ANSWER = Message("user", "zqQuestion"), Message("assistant", "zqAnswer")
ARGUMENT = "zqArgument"
CALL = Message("assistant", calls=(ToolCall("zqTool", {"x": ARGUMENT}, "abcdefghi"),))
RESULT = Message("tool", "zqResult", extra={"tool_call_id": "abcdefghi", "name": "zqTool"})
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOL = {"type": "function", "function": {"name": "zqTool", "description": "A tool.", "parameters": _PARAMETERS}}

_CLOCK = re.compile(r"""\bstrftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")


class Setting(NamedTuple):
    """All that a template is given beside the messages."""

    tools: Sequence[JsonObject] = ()
    options: JsonObject | None = None
    date: datetime | None = None

    def with_options(self, options: JsonObject) -> "Setting":
        return self._replace(options=(self.options or {}) | options)


class Template:
    """`needs_tools` is for a tokenizer's second template, which transformers takes only when there are tools."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str, needs_tools: bool = False) -> None:
        self.tokenizer, self.source = tokenizer, source
        self.plain = Setting([TOOL] if needs_tools else ())
        self.reasoning_keys = [key for key in REASONING_KEYS if re.search(rf"""[.'"]{key}\b""", source)]
        self.switches = [name for name in THINKING_SWITCHES if re.search(rf"""(?<![\w.'"]){name}\b""", source)]
        self._content_as_parts = self._arguments_as_text = self._bare_tools = self._takes_any_text = False
        self._no_content: str | None = ""
        self._find_forms()

    def render(self, messages: Sequence[Message], setting: Setting, prompt: bool = False) -> str:
        spelled = [self._spelled(message) for message in messages]
        tools: Any = [tool.get("function", tool) for tool in setting.tools] if self._bare_tools else list(setting.tools)
        with as_user_error("the chat template fails"):
            text = self.tokenizer.apply_chat_template(
                spelled,
                tools=tools or None,
                chat_template=_dated(self.source, setting.date),
                add_generation_prompt=prompt,
                tokenize=False,
                **setting.options or {},
            )
        return str(text)

    def probe(self, *messages: Message, setting: Setting | None = None, prompt: bool = False) -> str:
        """Return the rendering, or nothing if the template refuses these messages."""
        try:
            return self.render(messages, setting or self.plain, prompt)
        except UserError:
            return ""

    def probe_with_tools(self, *messages: Message) -> str:
        return self.probe(*messages, setting=Setting([TOOL])) or self.probe(*messages)

    def mentions(self, word: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", self.source))

    def _find_forms(self) -> None:
        """Try the usual form of content, tools and calls, and take another only where that shows more."""
        if ANSWER.content not in self.probe(QUESTION, ANSWER):
            self._content_as_parts = True
            self._content_as_parts = ANSWER.content in self.probe(QUESTION, ANSWER)
        if "zqTool" not in self.probe(QUESTION, setting=Setting([TOOL])):
            self._bare_tools = True
            self._bare_tools = "zqTool" in self.probe(QUESTION, setting=Setting([TOOL]))
        shown = {}
        for self._no_content in ("", None):
            for self._arguments_as_text in (False, True):
                shown[self._no_content, self._arguments_as_text] = self.probe_with_tools(QUESTION, CALL)
        # A template that wants text fails on an object, or prints Python's spelling of it.
        working = (form for form, text in shown.items() if ARGUMENT in text and f"{{'x': '{ARGUMENT}'}}" not in text)
        self._no_content, self._arguments_as_text = next(working, ("", False))
        self.shows_arguments = any(ARGUMENT in text for text in shown.values())
        self._takes_any_text = as_json(CALL.calls[0].arguments) in shown[self._no_content, True]

    def _spelled(self, message: Message) -> JsonObject:
        content: Any = message.content or (self._no_content if message.calls else "")
        if self._content_as_parts:
            content = [{"type": "text", "text": message.content}]
        spelled = message.extra | {"role": message.role, "content": content}
        if message.reasoning is not None:
            spelled |= dict.fromkeys(self.reasoning_keys, message.reasoning)
        if message.calls:
            spelled["tool_calls"] = [self._spelled_call(call) for call in message.calls]
        if message.results:
            spelled["tool_responses"] = list(message.results)
        return spelled

    def _spelled_call(self, call: ToolCall) -> JsonObject:
        arguments = call.arguments
        if self._arguments_as_text:
            arguments = arguments if isinstance(arguments, str) else as_json(arguments)
        else:
            try:
                arguments = decoded(arguments, "arguments")
            except UserError:
                if not self._takes_any_text:
                    raise
        function = {"name": call.name, "arguments": arguments}
        return ({} if call.id is None else {"id": call.id}) | {"type": "function", "function": function}


@functools.lru_cache(8)
def _dated(source: str, date: datetime | None) -> str:
    """Write the date into a template that asks for today's, since a template can be given no function."""
    return source if date is None else _CLOCK.sub(lambda call: date.strftime(call[1]), source)
