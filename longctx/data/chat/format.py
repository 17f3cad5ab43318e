"""A conversation as the text that trains, with an account of what the template left out."""

import dataclasses
import functools
import re
from collections.abc import Collection, Iterator
from datetime import datetime

from transformers import PreTrainedTokenizerBase

from longctx.config import UserError
from longctx.data.chat.grammar import Grammar
from longctx.data.chat.marks import Layout, Part, lay_out
from longctx.data.chat.reasoning import ThinkTags
from longctx.data.chat.spelling import Spelling, hide_in_content, reveal
from longctx.data.chat.targets import TurnFinder, target_spans
from longctx.data.chat.template import ANSWER, ARGUMENT, CALL, QUESTION, RESULT, TOOL, Setting, Template
from longctx.data.notes import Note, Notes, Topic, remark
from longctx.data.rows.types import Conversation, Message, Span
from longctx.data.rows.values import as_json
from longctx.data.tokenising import Passage
from longctx_kernels.runtime import say_once

_ROLES = {"system", "developer", "user", "assistant", "tool"}
_PART_OF_ROLE = {"system": "system", "developer": "system", "user": "user"}  # other roles bring tools' results
_NOT_OPTIONS = {"chat_template", "add_generation_prompt", "continue_final_message", "tokenize", "tools", "messages"}


