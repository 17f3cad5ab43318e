"""A conversation as the text that trains, with an account of what the template left out."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from longctx.data.chat.account import Accountant
from longctx.data.chat.adapting import Adapter
from longctx.data.chat.grammar import Grammar
from longctx.data.chat.marks import Layout, lay_out
from longctx.data.chat.reasoning import ThinkTags
from longctx.data.chat.spelling import Spelling, hide_in_content, reveal
from longctx.data.chat.targets import TurnFinder, target_spans
from longctx.data.chat.template import TOOL, Setting, Template
from longctx.data.notes import Note, Notes, Topic, remark
from longctx.data.rows.types import Conversation, Message, Span
from longctx.data.tokenizing import Passage
from longctx.errors import UserError
from longctx_kernels.runtime import say_once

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
        if (end := self._default.grammar.end_of_last_turn) and self._single_token(end) is None:
            say_once(f"the template's end of turn, {end!r}, is several tokens; generate with stop_strings")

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


class _Rendering(NamedTuple):
    layout: Layout
    text: str  # the layout's, with whatever the model would write and the template does not
    targets: list[Span]
    adds_reasoning: bool = False


class _Renderer:
    """Renders conversations with one template."""

    def __init__(self, template: Template, stops: Collection[str], markup: Collection[str]) -> None:
        self._template, self.grammar = template, Grammar(template, stops)
        special = [token.content for token in template.tokenizer.added_tokens_decoder.values() if token.special]
        self._spelling = Spelling(self.grammar, special, markup)
        self._adapter = Adapter(template, self.grammar)
        self._finder = TurnFinder(template, self.grammar)
        self._accountant = Accountant(template, self.grammar)

    def render(self, conversation: Conversation, date: datetime, notes: Notes) -> Passage:
        options, think = conversation.template_options, self.grammar.think
        if refused := sorted(options.keys() & _NOT_OPTIONS):
            raise UserError(f"chat_template_kwargs cannot set {refused[0]}")
        setting = Setting(self._spelling.hide_in(conversation.tools), self._spelling.hide_in(options), date)
        messages = [self._spelling.hide(message) for message in self._adapter.adapted(conversation.messages, notes)]
        last = max(
            (n for n, message in enumerate(messages) if message.role == "assistant" and message.trained), default=-1
        )
        if think and last >= 0 and (split := think.split(messages[last].content)):
            # Templates cut a message at every closing tag, also at one that the answer only speaks of.
            messages[last] = hide_in_content(messages[last], re.compile(think.either), start=split[1])

        layout = self._lay_out(messages, setting)
        rendering = self._with_last_reasoning(layout, last) if _loses_reasoning(layout, last) else None
        layout, text, targets, adds_reasoning = rendering or self._as_rendered(layout)
        self._accountant.count(layout, notes)
        notes[Note(Topic.RENDERED, "reasoning")] += adds_reasoning
        notes[remark("last turns whose reasoning the chat template drops, and longctx puts back")] += adds_reasoning
        cut = len(messages) - len(layout.messages)
        notes[remark("messages after the last target, which are cut so that its reasoning trains")] += cut

        text, put_back, move = reveal(text)
        spelled = [(start, end) for start, end in put_back if text[start:end] in self._spelling.reserved]
        notes[remark("special tokens spelled out in messages, which stay text")] += len(spelled)
        return Passage(text, [(move(start), move(end)) for start, end in targets], spelled, self._spelling.reserved)

    def _lay_out(self, messages: Sequence[Message], setting: Setting) -> Layout:
        layout = lay_out(self._template, self.grammar.think, messages, setting)
        for part in layout.parts:
            if part.kind == "result" and not layout.is_whole(part):  # it might lie unseen among the targets
                raise UserError(
                    f"cannot find the tool_responses of message {part.message + 1}; give them the role tool"
                )
        return layout

    def _as_rendered(self, layout: Layout) -> _Rendering:
        text, turns = self._finder.find(layout)
        return _Rendering(layout, text, target_spans(layout, turns))

    def _with_last_reasoning(self, layout: Layout, last: int) -> _Rendering | None:
        """Return the conversation through its last target as the model would generate that, if it is known how."""
        messages, options, switches = layout.messages[: last + 1], layout.setting.options or {}, self._template.switches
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
    ) -> _Rendering | None:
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
        return _Rendering(layout, head + thought + text[cut_to:], targets, adds_reasoning=True)


def _loses_reasoning(layout: Layout, message: int) -> bool:
    own = (part for part in layout.parts if (part.message, part.kind) == (message, "reasoning"))
    return not all(map(layout.is_whole, own))
