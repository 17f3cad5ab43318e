"""Telling a record's kind from its columns, and accounting for every one of them."""

from collections.abc import Collection, Iterable
from typing import Any

from longctx.config import COLUMNS, Source
from longctx.data.notes import Note, Notes, Topic, remark
from longctx.data.rows.loss_flags import FLAGS, looks_like_a_flag
from longctx.data.rows.messages import MEDIA, MessageReader
from longctx.data.rows.pairs import PROMPT_LIKE, pop_pair
from longctx.data.rows.prompts import alpaca_row, conversation_row, prompted_row
from longctx.data.rows.tokens import PROMPT_LENGTHS, TARGET_MASKS, pop_token_pair, pop_tokens
from longctx.data.rows.types import JsonObject, Reading, Record, Row, Text
from longctx.data.rows.values import as_flag, as_text, decoded, describe_keys, is_empty, is_null
from longctx.errors import UserError

# Each kind, and the columns that it needs. The first that fits is taken: many datasets carry a `text` beside the rest.
_KINDS: dict[str, tuple[str, ...]] = {
    "input_ids": ("input_ids",),
    "messages": ("messages",),
    "conversations": ("conversations",),
    "prompt and completion": ("prompt", "completion"),
    "instruction and output": ("instruction", "output"),
    "text": ("text",),
    "instruction and response": ("instruction", "response"),
    "prompt and response": ("prompt", "response"),
}
_PAIR_KINDS = {
    "prompt_ids, chosen_ids and rejected_ids": ("prompt_ids", "chosen_ids", "rejected_ids"),
    "chosen and rejected": ("chosen", "rejected"),
}
_ALL_KINDS: dict[str, tuple[str, ...]] = {**_KINDS, **_PAIR_KINDS}
_PREFERENCES = (
    "chosen", "rejected", "chosen_ids", "rejected_ids", "rejected_response", "rejected_messages", "preferred_output",
    "non_preferred_output",
)  # fmt: skip
_PREFERENCE_LABELS = ("label", "kto_tag")
_OPTIONAL = ("tools", "functions", "system", "context", "history", "chat_template_kwargs")
_LISTS = {
    "input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *TARGET_MASKS, *PROMPT_LENGTHS,
    "messages", "conversations", "history", "tools", "functions", "chat_template_kwargs",
    "prompt_ids", "chosen_ids", "rejected_ids",
}  # fmt: skip
_READ = {
    *COLUMNS, *_LISTS, *_PREFERENCES, *_PREFERENCE_LABELS, *PROMPT_LIKE, *MEDIA, *FLAGS, "response", "system_prompt",
}  # fmt: skip
_SUPERVISED = Reading()