class ChatFormat:
    """A tokenizer's chat templates.

    `stop_ids` are the tokens at which the model's generation config stops, and `markup` are tokens that the user added.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int] = (), markup: Collection[str] = ()
    ) -> None:
        self._tokenizer, self._markup = tokenizer, markup
        added = tokenizer.added_tokens_decoder
        self._stops = {added[token].content for token in stop_ids if token in added} | {tokenizer.eos_token or ""} - {
            ""
        }
        self._renderers: dict[str, _Renderer] = {}
        self._default = self._renderer(with_tools=False)
        if (end := self._default.grammar.end_of_last_turn) and self.stop_token is None:
            say_once(f"the template's end of turn, {end!r}, is several tokens; generate with stop_strings")

    @property
    def stop_token(self) -> int | None:
        """The token with which the template ends the last turn, if that is one token."""
        return self._single_token(self._default.grammar.end_of_last_turn)

    @property
    def stop_tokens(self) -> list[int]:
        """All tokens with which the model learns to end its turn or to hand over to a tool."""
        grammars = [self._default.grammar, self._renderer(with_tools=True).grammar]
        stops = (stop for grammar in grammars for stop in grammar.stops if grammar.ends_generation(stop))
        return [token for token in dict.fromkeys(map(self._single_token, stops)) if token is not None]

    def render(self, conversation: Conversation, date: datetime, notes: Notes) -> Passage:
        """Return a conversation's text and targets. A template that prints today's date gets `date`."""
        return self._renderer(bool(conversation.tools)).render(conversation, date, notes)

    def _renderer(self, with_tools: bool) -> "_Renderer":
        source = self._tokenizer.get_chat_template(tools=[TOOL] if with_tools else None)
        if source not in self._renderers:
            template = Template(self._tokenizer, source, needs_tools=with_tools)
            self._renderers[source] = _Renderer(template, self._stops, self._markup)
        return self._renderers[source]

    def _single_token(self, text: str | None) -> int | None:
        if text in (added := self._tokenizer.added_tokens_encoder):
            return added[text]
        ids = self._tokenizer.encode(text, add_special_tokens=False) if text else []
        return ids[0] if len(ids) == 1 else None


class _Renderer:
    def __init__(self, template: Template, stops: Collection[str], markup: Collection[str]) -> None:
        self._template, self.grammar = template, Grammar(template, stops)
        self._think = self.grammar.think
        special = [token.content for token in template.tokenizer.added_tokens_decoder.values() if token.special]
        self._spelling = Spelling(self.grammar, special, markup)
        self._finder = TurnFinder(template, self.grammar)
        self._keys_used: dict[tuple[str, str], bool] = {}

    def render(self, conversation: Conversation, date: datetime, notes: Notes) -> Passage:
        options = conversation.template_options
        if refused := sorted(options.keys() & _NOT_OPTIONS):
            raise UserError(f"chat_template_kwargs cannot set {refused[0]}")
        unused = (name for name in options if not self._template.mentions(name))
        notes.update(Note(Topic.UNUSED_COLUMN, f"chat_template_kwargs.{name}") for name in unused)
        setting = Setting(self._spelling.hide_in(conversation.tools), self._spelling.hide_in(options), date)
        messages = [self._spelling.hide(message) for message in self._adapted(conversation.messages, notes)]
        if self._think and messages[-1].role == "assistant" and (split := self._think.split(messages[-1].content)):
            # Templates cut a message at every closing tag, also at one that the answer only speaks of.
            messages[-1] = hide_in_content(messages[-1], re.compile(self._think.either), start=split[1])

        layout = self._lay_out(messages, setting)
        restored = self._with_last_reasoning(layout) if self._loses_last_reasoning(layout) else None
        if restored:
            layout, text, spans = restored
            notes[Note(Topic.RENDERED, "reasoning")] += not any(_is_last_reasoning(layout, p) for p in layout.parts)
        else:
            text, turns = self._finder.find(layout)
            spans = target_spans(layout, turns)
        self._account_for(layout, notes)

        text, put_back, move = reveal(text)
        spelled = [(start, end) for start, end in put_back if text[start:end] in self._spelling.reserved]
        notes[remark("special tokens spelled out in messages, which stay text")] += len(spelled)
        return Passage(text, [(move(start), move(end)) for start, end in spans], spelled, self._spelling.reserved)

    def _adapted(self, messages: list[Message], notes: Notes) -> Iterator[Message]:
        """Yield the messages with their reasoning and their results where this template looks for them."""
        for role in {message.role for message in messages} - _ROLES:
            # Most templates print any role, and a misspelt assistant would go untrained.
            if not re.search(rf"""['"]{re.escape(role)}['"]""", self._template.source):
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
        return dataclasses.replace(_from(message, answer), reasoning=thought.strip("\n"), reasoning_trained=trained)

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
        return bool(shown and self.grammar.stop_pattern.search(before_result))

    def _lay_out(self, messages: list[Message], setting: Setting) -> Layout:
        layout = lay_out(self._template, self._think, messages, setting)
        for part in layout.parts:
            if part.kind == "result" and not layout.is_whole(part):  # it might lie unseen among the targets
                raise UserError(
                    f"cannot find the tool_responses of message {part.message + 1}; give them the role tool"
                )
        return layout

    def _loses_last_reasoning(self, layout: Layout) -> bool:
        lost = any(_is_last_reasoning(layout, part) and not layout.is_whole(part) for part in layout.parts)
        return lost and layout.messages[-1].trained

    def _with_last_reasoning(self, layout: Layout) -> tuple[Layout, str, list[Span]] | None:
        """Return the conversation with its last turn as the model would generate it, if it is known how that is."""
        options, switches = layout.setting.options or {}, self._template.switches
        *earlier, last = layout.messages
        if any(name in options and not options[name] for name in switches):  # the row itself turns thinking off
            return None
        setting = layout.setting.with_options({name: True for name in switches if name not in options})
        if setting.options != options and not self._loses_last_reasoning(
            layout := self._lay_out([*earlier, last], setting)
        ):
            text, turns = self._finder.find(layout)
            return layout, text, target_spans(layout, turns)
        if not (think := self._think):
            return None

        answer = 0 if last.reasoning else think.apart(last)[1]
        layout = self._lay_out([*earlier, dataclasses.replace(_from(last, answer), reasoning=None)], setting)
        text, turns = self._finder.find(layout)
        if (start := next((turn.start for turn in turns if turn.message == len(earlier)), None)) is None:
            return None
        # The template may have written an empty reasoning, on either side of where the turn starts.
        opening, closing = re.escape(think.opening), re.escape(think.closing)
        before = re.compile(rf"({opening}\s*)?({closing}\s*)?\Z").search(text, max(start - 64, 0), start)
        after = re.compile(rf"(\s*({opening}\s*)?{closing}\s*)?").match(text, start)
        assert before
        assert after
        prefill, thought = think.as_generated(last, self.grammar.prefill(setting))
        head = text[: before.start()] + prefill
        growth = len(head) + len(thought) - after.end()
        spans = target_spans(layout, turns)
        trained = last.reasoning_trained and all(first >= answer for first, _ in last.untrained_spans)
        return layout, head + thought + text[after.end() :], [
            *(span for span in spans if span[1] <= start),
            *[(len(head), len(head) + len(thought))] * trained,
            *((max(first, after.end()) + growth, end + growth) for first, end in spans if end > after.end()),
        ]  # fmt: skip

    def _account_for(self, layout: Layout, notes: Notes) -> None:
        for part in layout.parts:
            if part.kind != "untrained":
                notes[Note(Topic.RENDERED if layout.is_whole(part) else Topic.LEFT_OUT, self._name(layout, part))] += 1
        for message in layout.messages:
            for key in message.extra:
                if not self._uses_key(layout, message.role, key):
                    notes[Note(Topic.UNUSED_KEY, key)] += 1

    def _name(self, layout: Layout, part: Part) -> str:
        """Return a part's name, as `allow_left_out` has it."""
        message = layout.messages[part.message]
        match part.kind:
            case "given":
                return _PART_OF_ROLE.get(message.role, "tool_results")
            case "result":
                return "tool_results"
            case "call":
                return "parallel_calls" if part.number else "tool_calls"
            case "text":
                return "text_beside_calls" if message.calls else "answers"
            case "reasoning":
                by_design = self._think or self._template.reasoning_keys
                is_last = _is_last_reasoning(layout, part) and message.trained
                return "earlier_reasoning" if by_design and not is_last else "reasoning"
        return part.kind

    def _uses_key(self, layout: Layout, role: str, key: str) -> bool:
        """Return whether a key of a role's messages changes the text, judging by the first row that has it."""
        if (role, key) not in self._keys_used:
            without = (
                dataclasses.replace(m, extra={k: v for k, v in m.extra.items() if (m.role, k) != (role, key)})
                for m in layout.messages
            )
            is_read = self._template.mentions(key) or f'"{key}"' in layout.text
            self._keys_used[role, key] = (
                is_read and self._template.probe(*without, setting=layout.setting) != layout.text
            )
        return self._keys_used[role, key]


def _is_last_reasoning(layout: Layout, part: Part) -> bool:
    return part.kind == "reasoning" and part.message == len(layout.messages) - 1


def _from(message: Message, start: int) -> Message:
    """Return the message with its content from `start` on."""
    spans = tuple((max(first - start, 0), end - start) for first, end in message.untrained_spans if end > start)
    return dataclasses.replace(message, content=message.content[start:], untrained_spans=spans)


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
