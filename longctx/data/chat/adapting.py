"""Moving a message's reasoning and results to where one template looks for them."""

import dataclasses
import functools
import re
from collections.abc import Iterator

from longctx.data.chat.grammar import Grammar
from longctx.data.chat.reasoning import ThinkTags
from longctx.data.chat.spelling import hide_in_content
from longctx.data.chat.template import ANSWER, ARGUMENT, CALL, QUESTION, RESULT, Template
from longctx.data.notes import Note, Notes, Topic, remark
from longctx.data.rows.types import Message
from longctx.data.rows.values import as_json
from longctx.errors import UserError

_ROLES = {"system", "developer", "user", "assistant", "tool"}


class Adapter:
    def __init__(self, template: Template, grammar: Grammar) -> None:
        self._template, self._grammar, self._think = template, grammar, grammar.think

    def adapted(self, messages: list[Message], notes: Notes) -> Iterator[Message]:
        """Yield the messages as this template takes them, and refuse roles that it does not know."""
        for role in {message.role for message in messages} - _ROLES:
            # Most templates print any role, and a misspelt assistant would go untrained.
            if not role or not re.search(rf"""['"]{re.escape(role)}['"]""", self._template.source):
                raise UserError(
                    f"the role {role!r} is not in the chat template, nor one of {', '.join(sorted(_ROLES))}"
                )
        for message in messages:
            if message.role != "assistant" and message.calls:
                raise UserError(
                    f"a message of the role {message.role!r} has tool calls, which only the assistant makes"
                )
            if message.role == "assistant" and self._think and self._think.closing in message.content:
                message = self._with_inline_reasoning(message, self._think)
            elif message.role == "assistant" and self._template.reasoning_keys and "</think>" in message.content:
                notes[remark("answers with <think>, which stays text; this template takes reasoning_content")] += 1
            if message.calls and message.reasoning and message.content and self._refuses_text_with_reasoned_calls:
                notes[Note(Topic.LEFT_OUT, "text_beside_calls")] += 1
                message = dataclasses.replace(message, content="", untrained_spans=())
            if message.results and not self._reads_results:
                yield from _with_results_apart(message)
            else:
                yield message

    def _with_inline_reasoning(self, message: Message, think: ThinkTags) -> Message:
        if message.reasoning and think.apart(message)[0].strip() != message.reasoning.strip():
            return hide_in_content(message, re.compile(think.either))  # the answer only speaks of the tags
        if not message.reasoning and not self._doubles_inline_reasoning:
            return dataclasses.replace(message, reasoning=None)
        thought, answer = think.apart(message)
        trained = message.reasoning_trained and all(start >= answer for start, _ in message.untrained_spans)
        return dataclasses.replace(message.from_place(answer), reasoning=thought.strip("\n"), reasoning_trained=trained)

    @functools.cached_property
    def _doubles_inline_reasoning(self) -> bool:
        """Whether the template puts its own, empty reasoning before the one in a message's content."""
        assert self._think
        inline = Message("assistant", f"{self._think.opening}zqReasoning{self._think.closing}{ANSWER.content}")
        turn = self._template.probe(QUESTION, inline).partition(QUESTION.content)[2]
        return turn.count(self._think.closing) > 1

    @functools.cached_property
    def _refuses_text_with_reasoned_calls(self) -> bool:
        """Whether the template, as GPT-OSS's, has room beside a call for text or for reasoning, and not for both."""
        reasoned = dataclasses.replace(CALL, reasoning="zqReasoning")
        both = dataclasses.replace(reasoned, content=ANSWER.content)
        return bool(self._template.probe_with_tools(QUESTION, reasoned)) and not self._template.probe_with_tools(
            QUESTION, both
        )

    @functools.cached_property
    def _reads_results(self) -> bool:
        """Whether the template shows `tool_responses`, after a token with which the model can hand over."""
        result = {"name": "zqTool", "response": RESULT.content}
        text = self._template.probe_with_tools(QUESTION, dataclasses.replace(CALL, results=(result,)))
        before_result, shown, _ = text.partition(ARGUMENT)[2].partition(RESULT.content)
        return bool(shown and self._grammar.stop_pattern.search(before_result))


def _with_results_apart(message: Message) -> Iterator[Message]:
    """Yield a message with `tool_responses` as its calls, a message for each result, and the text that follows them."""
    if message.calls:
        yield dataclasses.replace(message, content="", untrained_spans=(), results=())
    for number, result in enumerate(message.results):
        response = result.get("response", {key: value for key, value in result.items() if key != "name"})
        call_id = message.calls[number].id if number < len(message.calls) else None
        extra = {key: value for key, value in (("name", result.get("name")), ("tool_call_id", call_id)) if value}
        yield Message("tool", response if isinstance(response, str) else as_json(response), extra=extra)
    if message.content or (message.reasoning and not message.calls):
        yield dataclasses.replace(message, reasoning=None if message.calls else message.reasoning, calls=(), results=())
