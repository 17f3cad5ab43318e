"""Rendering a conversation with the model's own template, and finding the assistant's turns in the result.

Most templates do not mark those turns, and some rewrite earlier ones, so the lengths of prefixes say nothing. Instead
a conversation is rendered a second time with a mark at the end of each message. A turn reaches back from its mark to
the assistant's header and on to the end-of-turn token, both of which are learned by probing the template.
"""

import bisect
import functools
import re
from datetime import datetime
from typing import Any

from longctx.config import UserError, blaming
from longctx.data.rows import Conversation
from longctx_kernels.runtime import say_once

_MARK = re.compile(r"zq(\d+)([ct])qz")  # a message's number, and whether this is its content or its tool call
_CLOCK = re.compile(r"""\bstrftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_PROBES = ["zqFirstQuestion", "zqFirstAnswer", "zqSecondQuestion", "zqSecondAnswer"]
_TOOL = {
    "name": "zqTool",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": []},
}


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        turns = [{"role": role, "content": c} for role, c in zip(("user", "assistant") * 2, _PROBES, strict=True)]
        self._question = turns[0]
        pieces = re.split("|".join(_PROBES), self._apply(turns))
        if len(pieces) != 5:
            raise UserError("the chat template does not show each message of a conversation once")
        self._header = self._find_header(before_answer=pieces[1])
        self._closers = self._find_closers(after_answer=pieces[2], at_the_end=pieces[4])
        last = self._closers.search(pieces[4])
        closing = tokenizer.encode(last[0], add_special_tokens=False) if last else []
        self.stop_token: int | None = closing[0] if len(closing) == 1 else None
        if len(closing) > 1:
            say_once(f"the template's end of turn, {last and last[0]!r}, is several tokens; generate with stop_strings")

    def render(self, conversation: Conversation, date: datetime) -> tuple[str, list[tuple[int, int]]]:
        """The text, and where in it each trained turn starts and ends."""
        messages, trained, tools, options = conversation
        if tools and not self._shows_tools:
            raise UserError("the row has tools, which the chat template leaves out; set chat_template")
        for role in {message["role"] for message in messages} - _ROLES:
            # Most templates print any role, and a misspelt assistant would go untrained.
            if not re.search(rf"""['"]{re.escape(role)}['"]""", str(self._tokenizer.chat_template)):
                raise UserError(
                    f"the role {role!r} is not in the chat template, nor one of {', '.join(sorted(_ROLES))}"
                )
        # Templates can be given no function, so the date is written into the template.
        template = _CLOCK.sub(lambda call: date.strftime(call[1]), self._tokenizer.get_chat_template(tools=tools))
        apply = functools.partial(self._apply, tools=tools, options=options | {"chat_template": template})
        text = apply(messages)
        marked, marks = self._locate(text, messages, apply)
        places, spans, end = sorted(marks.values()), [], 0
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            mark = marks[number]
            rank = bisect.bisect_left(places, mark)
            before = places[rank - 1] if rank else 0
            earliest = max(end, before)
            start = text.find(self._header, earliest, mark)
            if start >= 0:
                start += len(self._header)
            else:  # after a tool's result, some templates go on in another way
                prompt = _MARK.split(apply(marked[:number], prompt=True))[-1]
                start = max(before + len(_shared_start(prompt, text[before:mark])), earliest)
            closer = self._closers.search(text, mark, places[rank + 1] if rank + 1 < len(places) else len(text))
            if closer is None and number == len(messages) - 1:  # something must teach the model to stop
                text = text.rstrip() + (self._tokenizer.eos_token or "")
                end = len(text)
            elif closer is None and "tool_calls" in message:
                raise UserError(f"cannot tell where the chat template ends the tool call of message {number + 1}")
            else:
                end = closer.end() if closer else mark
            if trained[number]:
                spans.append((start, end))
        return text, spans

    def _locate(self, text: str, messages: list[Any], apply: Any) -> tuple[list[Any], dict[int, int]]:
        """The marked messages, and the place in `text` of each one's mark."""
        for only_the_assistant in (False, True):  # a template may look at how a user's message ends
            marked = [
                message if only_the_assistant and message["role"] != "assistant" else _marked(message, number)
                for number, message in enumerate(messages)
            ]
            first, *rest = _MARK.split(apply(marked))
            if first + "".join(rest[2::3]) == text:
                break
        else:
            raise UserError("cannot find the assistant's turns: the chat template changes the text that it is given")
        found: dict[tuple[int, str], int] = {}
        place = len(first)
        for number, kind, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            found.setdefault((int(number), kind), place)  # a tool's name may come again with its result
            place += len(following)
        for number, message in enumerate(marked):
            kind = "t" if "tool_calls" in message else "c"
            if message is not messages[number] and (number, kind) not in found:
                what = "the tool calls of " if kind == "t" else ""
                raise UserError(f"the chat template leaves out {what}message {number + 1} ({message['role']})")
        return marked, {number: place for (number, _), place in sorted(found.items(), key=lambda item: item[1])}

    def _find_header(self, before_answer: str) -> str:
        bare, prompt = (self._apply([self._question], prompt=p).partition(_PROBES[0])[2] for p in (False, True))
        opening = before_answer.rstrip(" ") if prompt == bare else _shared_start(prompt, before_answer)
        header = opening[len(_shared_start(opening, bare)) :]  # without the end of the user's turn
        return header if header.strip() else opening

    def _find_closers(self, after_answer: str, at_the_end: str) -> re.Pattern[str]:
        eos = [self._tokenizer.eos_token]
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        plain = [_shared_start(after_answer, at_the_end).strip()]
        closers = [_first(tail, eos, special, plain) for tail in (after_answer, at_the_end)]
        closers += [_first(tail, closers + eos, special) for tail in self._after_tool_calls()]
        return re.compile("|".join(re.escape(closer) for closer in closers if closer) or "(?!)")

    def _after_tool_calls(self) -> list[str]:
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "zqTool", "arguments": {"x": 7654321}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "zqResult"}
        try:
            texts = [self._apply([self._question, calling, *more]) for more in ([], [result])]
        except UserError:  # the template knows no tools
            return []
        return [text.partition("7654321")[2].partition("zqResult")[0] for text in texts]

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return "zqTool" in self._apply([self._question], tools=[{"type": "function", "function": _TOOL}])

    def _apply(self, messages: list[Any], tools: Any = None, options: Any = None, prompt: bool = False) -> str:
        with blaming("the chat template fails"):
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **options or {}
            )


def _marked(message: dict[str, Any], number: int) -> dict[str, Any]:
    content, calls = message["content"], message.get("tool_calls")
    if body := content.rstrip():  # templates trim, which the mark must not hinder
        message = message | {"content": f"{body}zq{number}cqz{content[len(body) :]}"}
    elif message["role"] == "assistant" and not calls:
        message = message | {"content": f"zq{number}cqz"}
    if calls:
        function = calls[-1]["function"] | {"name": f"{calls[-1]['function']['name']}zq{number}tqz"}
        message = message | {"tool_calls": [*calls[:-1], calls[-1] | {"function": function}]}
    return message


def _first(text: str, *choices: list[Any]) -> str | None:
    """The earliest in `text` of the first list of strings that has one there."""
    for strings in choices:
        if present := [string for string in strings if string and string in text]:
            return min(present, key=lambda string: (text.index(string), -len(string)))
    return None


def _shared_start(one: str, other: str) -> str:
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differences, len(other))]
