"""An entry of `dataset` or `eval_dataset`."""

# ruff: noqa: RUF009 (`key` returns a dataclass field)

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from longctx.config.keys import key, range_problem
from longctx.errors import RecipeError

if TYPE_CHECKING:
    import datasets

COLUMNS = (
    "text", "messages", "conversations", "tools", "system", "chat_template_kwargs", "prompt", "completion",
    "instruction", "input", "output", "history", "input_ids", "labels", "attention_mask", "position_ids",
    "context", "functions", "loss_mask", "seq_lengths", "chosen", "rejected",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Source:
    """An entry of `dataset` that says more than a path."""

    path: str = key("", "a file, a folder, a pattern, or a name on the Hub")
    subset: str | None = key(None, "a configuration on the Hub, or a subfolder, or a word in files' names")
    split: str | None = key(None, "a split on the Hub, where it is train unless given, or a subfolder, or such a word")
    revision: str | None = key(None, "a branch, tag or commit on the Hub; the newest when the run starts unless given")
    format: Literal["text", "jsonl", "json", "csv", "parquet", "arrow"] | None = key(
        None, "how to read the files, whatever their names"
    )
    columns: dict[str, str] | None = key(None, "in place of the recipe's columns")
    ignore_columns: list[str] | None = key(None, "in place of the recipe's ignore_columns")
    select_columns: list[str] | None = key(None, "the only columns to read; all unless given")
    row_share: float | None = key(None, "take only this share of its rows, drawn at random", above=0, most=1)
    weight: float | None = key(None, "its share of the tokens, relative to the others'", above=0)
    max_tokens: int | None = key(None, "stop reading after this many tokens", least=1)

    def __post_init__(self) -> None:
        problems = [*filter(None, (range_problem(each, getattr(self, each.name)) for each in fields(Source)))]
        problems += column_problems(self.columns)
        if not self.path:
            problems.append("a dataset needs a path")
        if problems:
            raise RecipeError(problems)


@dataclass(frozen=True, kw_only=True)
class LoadedSource(Source):
    """A dataset that a Python program has passed to `longctx.train`. Its `path` is only its name in messages."""

    rows: "datasets.Dataset | datasets.IterableDataset" = field(repr=False, compare=False)


class LoadedRows(Protocol):
    """A dataset of the `datasets` library, or a dict of them. Naming its classes would mean importing it."""

    @property
    def column_names(self) -> object: ...


_Entry: TypeAlias = str | PathLike[str] | LoadedRows | Mapping[str, object]
DatasetArgument: TypeAlias = _Entry | Sequence[_Entry]  # what `longctx.train` takes as a dataset


def column_problems(columns: dict[str, str] | None) -> Iterator[str]:
    if unknown := [role for role in columns or () if role not in COLUMNS]:
        yield f"columns goes from longctx's names to yours, and {unknown[0]!r} is none of {', '.join(COLUMNS)}"
