"""Which text of a rendered conversation the model itself writes at inference.

The marks give runs of the model's own parts, with the template's text around them. The model's writing starts where
the generation prompt would end, and goes on through the first token at which it would stop or hand over to a tool.
"""

import dataclasses
import itertools
import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from longctx.data.chat.grammar import Grammar
from longctx.data.chat.marks import Layout, Part, remove_marks
from longctx.data.chat.template import Setting, Template
from longctx.data.rows.types import Message, Span
from longctx.errors import UserError

_REMEMBERED_PROMPTS, _LONGEST_REMEMBERED_GAP = 4096, 512


class Turn(NamedTuple):
    """What the model writes without a break. In Gemma 4 a message has two: its calls, and its text after them."""

    message: int
    start: int
    end: int


class _Run(NamedTuple):
    """Marks that follow each other, and are all of one message and all the model's or all not."""

    part: Part  # the last
    first: int  # places in the text
    last: int


class TurnFinder:
    def __init__(self, template: Template, grammar: Grammar) -> None:
        self._template, self._grammar = template, grammar
        self._prompts: dict[Hashable, list[str]] = {}

    def find(self, layout: Layout) -> tuple[str, list[Turn]]:
        """Return the text, with a stop token added if the template leaves the last turn open, and the turns in it."""
        text, runs, turns = layout.text, _runs(layout), []
        context = repr(layout.setting.options), bool(layout.setting.tools), hash(_system_prompt(layout))
        users = (number if message.role == "user" else -1 for number, message in enumerate(layout.messages))
        last_users = list(itertools.accumulate(users, max))
        end = 0
        for before, run, after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
            if not run.part.is_the_models:
                continue
            if before is None or before.part.is_the_models:
                start = self._start_after_a_turn(layout, before, run, end, context)
            else:
                start = self._start_after_a_message(layout, before, run, last_users, context)
            limit, is_call = after.first if after else len(text), run.part.kind == "call"
            if stop := self._grammar.stop_pattern.search(text, run.last, limit):
                end = stop.end()
            elif after is None and run.part.message == len(layout.messages) - 1:  # something must teach it to stop
                text = text.rstrip() + self._grammar.missing_stop(after_call=is_call)
                end = len(text)
            else:
                end = self._end_of_call(text, run, limit) if is_call else run.last
            turns.append(Turn(run.part.message, start, end))
        return text, turns

    def _end_of_call(self, text: str, run: _Run, limit: int) -> int:
        """Return the end of a call that no stop token follows."""
        closing = self._grammar.end_of_call
        if not closing or (found := text.rfind(closing, run.last, limit)) < 0:
            raise UserError(f"cannot tell where the chat template ends the tool call of message {run.part.message + 1}")
        return found + len(closing)

    def _start_after_a_message(
        self, layout: Layout, before: _Run, run: _Run, last_users: list[int], context: Hashable
    ) -> int:
        gap = layout.text[before.last : run.first]
        end = max(run.part.message, before.part.message + 1)
        key = (context, gap, layout.messages[end - 1].role, before.part.kind)
        if (prompts := self._prompts.get(key)) is None:
            window = _window(layout, end, last_users[end - 1])
            prompts = [self._prompt_after(window, setting) for setting in self._settings(layout.setting)]
            if len(gap) <= _LONGEST_REMEMBERED_GAP:
                self._remember(key, prompts)
        start = self._past_prompt(layout.text, before.last, run.first, prompts)
        # A header is no target even where the template's generation prompt lacks it.
        header = self._grammar.header
        if header and header in gap and start < (past := before.last + gap.index(header) + len(header)):
            return self._past_prefill(layout, past, run.first, context)
        return start

    def _start_after_a_turn(self, layout: Layout, before: _Run | None, run: _Run, end: int, context: Hashable) -> int:
        """Return the start of a turn that opens the conversation, or follows another with no mark between them."""
        gap, header = layout.text[end : run.first], self._grammar.header
        if header and header in gap:
            return self._past_prefill(layout, end + gap.index(header) + len(header), run.first, context)
        if before is None:
            return run.first
        if before.part.kind == "call" and run.part.message > before.part.message + 1:
            raise UserError(f"cannot tell where the chat template starts message {run.part.message + 1}")
        return end if end == before.last else run.first - len(gap.lstrip())

    def _past_prefill(self, layout: Layout, start: int, limit: int, context: Hashable) -> int:
        if (prefills := self._prompts.get(context)) is None:
            prefills = [self._grammar.prefill(setting) for setting in self._settings(layout.setting)]
            self._remember(context, prefills)
        return self._past_prompt(layout.text, start, limit, prefills)

    def _past_prompt(self, text: str, start: int, limit: int, prompts: list[str]) -> int:
        """Return where the first of the prompts that the text follows ends, or else where the text leaves the first."""
        for prompt in prompts:
            if text.startswith(prompt, start):
                return start + len(prompt)
        for prompt in prompts:  # a header may number its turn, and the prompts are of a shortened conversation
            if numbered := re.compile(re.sub("[0-9]+", "[0-9]+", re.escape(prompt))).match(text, start, limit):
                return numbered.end()
        return start + len(self._grammar.shared_start(prompts[0], text[start:limit]))

    def _settings(self, setting: Setting) -> Iterator[Setting]:
        """Yield the row's setting, then the same with thinking off and on: a turn may be rendered as under either."""
        yield setting
        for thinking in (False, True) if self._template.switches else ():
            yield setting.with_options(dict.fromkeys(self._template.switches, thinking))

    def _prompt_after(self, window: list[Message], setting: Setting) -> str:
        """Return the end of the generation prompt that follows these messages, from their last mark on."""
        text, places = remove_marks(self._template.render(window, setting, prompt=True))
        return text[max(places.values(), default=len(text)) :]

    def _remember(self, key: Hashable, prompts: list[str]) -> None:
        if len(self._prompts) >= _REMEMBERED_PROMPTS:
            self._prompts.clear()
        self._prompts[key] = prompts


