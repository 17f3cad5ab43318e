"""Training inside the user's own program, which keeps its process: nothing here exits, or outlasts the call."""

import contextlib
import dataclasses
import gc
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, cast

import torch

from longctx.commands.environment import rank_environment
from longctx.commands.launch import launch, needs_launching
from longctx.config import LoadedSource, Recipe, Source
from longctx.errors import UserError
from longctx.recipe_files import save_recipe
from longctx.training.result import TrainResult
from longctx.training.run_folder import UNFINISHED, read_metrics
from longctx.training.runtime.hooks import ProcessHooks, StopReason
from longctx.training.runtime.settings import resolve_recipe


def train_in_program(recipe: Recipe) -> TrainResult:
    """Run a recipe in this process or, if it asks for several and no launcher has started them, in new ones."""
    if needs_launching(recipe):
        return _train_in_new_processes(recipe)

    from longctx.training.loop import train

    recipe = resolve_recipe(recipe)
    try:
        with _ProgramHooks() as hooks, rank_environment(recipe):
            result = train(recipe, hooks)
    finally:
        gc.collect()  # the model is in reference cycles, and the next call needs its memory
        torch.cuda.empty_cache()
    _deliver(hooks.received)
    return result


class _ProgramHooks(ProcessHooks, contextlib.ExitStack):
    """Holds back the signals that would end the program, until the run has saved a checkpoint.

    A signal for which the program has a handler of its own is left to that. A second Ctrl-C is not held back.
    """

    def __init__(self) -> None:
        super().__init__()
        self.received: set[signal.Signals] = set()
        self.keeps_process_group = int(os.environ.get("WORLD_SIZE", 1)) > 1

    def on_train_begin(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in signal.Signals:
            is_unhandled = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
            if number.name in ("SIGINT", "SIGHUP", "SIGTERM", "SIGUSR1") and is_unhandled:
                self.callback(signal.signal, number, signal.signal(number, self._hold_back))

    def stop_requests(self) -> set[str]:
        return {number.name for number in self.received.copy()}

    def on_peer_failure(self, message: str) -> None:
        print(f"longctx: error: {message}", file=sys.stderr, flush=True)

    def _hold_back(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.add(signal.Signals(number))
        if number == signal.SIGINT:
            with contextlib.suppress(OSError, RuntimeError):  # the stream may be closed, or in the middle of a write
                print("Saving a checkpoint after this step. Interrupt again to stop at once.", file=sys.stderr)


def _deliver(held_back: set[signal.Signals]) -> None:
    """Let the signals take their course, now that the run is saved. SIGUSR1 only asks for the checkpoint."""
    for number in sorted(held_back, reverse=True):
        if number.name != "SIGUSR1":
            signal.raise_signal(number)


def _train_in_new_processes(recipe: Recipe) -> TrainResult:
    """Run `longctx train` under torchrun, on a copy of the recipe whose datasets are on disk."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        on_disk = {key: _on_disk(getattr(recipe, key), folder) for key in ("dataset", "eval_dataset")}
        save_recipe(dataclasses.replace(recipe, **on_disk), folder / "recipe.yaml")
        received = launch(recipe, ["train", str(folder / "recipe.yaml")], saves_on_signal=True)
    _deliver(received)
    output_dir, stop_reason = Path(recipe.output_dir).expanduser(), None
    if (output_dir / UNFINISHED).exists():
        stop_reason = cast(StopReason, next((number.name for number in received), "max_runtime"))
    return TrainResult(output_dir, read_metrics(output_dir), stop_reason)


def _on_disk(value: Any, folder: Path) -> Any:
    """Return a value of `dataset` in which each loaded dataset has been saved in the folder."""
    if isinstance(value, list):
        return [_on_disk(entry, folder) for entry in value]
    if not isinstance(value, LoadedSource):
        return value
    if not (path := folder / f"rows-{id(value.rows)}").exists():
        _save_rows(value, path)
    settings = {key.name: getattr(value, key.name) for key in dataclasses.fields(Source) if key.name != "path"}
    return Source(path=str(path), **settings)


def _save_rows(source: LoadedSource, path: Path) -> None:
    """Save a loaded dataset, so that it gives the tokens that it would give in this process."""
    from longctx.data.sources.loaded import LOADED_DATE

    rows = source.rows
    if not hasattr(rows, "save_to_disk") or rows.format["type"] == "custom":
        raise UserError(
            f"{source.path} is computed as it is read, so num_processes cannot hand it to new processes; "
            "make it a plain Dataset, or start your program with torchrun"
        )
    shown = rows if rows.format["output_all_columns"] else rows.select_columns(rows.format["columns"])
    shown.save_to_disk(str(path))
    for file in path.iterdir():  # a chat template that prints today's date gets the file's
        os.utime(file, (LOADED_DATE.timestamp(), LOADED_DATE.timestamp()))
