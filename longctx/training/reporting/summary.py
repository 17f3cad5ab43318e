"""What a finished run shows: a picture of its loss, and the commands that load and evaluate its model."""

import io
import shlex
import sys
from pathlib import Path

import numpy as np

from longctx import atomic, ownership
from longctx.config import LoadedSource, Recipe, as_list
from longctx.errors import UserError
from longctx.training.reporting.metrics import Metrics
from longctx.training.reporting.progress import in_notebook, say

LOSS_PLOT = "loss.png"
_AUTHOR = "longctx's plot of a run's loss"  # in the picture's metadata, by which a later run knows it for ours
_ROWS, _COLUMNS = 8, 60


def show_summary(recipe: Recipe, folder: Path, metrics: list[Metrics], plot: bytes, checkpoint: Path | None) -> None:
    """Show and save the loss, and say what to do next. `checkpoint` is the newest, if there is one."""
    if in_notebook():
        from IPython.display import display

        display({"image/png": plot, "text/plain": "\n".join(loss_chart(metrics))}, raw=True)
    else:
        say("\n".join(["", *loss_chart(metrics), ""]))
    try:
        _save_plot(plot, folder / LOSS_PLOT)
        say(f"The loss is plotted in {folder / LOSS_PLOT}")
    except UserError as error:  # the run itself has succeeded
        print(f"longctx: the loss is not plotted: {error}", file=sys.stderr)
    for line in _next_steps(recipe, folder, checkpoint):
        say(line)


def loss_chart(metrics: list[Metrics]) -> list[str]:
    """Return the lines of a chart of the loss, in ASCII so that any log can hold it. A column is its steps' mean."""
    losses = np.array([step["loss"] for step in metrics])
    means = np.array([part.mean() for part in np.array_split(losses, min(len(losses), _COLUMNS))])
    low, high = means.min(), means.max()
    rows = _ROWS if high > low else 1
    levels = np.rint((means - low) / (high - low or 1) * (rows - 1))
    spacing = _COLUMNS // len(means)
    labels = {0: f"{low:.4f}", rows - 1: f"{high:.4f}"}
    lines = [
        f"{labels.get(row, ''):>9} |" + "".join(("*" if level == row else " ").center(spacing) for level in levels)
        for row in reversed(range(rows))
    ]
    axis = f"{'':>9} +{f' loss in steps 1 to {len(losses):,} ':-^{spacing * len(means)}}"
    return [*(line.rstrip() for line in lines), axis]


def plot_loss(metrics: list[Metrics]) -> bytes:
    """Return a PNG of the training loss, and of the held-out loss where it was measured."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(7, 4))
    axes = figure.subplots(gridspec_kw={"bottom": 0.13, "top": 0.96, "right": 0.97})
    for name, label in (("loss", "training"), ("eval_loss", "held out")):
        if curve := {step["step"]: step[name] for step in metrics if name in step}:
            axes.plot(list(curve), list(curve.values()), marker="." if len(curve) < 100 else "", label=label)
    axes.set(xlabel="step", ylabel="loss")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(png := io.BytesIO(), format="png", metadata={"Author": _AUTHOR})
    return png.getvalue()


def _save_plot(plot: bytes, path: Path) -> None:
    if path.exists() or path.is_symlink():
        with atomic.naming(path):
            if not ownership.is_plain_file(path) or _AUTHOR.encode() not in path.read_bytes():
                raise UserError(f"{path} is not longctx's, and stays as it is")
    atomic.write(path, plot)


def _next_steps(recipe: Recipe, folder: Path, checkpoint: Path | None) -> list[str]:
    if recipe.save_final and not (folder / "final").is_dir():  # an adapter that cannot be merged
        return ["To load the model:", f"  model = longctx.load_adapter({str(folder / 'adapter')!r})"]
    if not recipe.save_final:
        export = ["longctx", "export", str(checkpoint), "--output_dir", str(folder)]
        return ["To write the newest checkpoint's model:", f"  {shlex.join(export)}"] if checkpoint else []
    held_out = as_list(recipe.dataset if recipe.test_split_size else recipe.eval_dataset)
    purpose = (
        "To evaluate it:" if held_out else "To evaluate its retrieval (add --eval_dataset FILE for a held-out loss):"
    )
    evaluate = shlex.join(["longctx", "eval", str(folder / ownership.RECIPE)])
    if any(isinstance(entry, LoadedSource) for entry in held_out):  # which no command can name
        evaluate += " --eval_dataset FILE"
    options = ", trust_remote_code=True" if recipe.trust_remote_code else ""
    return [
        "To load the model:",
        f"  model = transformers.AutoModelForCausalLM.from_pretrained({str(folder / 'final')!r}{options})",
        purpose,
        f"  {evaluate}",
    ]