class RowReader:
    """Reads one dataset's records in order. A file's first record settles the kind of all its rows."""

    def __init__(self, source: Source, has_chat_template: bool = False, reading: Reading = _SUPERVISED) -> None:
        self._columns, self._selected = source.columns or {}, source.select_columns
        self._renamed = {_plain(name) for name in self._columns.values()}
        self._ignored = {_plain(name) for name in source.ignore_columns or ()}
        self._has_chat_template, self._reading = has_chat_template, reading
        kinds = _PAIR_KINDS if reading.pairs else _KINDS
        named = [kind for kind, needed in kinds.items() if self._columns.keys() & needed]
        self._kinds = named or list(kinds)
        self._first: Record | None = None
        self._kind = ""

    def reads(self, column: str) -> bool:
        """Return whether a column's cells can matter. A table's other columns need not be converted."""
        name = _plain(column)
        return name in self._renamed or (name not in self._ignored and (name in _READ or looks_like_a_flag(name)))

    def kind_of(self, columns: Iterable[str]) -> str | None:
        """Return the kind of row that has these columns, whatever the run's objective, if there is one."""
        roles = self._roles(list(columns))
        return _kind_with(roles, self._kinds) or _kind_with(roles, _PAIR_KINDS)

    def read(self, record: Record) -> tuple[Row | None, Notes]:
        """Return the row, or None if it has nothing to train, and notes of what was passed over."""
        notes, record = Notes(record.notes), self._with_selected_columns(record)
        names = self._roles(record.fields)
        for role, name in self._columns.items():
            if role not in names and role not in _OPTIONAL:
                raise UserError(f"columns names {name!r}, but the row has {describe_keys(record.fields)}")
        cells = ((role, record.fields[name]) for role, name in names.items())
        row = {role: cell for role, cell in cells if not is_null(cell) and (cell != "" or role not in _LISTS)}
        if not self._reading.pairs:
            self._refuse_preferences(row)
        kind = self._kind_of_file(record, names)
        if lacking := [name for name in _ALL_KINDS[kind] if name not in row]:
            notes[remark(f"rows with nothing in {names.get(lacking[0], lacking[0])!r}")] += 1
            return None, notes
        if kind != "text":
            _refuse_media(row)
        if kind != "text" and not self._reading.pairs:
            _refuse_labels(row)
        given = set(row)
        result = self._row(kind, row, notes) if _pop_row_flag(row, notes) else None
        if result is not None:
            accounted_for = {names[role] for role in given - row.keys()}
            unused = (name for name, cell in record.fields.items() if name not in accounted_for and not is_empty(cell))
            notes.update(Note(Topic.UNUSED_COLUMN, name) for name in unused)
        return result, notes

    def _with_selected_columns(self, record: Record) -> Record:
        if self._selected is None:
            return record
        if missing := [name for name in self._selected if name not in record.fields]:
            raise UserError(f"select_columns names {missing[0]!r}, but the row has {describe_keys(record.fields)}")
        return record._replace(fields={name: record.fields[name] for name in self._selected})

    def _roles(self, columns: Collection[str]) -> dict[str, str]:
        """Return the record's name for each of longctx's names, and for its other columns in lower case."""
        names = {_plain(name): name for name in columns} | {name: name for name in columns if name == _plain(name)}
        mapped = {role: name if name in columns else names.get(_plain(name)) for role, name in self._columns.items()}
        others = {role: name for role, name in names.items() if role not in self._renamed and role not in self._ignored}
        return others | {role: name for role, name in mapped.items() if name is not None}

    def _kind_of_file(self, record: Record, roles: Collection[str]) -> str:
        kind = _kind_with(roles, self._kinds)
        if self._first is not None and self._first.file == record.file:
            outranks = kind is not None and self._kinds.index(kind) < self._kinds.index(self._kind)
            if not outranks and any(name in roles for name in _ALL_KINDS[self._kind]):
                return self._kind  # if it lacks a column, it must not fall back to a `text` that holds the prompt
            if kind is not None:
                raise UserError(
                    f"this row has {kind}, but {self._first.origin} has {self._kind}; "
                    "a file holds one kind of row, so give each kind its own file"
                )
        if kind is None and self._reading.pairs:
            raise UserError(
                f"objective dpo needs rows with chosen and rejected, and this has {describe_keys(record.fields)}; "
                "name your own in `columns`, as in {chosen: good, rejected: bad}"
            )
        if kind is None:
            raise UserError(
                "a row needs text, messages, conversations, prompt and completion, instruction and output, or "
                f"input_ids, and this has {describe_keys(record.fields)}; name your own in `columns`, or, if the "
                "file holds no rows, give the dataset `format: text`"
            )
        self._first, self._kind = record._replace(fields={}), kind
        return kind

    def _refuse_preferences(self, row: JsonObject) -> None:
        if self._renamed.isdisjoint(_PREFERENCES) and (found := [n for n in _PREFERENCES if not is_empty(row.get(n))]):
            raise UserError(
                f"the row has {' and '.join(found)}, which is preference data, and this run is supervised; set "
                "objective: dpo, or to train on the chosen answers, name that column in `columns`, as in {messages: "
                "chosen} or {completion: chosen}, or to train on the other columns, add these to ignore_columns"
            )

    def _row(self, kind: str, row: JsonObject, notes: Notes) -> Row:
        """Return the row of that kind, removing from `row` each column that goes into it."""
        if kind == "input_ids":
            return pop_tokens(row, self._reading.completion_only)
        if kind.startswith("prompt_ids"):
            return pop_token_pair(row, _PAIR_KINDS[kind])
        cells = [row.pop(name) for name in _ALL_KINDS[kind]]
        reader = MessageReader(self._ignored, notes)
        result: Row
        if kind == "text":
            result = Text(as_text(cells[0], "text"))
        elif kind == "chosen and rejected":
            result = pop_pair(row, cells[0], cells[1], self._ignored, notes, self._has_chat_template)
        elif kind in ("messages", "conversations"):
            turns = decoded(cells[0], kind)
            result = conversation_row(row, reader.read(turns, _pop_turn_mask(row, turns)), reader)
        elif kind.startswith("instruction"):
            instruction, output = as_text(cells[0], "instruction"), as_text(cells[1], "output")
            result = alpaca_row(row, instruction, output, reader, self._has_chat_template)
        else:
            result = prompted_row(row, cells[0], cells[1], reader, self._reading.completion_only)
        if masks := [name for name in TARGET_MASKS if not is_empty(row.get(name)) and _is_list(row[name])]:
            raise UserError(f"{masks[0]} marks tokens, but the row has no input_ids; add them, or use ignore_columns")
        return result


def _kind_with(roles: Collection[str], kinds: Iterable[str]) -> str | None:
    return next((kind for kind in kinds if all(name in roles for name in _ALL_KINDS[kind])), None)


def _pop_turn_mask(row: JsonObject, turns: Any) -> list[bool] | None:
    """Remove and return a mask that has one entry for each message."""
    for name in row.keys() & {*TARGET_MASKS, *FLAGS} - {"masked"}:
        mask = decoded(row[name], name) if _is_list(row[name]) else None
        if mask is not None and isinstance(turns, list):
            if len(mask) != len(turns) or any(as_flag(flag) is None for flag in mask):
                raise UserError(f"{name} must hold a 0 or 1 for each of the {len(turns)} messages")
            del row[name]
            return [bool(as_flag(flag)) for flag in mask]
    return None


def _pop_row_flag(row: JsonObject, notes: Notes) -> bool:
    """Remove the flags that speak of the whole row, and return whether to train it."""
    for name in sorted(row.keys() & FLAGS):
        is_measured = name == "loss" and isinstance(row[name], float)
        if not is_measured and (flag := as_flag(row[name])) is not None:
            del row[name]
            if flag != FLAGS[name]:
                notes[remark(f"rows that {name!r} keeps from training")] += 1
                return False
    return True


def _refuse_labels(row: JsonObject) -> None:
    for name in _PREFERENCE_LABELS:
        if as_flag(row.get(name)) is not None:
            raise UserError(
                f"{name} says whether the answer is wanted, which is preference data, and this run is supervised; "
                f"keep only the rows that you want, and add {name} to ignore_columns"
            )


def _refuse_media(row: JsonObject) -> None:
    for name in MEDIA:
        if not is_empty(row.get(name)):
            raise UserError(
                f"the row has {name}, and longctx trains on text only; "
                f"if the text stands without them, add {name} to ignore_columns"
            )


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.startswith("["))


def _plain(name: str) -> str:
    return name.strip().lower()
