"""What a run shows while it goes: a bar in a terminal, and a line a step in a log."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn


@contextlib.contextmanager
def progress_display(total: int, enabled: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    console = Console()
    as_bar = enabled and console.is_terminal
    with Progress(BarColumn(10), TextColumn("{task.description}"), console=console, disable=not as_bar) as bar:
        task = bar.add_task(f"0/{total}", total=total)
        durations: list[float] = []

        def show(metrics: dict[str, Any]) -> None:
            durations.append(metrics["seconds"])
            recent = durations[1:][-20:] or durations  # the first step also compiles kernels
            line = _line(metrics, total, sum(recent) / len(recent))
            bar.update(task, completed=metrics["step"], description=line)
            if not as_bar:
                print(line, flush=True)
            if results := [
                f"{name} {metrics[name]:.4f}" for name in ("eval_loss", "needle_accuracy") if name in metrics
            ]:
                print(f"{metrics['step']}/{total}", *results, sep="  ", flush=True)

        yield show


def _line(metrics: dict[str, Any], total: int, seconds_per_step: float) -> str:
    left = datetime.timedelta(seconds=round((total - metrics["step"]) * seconds_per_step))
    mfu = "n/a" if metrics["mfu"] is None else f"{metrics['mfu']:.0%}"
    return (
        f"{metrics['step']}/{total}  loss {metrics['loss']:.4f}  {metrics['tokens_per_second']:,.0f} tokens/s  "
        f"MFU {mfu}  {metrics['peak_memory_gib']:.1f} GiB  {left} left"
    )
