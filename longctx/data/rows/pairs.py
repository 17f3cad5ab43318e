"""Preference pairs as TRL, ShareGPT and Alpaca spell them: a prompt, a chosen answer and a rejected one."""

import dataclasses
import os
from collections.abc import Container
from typing import Any

from longctx.data.notes import Notes, remark
from longctx.data.rows.messages import MessageReader, role_of
from longctx.data.rows.prompts import alpaca_row, is_messages_as_json, prompted_row
from longctx.data.rows.types import Conversation, JsonObject, Pair, Text
from longctx.data.rows.values import as_json, as_text, decoded, is_empty
from longctx.errors import UserError

# Columns that probably hold the prompt, though their names do not say whether it goes through the chat template.
PROMPT_LIKE = ("question", "query", "problem", "input")
_HISTORIES = ("conversations", "messages")


def pop_pair(
    row: JsonObject, chosen: Any, rejected: Any, ignored: Container[str], notes: Notes, has_chat_template: bool
) -> Pair:
    """Return the pair of these two answers, removing from `row` each column that goes into its prompt."""
    chosen, rejected = _decoded_answer(chosen, "chosen"), _decoded_answer(rejected, "rejected")
    is_text = not isinstance(chosen, list) and not isinstance(rejected, list)
    if not is_text:
        chosen, rejected = (
            a if isinstance(a, list) else [{"role": "assistant", "content": a}] for a in (chosen, rejected)
        )
    is_alpaca = is_text and "instruction" in row and not row.keys() & {"prompt", *_HISTORIES}
    if is_alpaca:
        prompt = as_text(row.pop("instruction"), "instruction")
    else:
        prompt, chosen, rejected = _pop_prompt(row, chosen, rejected)

    def side(columns: JsonObject, answer: Any, name: str, own_notes: Notes) -> Text | Conversation:
        reader = MessageReader(ignored, own_notes)
        if is_alpaca:
            return _with_only_the_last_turn(
                alpaca_row(columns, prompt, as_text(answer, name), reader, has_chat_template)
            )
        return prompted_row(columns, prompt, answer if isinstance(answer, list) else as_text(answer, name), reader)

    # The prompt is read for each side, and must be counted once.
    of_chosen, of_rejected = Notes(), Notes()
    pair = Pair(side(dict(row), chosen, "chosen", of_chosen), side(row, rejected, "rejected", of_rejected))
    notes.update(of_chosen | of_rejected)
    if not is_text:
        others = sum(not _is_the_assistants(turn) for turn in (*chosen, *rejected))
        notes[remark("messages within answers that are not the assistant's, and are no targets")] += others
    return pair


def _decoded_answer(cell: Any, name: str) -> Any:
    """Return an answer as text, or as a list of messages."""
    if isinstance(cell, str) and is_messages_as_json(cell if cell.startswith("[") else f"[{cell}"):
        cell = decoded(cell, name)
    if isinstance(cell, dict) or (isinstance(cell, list) and all(isinstance(turn, dict) for turn in cell)):
        return cell if isinstance(cell, list) else [cell]
    if isinstance(cell, list):
        raise UserError(f"{name} must be text, a message or a list of messages, not {as_json(cell)[:40]}")
    return cell


def _pop_prompt(row: JsonObject, chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """Remove a pair's prompt from its row, and return it and the two answers without it."""
    if is_messages_as_json(row.get("prompt")):
        row["prompt"] = decoded(row["prompt"], "prompt")
    given, has_prompt = row.get("prompt"), bool(row.keys() & {"prompt", *_HISTORIES})
    shared = _shared_messages(chosen, rejected) if isinstance(chosen, list) else []
    if isinstance(given, list) and given:  # which the answers may repeat
        repeated = len(given) if given == shared[: len(given)] else 0
        return row.pop("prompt"), *((chosen[repeated:], rejected[repeated:]) if repeated else (chosen, rejected))
    if shared and not (has_prompt and _is_the_assistants(shared[0])):  # the answers are whole conversations
        if any(given == _text_of(turn) for turn in shared):
            row.pop("prompt", None)
        return shared, chosen[len(shared) :], rejected[len(shared) :]
    if has_prompt:
        return _pop_given_prompt(row, chosen), chosen, rejected

    name = next((name for name in ("instruction", *PROMPT_LIKE) if not is_empty(row.get(name))), None)
    is_text = isinstance(chosen, str) and isinstance(rejected, str)
    start = _shared_text(chosen, rejected) if is_text else ""
    if name and not (isinstance(row[name], str) and row[name].strip() in start):
        raise UserError(
            f"the pair has no prompt, but it has {name}; give columns: {{prompt: {name}}} to take that as it is, "
            f"or {{instruction: {name}}} to put plain answers and it through the chat template"
        )
    if not start:
        raise UserError("the pair has no prompt, and chosen and rejected do not begin with the same one")
    return start, chosen[len(start) :], rejected[len(start) :]


def _pop_given_prompt(row: JsonObject, chosen: Any) -> Any:
    """Remove and return the prompt: messages if the row has any, since text beside them is usually their summary."""
    name = next((name for name in _HISTORIES if name in row), None)
    if name is None:
        return row.pop("prompt")
    turns = decoded(row.pop(name), name)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UserError(f'{name} must be a list of objects, such as {{"role": "user", "content": "..."}}')
    if not turns or not _is_the_assistants(turns[-1]):
        return turns
    if chosen not in (turns[-1:], _text_of(turns[-1])):
        raise UserError(f"{name} ends with an answer that is not the chosen one; it should end with the question")
    return turns[:-1]


def _shared_messages(chosen: list[JsonObject], rejected: list[JsonObject]) -> list[JsonObject]:
    """Return the messages with which both begin, but never all of either."""
    length = min(len(chosen), len(rejected)) - 1
    return chosen[: next((n for n in range(length) if chosen[n] != rejected[n]), max(length, 0))]


def _shared_text(chosen: str, rejected: str) -> str:
    """Return the text with which both begin, as TRL extracts it: a last space belongs to the answers."""
    start = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (text, not paths)
    return start[:-1] if start in (chosen, rejected) else start.removesuffix(" ")


def _with_only_the_last_turn(side: Text | Conversation) -> Text | Conversation:
    """Return an Alpaca row whose history is part of the prompt."""
    if isinstance(side, Text):
        return side
    *history, answer = side.messages
    return side._replace(messages=[*(dataclasses.replace(message, trained=False) for message in history), answer])


def _text_of(turn: JsonObject) -> Any:
    return turn.get("content", turn.get("value"))


def _is_the_assistants(turn: JsonObject) -> bool:
    return role_of(str(turn.get("role") or turn.get("from") or "assistant")) == "assistant"
