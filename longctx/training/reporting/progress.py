"""What a run shows while it trains: a bar in a terminal, and a line a step in a log."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from longctx.training.reporting.metrics import Metrics

STDOUT, STDERR = 1, 2


@contextlib.contextmanager
def unless_closed(descriptor: int = STDOUT) -> Iterator[None]:
    """Discard further output if the stream has closed. A hang-up takes the terminal away, and Ctrl-C ends `tee`."""
    try:
        yield
    except OSError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)


@unless_closed()
def say(line: str) -> None:
    """Print a line, unless nobody is left to read it."""
    print(line, flush=True)


@contextlib.contextmanager
def progress_display(total: int, enabled: bool) -> Iterator[Callable[[Metrics], None]]:
    """Yield the function that shows a step's metrics."""
    console = Console()
    as_bar = enabled and console.is_terminal
    bar = Progress(BarColumn(10), TextColumn("{task.description}"), console=console, disable=not as_bar)
    task = bar.add_task(f"0/{total}", total=total)
    durations: list[float] = []

    @unless_closed()
    def show(metrics: Metrics) -> None:
        durations.append(metrics["seconds"])
        recent = durations[1:][-20:] or durations  # the first step also compiles kernels
        line = _line(metrics, total, sum(recent) / len(recent))
        bar.update(task, completed=metrics["step"], description=line)
        if not as_bar:
            print(line, flush=True)
        if results := [f"{name} {metrics[name]:.4f}" for name in ("eval_loss", "needle_accuracy") if name in metrics]:
            print(f"{metrics['step']}/{total}", *results, sep="  ", flush=True)

    bar.start()
    try:
        yield show
    finally:
        if as_bar:
            with unless_closed():
                bar.stop()


def _line(metrics: Metrics, total: int, seconds_per_step: float) -> str:
    left = datetime.timedelta(seconds=round((total - metrics["step"]) * seconds_per_step))
    mfu = "n/a" if metrics["mfu"] is None else f"{metrics['mfu']:.0%}"
    return (
        f"{metrics['step']}/{total}  loss {metrics['loss']:.4f}  {metrics['tokens_per_second']:,.0f} tokens/s  "
        f"MFU {mfu}  {metrics['peak_memory_gib']:.1f} GiB  {left} left"
    )
