"""Plot held-out loss in FP8 beside two bfloat16 seeds, from what bench_fp8_training.py prints."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

REFERENCE = "bfloat16"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    runs = list(map(json.loads, args.results.read_text().splitlines()))
    reference = next(run["held_out_loss"] for run in runs if run["run"] == REFERENCE)

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    for run in runs:
        losses = run["held_out_loss"]
        steps = list(map(int, losses))
        absolute.plot(steps, list(losses.values()), ".-", label=run["run"])
        relative.plot(steps, [100 * (loss / reference[step] - 1) for step, loss in losses.items()], ".-")
    for axes, title in ((absolute, "held-out loss"), (relative, f"above {REFERENCE} (%)")):
        axes.set(xlabel="step", ylabel=title)
        axes.grid(alpha=0.3)
    absolute.legend()
    figure.suptitle(f"A small Llama from scratch, on rows of {runs[0]['tokens']:,} tokens")
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
