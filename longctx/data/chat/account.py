"""Counting which parts and keys of a conversation reached its text."""

import dataclasses
from collections.abc import Iterable

from longctx.data.chat.grammar import Grammar
from longctx.data.chat.marks import Layout, Part
from longctx.data.chat.template import Template
from longctx.data.notes import Note, Notes, Topic

_PART_OF_ROLE = {"system": "system", "developer": "system", "user": "user"}  # other roles bring tools' results


class Accountant:
    def __init__(self, template: Template, grammar: Grammar) -> None:
        self._template = template
        self._knows_reasoning = grammar.knows_reasoning
        self._keys_used: dict[tuple[str, str], bool] = {}

    def count_parts(self, layout: Layout, parts: Iterable[Part], notes: Notes) -> None:
        """Note each of a layout's `parts` as rendered or as left out."""
        for part in parts:
            if part.kind == "untrained":
                continue
            notes[Note(Topic.RENDERED if layout.is_whole(part) else Topic.LEFT_OUT, self._name(layout, part))] += 1
            if part.kind == "call" and layout.is_whole(part) and not self._template.shows_arguments:
                call = layout.messages[part.message].calls[part.number]
                notes[Note(Topic.LEFT_OUT, "arguments")] += call.arguments not in ({}, "{}")

    def count_keys(self, layout: Layout, notes: Notes) -> None:
        """Note the messages' other keys, and the template's options, that change nothing."""
        for message in layout.messages:
            notes.update(
                Note(Topic.UNUSED_KEY, key) for key in message.extra if not self._uses(layout, message.role, key)
            )
        unused = (name for name in layout.setting.options or () if not self._template.mentions(name))
        notes.update(Note(Topic.UNUSED_COLUMN, f"chat_template_kwargs.{name}") for name in unused)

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
                is_last = part.message == len(layout.messages) - 1 and message.trained
                return "earlier_reasoning" if self._knows_reasoning and not is_last else "reasoning"
        return part.kind

    def _uses(self, layout: Layout, role: str, key: str) -> bool:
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
