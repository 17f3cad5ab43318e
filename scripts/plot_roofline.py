"""Plot bytes moved against length, and a roofline, from the JSON lines that bench_roofline.py prints."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PEAK_FLOPS, PEAK_BYTES = 989e12, 3.35e12  # an H100 SXM's datasheet: dense bfloat16, and memory
COLOURS = {"standard": "tab:red", "longctx": "tab:blue"}
JOB_ROWS = 128

Run = dict[str, np.ndarray]


def predicted_bytes(name: str, run: Run) -> np.ndarray:
    """Return the bytes in theory: standard attention writes and reads scores and weights; our jobs read K and V."""
    pairs, qkv_and_out = run["heads"] * run["tokens"] ** 2, 4 * run["heads"] * run["tokens"] * run["dim"]
    return 2 * (qkv_and_out + (4 * pairs if name == "standard" else 2 * pairs * run["dim"] / JOB_ROWS))


def plot_bytes(axes: Axes, runs: dict[str, Run]) -> None:
    for name, run in runs.items():
        theory = "Θ(N²)" if name == "standard" else "Θ(N²d²/M)"
        axes.loglog(run["tokens"], predicted_bytes(name, run), ":", color=COLOURS[name], label=f"{name}: {theory}")
        axes.loglog(run["tokens"], run["memory_bytes"], "o-", color=COLOURS[name], label=f"{name}: memory")
    ours = runs["longctx"]
    axes.loglog(ours["tokens"], ours["chip_bytes"], "s", color=COLOURS["longctx"], mfc="none", label="longctx: L2")
    axes.set_xticks(ours["tokens"], [f"{tokens / 1024:.0f}K" for tokens in ours["tokens"]])
    axes.minorticks_off()
    axes.set(xlabel="tokens, N", ylabel="bytes moved", title="Traffic of one forward")


def plot_roofline(axes: Axes, runs: dict[str, Run]) -> None:
    intensity = np.array([30, PEAK_FLOPS / PEAK_BYTES, 3e4])
    axes.loglog(intensity, np.minimum(PEAK_FLOPS, intensity * PEAK_BYTES) / 1e12, color="black", label="H100")
    for name, run in runs.items():
        flops = 4 * run["heads"] * run["dim"] * run["tokens"] ** 2
        x, y = flops / run["memory_bytes"], flops / run["nanoseconds"] / 1e3
        axes.loglog(x, y, "o-", color=COLOURS[name], label=name)
        for end in (0, -1):
            label = f"{run['tokens'][end] / 1024:.0f}K"
            axes.annotate(label, (x[end], y[end]), xytext=(4, -11), textcoords="offset points", color=COLOURS[name])
    axes.set_yticks([100, 200, 400, 800], ["100", "200", "400", "800"])
    axes.minorticks_off()
    axes.set(xlabel="FLOP for each byte of memory traffic", ylabel="TFLOP/s", title="Roofline")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.results.read_text().splitlines()]
    fields = rows[0].keys() - {"attention"}
    runs = {
        name: {field: np.array([row[field] for row in rows if row["attention"] == name], float) for field in fields}
        for name in COLOURS
    }
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for plot, axes in zip((plot_bytes, plot_roofline), figure.subplots(1, 2), strict=True):
        plot(axes, runs)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(args.image, dpi=100)


if __name__ == "__main__":
    main()