def target_spans(layout: Layout, turns: list[Turn]) -> list[Span]:
    """Return the turns of the messages that train, less their untrained spans."""
    holes = sorted(hole for part in layout.parts if part.kind == "untrained" and (hole := _hole(layout, part)))
    spans = []
    holes.reverse()
    for message, start, end in turns:
        while holes and holes[-1][0] < end:
            first, last = holes.pop()
            spans += [(start, first)] * (layout.messages[message].trained and start < first)
            start = max(start, last)
        spans += [(start, end)] * (layout.messages[message].trained and start < end)
    return spans


def all_roles_spans(turns: list[Turn], targets: list[Span], start: int, end: int) -> list[Span]:
    """Return the text from `start` to `end`, less those parts of the model's turns that are not among its `targets`."""
    edges = [start, *(max(edge, start) for turn in turns for edge in (turn.start, turn.end)), end]
    between_turns = zip(edges[::2], edges[1::2], strict=True)
    return sorted([*targets, *((first, last) for first, last in between_turns if first < last)])


def _hole(layout: Layout, part: Part) -> Span | None:
    """Return where an untrained span lies, with the white space and tags at its ends that its marks lie inside of."""
    if (span := layout.span(part)) is None:
        return None
    message, (start, end) = layout.messages[part.message], span
    first, last = part.source
    for wide_first, wide_last in message.untrained_spans:
        if wide_first <= first and last <= wide_last:
            if layout.text.endswith(message.content[wide_first:first], 0, start):
                start -= first - wide_first
            if layout.text.startswith(tail := message.content[last:wide_last], end):
                end += len(tail)
            break
    return start, end


def _runs(layout: Layout) -> list[_Run]:
    parts = {mark: part for part in layout.parts for mark in (part.first, part.last)}
    runs: list[_Run] = []
    for mark, place in layout.places.items():
        part = parts[mark]
        if part.kind in ("tools", "untrained"):
            continue
        if runs and (runs[-1].part.message, runs[-1].part.is_the_models) == (part.message, part.is_the_models):
            runs[-1] = _Run(part, runs[-1].first, place)
        else:
            runs.append(_Run(part, place, place))
    return runs


def _system_prompt(layout: Layout) -> str:
    return layout.messages[0].content if layout.messages[0].role == "system" else ""


def _window(layout: Layout, end: int, last_user: int) -> list[Message]:
    """Return the few messages before `end` that decide its generation prompt. All of them would take quadratic time."""
    first = end - 1
    while first > max(last_user, 0) and layout.messages[first].role != "assistant":
        first -= 1
    numbers = {*range(first, end), *[last_user] * (last_user >= 0), *[0] * (layout.messages[0].role == "system")}
    # Gemma 4 puts a message's text after the results of its calls, where the prompt for that text ends.
    return [
        dataclasses.replace(message, content="") if message.calls or message.results else message
        for message in (layout.marked[number] for number in sorted(numbers))
    ]
