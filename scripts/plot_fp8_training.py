"""Plot held-out loss in FP8 beside bfloat16, from what bench_fp8_training.py prints."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    runs = list(map(json.loads, args.results.read_text().splitlines()))
    bfloat16 = {(run["learning_rate"], run["seed"]): run["held_out_loss"] for run in runs if not run["fp8"]}

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    for run in runs:
        pair, losses = (run["learning_rate"], run["seed"]), run["held_out_loss"]
        steps, colour = list(map(int, losses)), f"C{list(bfloat16).index(pair)}"
        if run["learning_rate"] == runs[0]["learning_rate"]:
            style, name = (".--", "FP8") if run["fp8"] else (".-", "bf16")
            absolute.plot(steps, list(losses.values()), style, color=colour, label=f"{name}, seed {run['seed']}")
        if run["fp8"]:
            gaps = [100 * (loss / bfloat16[pair][step] - 1) for step, loss in losses.items()]
            relative.plot(steps, gaps, ".--", color=colour, label="rate {:g}, seed {}".format(*pair))
    absolute.set(ylabel=f"held-out loss, at a rate of {runs[0]['learning_rate']:g}")
    relative.set(ylabel="FP8 above bf16 (%)")
    for axes in (absolute, relative):
        axes.set(xlabel="step")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.suptitle(f"A small Llama from scratch, on rows of {runs[0]['tokens']:,} tokens")
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
