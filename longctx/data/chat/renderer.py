"""Rendering conversations with one template, so that the last trained turn is as the model would generate it."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from longctx.data.chat.account import Accountant
from longctx.data.chat.adapting import Adapter
from longctx.data.chat.grammar import Grammar
from longctx.data.chat.marks import Layout, Part, lay_out
from longctx.data.chat.reasoning import ThinkTags
from longctx.data.chat.spelling import Spelling, hide_in_content, reveal
from longctx.data.chat.targets import Turn, TurnFinder, target_spans
from longctx.data.chat.template import Setting, Template
from longctx.data.notes import Note, Notes, Topic, remark
from longctx.data.rows.types import Conversation, Message, Span
from longctx.data.tokenizing import Passage
from longctx.errors import UserError

_NOT_OPTIONS = {"chat_template", "add_generation_prompt", "continue_final_message", "tokenize", "tools", "messages"}


class Rendering(NamedTuple):
    """A conversation's text, in which special tokens that a message spells are still placeholders."""

    layout: Layout
    text: str  # the layout's, with whatever the model would write and the template does not
    turns: list[Turn]
    targets: list[Span]
    adds_reasoning: bool = False


class Renderer:
    def __init__(self, template: Template, stops: Collection[str], markup: Collection[str]) -> None:
        self.template, self.grammar = template, Grammar(template, stops)
        special = [token.content for token in template.tokenizer.added_tokens_decoder.values() if token.special]
        self.spelling = Spelling(self.grammar, special, markup)
        self._adapter = Adapter(template, self.grammar)
        self._finder = TurnFinder(template, self.grammar)
        self._accountant = Accountant(template, self.grammar)

    def prepare(self, conversation: Conversation, date: datetime | None, notes: Notes) -> tuple[list[Message], Setting]:
        """Return a conversation's messages and setting as this template takes them."""
        options = conversation.template_options
        if refused := sorted(options.keys() & _NOT_OPTIONS):
            raise UserError(f"chat_template_kwargs cannot set {refused[0]}")
        setting = Setting(self.spelling.hide_in(conversation.tools), self.spelling.hide_in(options), date)
        return [self.spelling.hide(message) for message in self._adapter.adapted(conversation.messages, notes)], setting

    def render(self, messages: Sequence[Message], setting: Setting) -> Rendering:
        """Render prepared messages. Those after the last trained one are cut if they would cost it its reasoning."""
        messages, think, last = list(messages), self.grammar.think, max(trained_turns(messages), default=-1)
        if think and last >= 0 and (split := think.split(messages[last].content)):
            # Templates cut a message at every closing tag, also at one that the answer only speaks of.
            messages[last] = hide_in_content(messages[last], re.compile(think.either), start=split[1])
        layout = self._lay_out(messages, setting)
        rendering = self._with_last_reasoning(layout, last) if _loses_reasoning(layout, last) else None
        return rendering or self._as_rendered(layout)

    def count(self, rendering: Rendering, messages: int, notes: Notes, parts: Iterable[Part] | None = None) -> None:
        """Note what became of a conversation of so many `messages`: of its keys, and of these `parts` or all."""
        layout = rendering.layout
        self.count_parts(rendering, layout.parts if parts is None else parts, notes)
        self._accountant.count_keys(layout, notes)
        cut = messages - len(layout.messages)
        notes[remark("messages after the last target, which are cut so that its reasoning trains")] += cut

    def count_parts(self, rendering: Rendering, parts: Iterable[Part], notes: Notes) -> None:
        self._accountant.count_parts(rendering.layout, parts, notes)
        notes[Note(Topic.RENDERED, "reasoning")] += rendering.adds_reasoning
        notes[remark("turns whose reasoning the chat template drops, and longctx puts back")] += (
            rendering.adds_reasoning
        )

    def passage(self, text: str, targets: Iterable[Span], notes: Notes) -> Passage:
        """Return rendered text as the tokenizer takes it."""
        text, put_back, move = reveal(text)
        spelled = [(start, end) for start, end in put_back if text[start:end] in self.spelling.reserved]
        notes[remark("special tokens spelled out in messages, which stay text")] += len(spelled)
        return Passage(text, [(move(start), move(end)) for start, end in targets], spelled, self.spelling.reserved)

    def _lay_out(self, messages: Sequence[Message], setting: Setting) -> Layout:
        layout = lay_out(self.template, self.grammar.think, messages, setting)
        for part in layout.parts:
            if part.kind == "result" and not layout.is_whole(part):  # it might lie unseen among the targets
                raise UserError(
                    f"cannot find the tool_responses of message {part.message + 1}; give them the role tool"
                )
        return layout

    def _as_rendered(self, layout: Layout) -> Rendering:
        text, turns = self._finder.find(layout)
        return Rendering(layout, text, turns, target_spans(layout, turns))

    def _with_last_reasoning(self, layout: Layout, last: int) -> Rendering | None:
        """Return the conversation through its last target as the model would generate that, if it is known how."""
        messages, options, switches = layout.messages[: last + 1], layout.setting.options or {}, self.template.switches
        if any(name in options and not options[name] for name in switches):  # the row itself turns thinking off
            return None
        thinking = layout.setting.with_options({name: True for name in switches if name not in options})
        # The template may keep the reasoning of a turn that is the very last, or when thinking is on.
        settings = [layout.setting] * (len(messages) < len(layout.messages)) + [thinking] * (
            thinking.options != options
        )
        for setting in settings:
            if not _loses_reasoning(layout := self._lay_out(messages, setting), last):
                return self._as_rendered(layout)
        return self._with_reasoning_written_in(messages, thinking, self.grammar.think) if self.grammar.think else None

    def _with_reasoning_written_in(
        self, messages: Sequence[Message], setting: Setting, think: ThinkTags
    ) -> Rendering | None:
        """Render the last message without its reasoning, and then put that where its turn starts."""
        *earlier, last = messages
        answer = 0 if last.reasoning else think.apart(last)[1]
        layout = self._lay_out([*earlier, dataclasses.replace(last.from_place(answer), reasoning=None)], setting)
        text, turns = self._finder.find(layout)
        if (start := next((turn.start for turn in turns if turn.message == len(earlier)), None)) is None:
            return None
        cut_from, cut_to = think.empty_reasoning_at(text, start)
        prefill, thought = think.as_generated(last, self.grammar.prefill(setting))
        head = text[:cut_from] + prefill
        growth, spans = len(head) + len(thought) - cut_to, target_spans(layout, turns)
        targets = [span for span in spans if span[1] <= start]
        if last.reasoning_trained and all(first >= answer for first, _ in last.untrained_spans):
            targets.append((len(head), len(head) + len(thought)))
        targets += [(max(first, cut_to) + growth, end + growth) for first, end in spans if end > cut_to]
        own = [Turn(message, first + growth, end + growth) for message, first, end in turns if first >= start]
        turns = [*turns[: -len(own)], own[0]._replace(start=len(head)), *own[1:]]
        return Rendering(layout, head + thought + text[cut_to:], turns, targets, adds_reasoning=True)


def trained_turns(messages: Sequence[Message]) -> list[int]:
    """Return the numbers of the assistant's messages that train."""
    return [number for number, message in enumerate(messages) if message.role == "assistant" and message.trained]


def _loses_reasoning(layout: Layout, message: int) -> bool:
    own = (part for part in layout.parts if (part.message, part.kind) == (message, "reasoning"))
    return not all(map(layout.is_whole, own))
