"""Plots of an evaluation's results."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot_loss_by_position(curves: dict[str, list[dict[str, Any]]], path: Path) -> None:
    """Save a plot with one labelled curve for each `loss_by_position`."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, bins in curves.items():
        middles = [(one["start"] + one["end"]) / 2 for one in bins]
        axes.plot(middles, [one["loss"] for one in bins], marker=".", label=label)
    axes.set(xlabel="position in the document", ylabel="loss")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def plot_needles(cells: list[dict[str, Any]], path: Path) -> None:
    """Save a heat map of accuracy by length and depth, for each number of keys."""
    counts, depths = (sorted({cell[name] for cell in cells}) for name in ("keys", "depth"))
    figure = Figure(figsize=(1 + 4 * len(counts), 4), layout="constrained")
    panels = figure.subplots(1, len(counts), squeeze=False)[0]
    for axes, keys in zip(panels, counts, strict=True):
        found = {(cell["depth"], cell["length"]): cell["accuracy"] for cell in cells if cell["keys"] == keys}
        lengths = sorted({length for _, length in found})
        grid = [[found[depth, length] for length in lengths] for depth in depths]
        image = axes.imshow(grid, vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
        axes.set(title=f"{keys} key{'s' * (keys > 1)}", xlabel="tokens", ylabel="depth")
    figure.colorbar(image, ax=panels, label="share found")
    figure.savefig(path, dpi=120)
