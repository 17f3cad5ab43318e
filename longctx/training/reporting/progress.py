"""What a run shows while it trains: a bar in a terminal or a notebook, and a line a step in a log."""

import contextlib
import datetime
import html
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from longctx.training.reporting.metrics import Metrics

STDOUT, STDERR = 1, 2
_DPO_METRICS = {"rewards/accuracies": "accuracy", "rewards/margins": "margin"}
_EVAL_METRICS = ("eval_loss", "eval_rewards/accuracies", "needle_accuracy")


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


def in_notebook() -> bool:
    return Console().is_jupyter


@contextlib.contextmanager
def progress_display(total: int, enabled: bool) -> Iterator[Callable[[Metrics], None]]:
    """Yield the function that shows a step's metrics."""
    durations: list[float] = []
    with contextlib.ExitStack() as stack:
        update = _log_line
        if enabled and in_notebook():
            update = _notebook_bar(total)
        elif enabled and Console().is_terminal:
            update = stack.enter_context(_terminal_bar(total))

        @unless_closed()
        def show(metrics: Metrics) -> None:
            durations.append(metrics["seconds"])
            recent = durations[1:][-20:] or durations  # the first step also compiles kernels
            update(metrics["step"], _line(metrics, total, sum(recent) / len(recent)))
            if results := [f"{name} {metrics[name]:.4f}" for name in _EVAL_METRICS if name in metrics]:
                print(f"{metrics['step']}/{total}", *results, sep="  ", flush=True)

        yield show


def _log_line(_step: int, line: str, /) -> None:
    print(line, flush=True)


@contextlib.contextmanager
def _terminal_bar(total: int) -> Iterator[Callable[[int, str], None]]:
    bar = Progress(BarColumn(10), TextColumn("{task.description}"), console=Console())
    task = bar.add_task(f"0/{total}", total=total)
    bar.start()
    try:
        yield lambda step, line: bar.update(task, completed=step, description=line)
    finally:
        with unless_closed():
            bar.stop()


def _notebook_bar(total: int) -> Callable[[int, str], None]:
    """Return what updates one output in place. rich's bar would need ipywidgets, which many notebooks lack."""
    from IPython.display import display

    def output(step: int, line: str) -> dict[str, str]:
        bar = f'<progress value="{step}" max="{total}"></progress>'
        return {"text/plain": line, "text/html": f'{bar} <span style="white-space: pre">{html.escape(line)}</span>'}

    handle = display(output(0, f"0/{total}"), raw=True, display_id=True)
    return lambda step, line: handle.update(output(step, line), raw=True)


def _line(metrics: Metrics, total: int, seconds_per_step: float) -> str:
    left = datetime.timedelta(seconds=round((total - metrics["step"]) * seconds_per_step))
    mfu = "n/a" if metrics["mfu"] is None else f"{metrics['mfu']:.0%}"
    rewards = "".join(f"  {label} {metrics[name]:.3f}" for name, label in _DPO_METRICS.items() if name in metrics)
    return (
        f"{metrics['step']}/{total}  loss {metrics['loss']:.4f}{rewards}  "
        f"{metrics['tokens_per_second']:,.0f} tokens/s  MFU {mfu}  {metrics['peak_memory_gib']:.1f} GiB  {left} left"
    )
