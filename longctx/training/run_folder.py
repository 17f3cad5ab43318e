"""A run's folder. Whatever the flags say, only what longctx wrote in it is ever deleted, renamed or overwritten."""

import contextlib
import json
import os
import re
from collections.abc import Container, Iterable
from pathlib import Path

import filelock

from longctx import atomic, ownership
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.ownership import METRICS, RECIPE
from longctx.recipe_files import save_recipe
from longctx.training.reporting.metrics import Metrics

UNFINISHED = "UNFINISHED"
# Part of the stored format: the file is recognised as ours by this text, so it cannot be reworded.
_UNFINISHED_NOTE = b"This run has not reached its last step. Run the same command again to go on.\n"
_LOCK = ".lock"
_EXPORTS = ("final", "adapter")


class RunFolder(contextlib.ExitStack):
    """The folder that `output_dir` names. It is checked at once, but not changed until a step has succeeded."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._recipe, self.path = recipe, writable_output_dir(recipe)
        self._lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        self._check_files()
        self._results_at_start = results = self._earlier_results()
        only_final_is_missing = (
            recipe.save_final and "final" not in results and self.checkpoints() and METRICS in results
        )
        if results and not (self.is_unfinished or only_final_is_missing or recipe.overwrite_output_dir):
            raise UserError(
                f"output_dir {self.path} already holds a finished run ({results[0]}); "
                "choose another, or replace it with --overwrite_output_dir"
            )
        if results and os.environ.get("RANK", "0") == "0":
            self.lock()

    @property
    def is_unfinished(self) -> bool:
        return (self.path / UNFINISHED).exists()

    def check_exports(self, has_adapter: bool, trackers: Iterable[str]) -> None:
        """Refuse a run whose model or trackers would have no place. It reads an earlier model, so one rank calls it."""
        if self._recipe.save_final:
            for name in _EXPORTS if has_adapter else ("final",):
                atomic.check_replaceable(self.path / name)
        for name in trackers:
            atomic.check_writable(self.path / name)

    def check_steps(self, steps: range, evaluated: Container[int]) -> None:
        """Refuse a run if the name of a checkpoint or an evaluation is taken. A signal can have any step saved."""
        for step, folder in _numbered(self.path, "checkpoint").items():
            if step in steps:
                atomic.check_replaceable(folder)
        for step, folder in _numbered(self.path / "eval", "step").items():
            if step in steps and step in evaluated:
                atomic.check_replaceable(folder)

    def lock(self) -> None:
        """Lock the folder for this process, and make sure that it is still as it was found."""
        self._check_files()
        with atomic.naming(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self.enter_context(self._lock)
            except filelock.Timeout:
                raise UserError(f"another process is training in output_dir {self.path}") from None
        if self._earlier_results() != self._results_at_start:
            raise UserError(f"another process has trained in output_dir {self.path} since this one started")

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def checkpoints(self) -> dict[int, Path]:
        return list_checkpoints(self.path)

    def begin(self, resumed_step: int, metrics: bytes) -> None:
        """Mark the run as unfinished, at `resumed_step`, with `metrics` as its log so far."""
        atomic.write(self.path / UNFINISHED, _UNFINISHED_NOTE)
        atomic.remove_leftovers(self.path)
        for folder in (self.path / name for name in _EXPORTS):
            # A model without a record is recognised by the recipe beside it, which is about to be replaced.
            if not (folder / ownership.RECORD).exists() and (files := ownership.written_files(folder)):
                atomic.write(folder / ownership.RECORD, ownership.record_of(folder, files))
        for step, folder in _numbered(self.path / "eval", "step").items():
            if step > resumed_step:
                atomic.remove(folder)
        save_recipe(self._recipe, self.path / RECIPE)
        atomic.write(self.path / METRICS, metrics)

    def log(self, metrics: Metrics) -> None:
        """Append a step's metrics to metrics.jsonl."""
        with atomic.naming(self.path / METRICS), (self.path / METRICS).open("a", encoding="utf-8") as lines:
            lines.write(json.dumps(metrics) + "\n")

    def finish(self) -> None:
        """Remove the results of a run that this one has overwritten, and mark this one as finished."""
        exports = [self.path / name for name in _EXPORTS]
        base = Path(self._recipe.model_name_or_path).expanduser().resolve()
        if not self._recipe.save_final and base not in map(Path.resolve, exports):
            for stale in exports:
                atomic.remove(stale)
        atomic.remove(self.path / "eval" / "final")
        (self.path / UNFINISHED).unlink()

    def _check_files(self) -> None:
        """Refuse a folder in which somebody else's file has a name that every run writes."""
        is_ours = {
            METRICS: ownership.is_metrics_log,
            RECIPE: ownership.read_resolved_recipe,
            UNFINISHED: lambda path: ownership.is_plain_file(path) and path.read_bytes() == _UNFINISHED_NOTE,
            _LOCK: lambda path: ownership.is_plain_file(path) and not path.stat().st_size,  # locking would empty it
        }
        for name, test in is_ours.items():
            if os.path.lexists(self.path / name) and not test(self.path / name):
                raise atomic.not_ours(self.path / name)

    def _earlier_results(self) -> list[str]:
        """Return the names of an earlier run's results."""
        exports = [self.path / name for name in _EXPORTS]
        results = [
            folder for folder in exports if (folder / ownership.RECORD).exists() or ownership.written_files(folder)
        ]
        if (self.path / METRICS).exists():
            results.append(self.path / METRICS)
        return [path.name for path in (*results, *self.checkpoints().values())]


def writable_output_dir(recipe: Recipe) -> Path:
    """Return `output_dir`, with any folder put back that a kill caught while it was being replaced."""
    folder = Path(recipe.output_dir).expanduser()
    atomic.check_writable(folder)
    atomic.recover(folder)
    return folder


def read_metrics(run: Path) -> list[Metrics]:
    return [json.loads(line) for line in (run / METRICS).read_bytes().splitlines()]


def list_checkpoints(run: Path) -> dict[int, Path]:
    """Return longctx's checkpoints in a run's folder, whole or damaged, by step and the newest first."""
    return {step: folder for step, folder in _numbered(run, "checkpoint").items() if ownership.written_files(folder)}


def _numbered(parent: Path, prefix: str) -> dict[int, Path]:
    """Return whatever is named `PREFIX-N`, by N and the largest first."""
    matches = ((re.fullmatch(rf"{prefix}-([1-9][0-9]*)", path.name), path) for path in parent.glob(f"{prefix}-*"))
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))
