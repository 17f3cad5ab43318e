"""A conversation as the text that trains, with an account of what the template left out."""

from collections.abc import Collection
from datetime import datetime

from transformers import PreTrainedTokenizerBase

from longctx.data.chat.branches import Branched, Brancher
from longctx.data.chat.renderer import Renderer, Rendering
from longctx.data.chat.targets import all_roles_spans
from longctx.data.chat.template import TOOL, Template
from longctx.data.notes import Notes
from longctx.data.rows.types import Conversation
from longctx.data.tokenizing import Passage
from longctx_kernels.runtime import say_once


class ChatFormat:
    """A tokenizer's chat templates.

    `stop_ids` are the tokens at which the model's generation config stops, and `markup` are tokens that the user added.
    In each method that renders, a template that prints today's date gets `date`.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int] = (), markup: Collection[str] = ()
    ) -> None:
        self._tokenizer, self._markup = tokenizer, markup
        added = tokenizer.added_tokens_decoder
        self._stops = {added[token].content for token in stop_ids if token in added} | {tokenizer.eos_token or ""} - {
            ""
        }
        self._renderers: dict[str, Renderer] = {}
        self._branchers: dict[Renderer, Brancher] = {}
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
        """Return a conversation as one text, whose targets are what the model writes."""
        renderer, rendering = self._rendered(conversation, date, notes)
        return renderer.passage(rendering.text, rendering.targets, notes)

    def render_every_turn(self, conversation: Conversation, date: datetime, notes: Notes) -> Passage | Branched:
        """Return a conversation in which each trained turn has the context that it has at inference."""
        renderer = self._renderer(bool(conversation.tools))
        if renderer not in self._branchers:
            self._branchers[renderer] = Brancher(renderer)
        return self._branchers[renderer].render(*renderer.prepare(conversation, date, notes), notes)

    def render_all_roles(self, conversation: Conversation, date: datetime, notes: Notes) -> Passage:
        """Return a conversation as one text, all of which trains but its prompt and what is marked not to."""
        renderer, (_, text, turns, targets, _) = self._rendered(conversation, date, notes)
        start = 0
        if conversation.has_prompt:
            start = targets[0][0] if targets else len(text)
        return renderer.passage(text, all_roles_spans(turns, targets, start, len(text)), notes)

    def render_answer(self, conversation: Conversation, date: datetime, notes: Notes) -> Passage:
        """Return one side of a preference pair. As in TRL, what the template puts after the last turn is a target."""
        renderer, (layout, text, turns, targets, _) = self._rendered(conversation, date, notes)
        if targets and (turns[-1].message, turns[-1].end) == (len(layout.messages) - 1, targets[-1][1]):
            targets = [*targets[:-1], (targets[-1][0], len(text))]
        return renderer.passage(text, targets, notes)

    def _rendered(self, conversation: Conversation, date: datetime, notes: Notes) -> tuple[Renderer, Rendering]:
        renderer = self._renderer(bool(conversation.tools))
        messages, setting = renderer.prepare(conversation, date, notes)
        rendering = renderer.render(messages, setting)
        renderer.count(rendering, len(messages), notes)
        return renderer, rendering

    def _renderer(self, with_tools: bool) -> Renderer:
        source = self._tokenizer.get_chat_template(tools=[TOOL] if with_tools else None)
        if source not in self._renderers:
            template = Template(self._tokenizer, source, needs_tools=with_tools)
            self._renderers[source] = Renderer(template, self._stops, self._markup)
        return self._renderers[source]

    def _single_token(self, text: str | None) -> int | None:
        if text in (added := self._tokenizer.added_tokens_encoder):
            return added[text]
        ids = self._tokenizer.encode(text, add_special_tokens=False) if text else []
        return ids[0] if len(ids) == 1 else None
