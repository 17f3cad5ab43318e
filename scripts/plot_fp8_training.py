"""Plot held-out loss with both FP8 keys beside bfloat16, from what bench_fp8_training.py prints. A rate gets a row."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    runs = list(map(json.loads, args.results.read_text().splitlines()))
    curves = {(run["learning_rate"], run["seed"], *run["fp8"]): run["held_out_loss"] for run in runs}
    rates = sorted({run["learning_rate"] for run in runs})

    figure = Figure(figsize=(9, 3.4 * len(rates)), layout="constrained")
    rows = figure.subplots(len(rates), 2, sharey="col", squeeze=False)
    for rate, (absolute, relative) in zip(rates, rows, strict=True):
        seeds = sorted({run["seed"] for run in runs if run["learning_rate"] == rate})
        steps = list(map(int, curves[rate, seeds[0]]))
        bfloat16, fp8 = (
            np.array([[curves[(rate, seed, *keys)][str(step)] for seed in seeds] for step in steps])
            for keys in ((), ("fp8_attention", "fp8_linear"))
        )
        for name, losses, style in (("bf16", bfloat16, "C0-"), ("FP8", fp8, "C1--")):
            absolute.plot(steps, losses, style, linewidth=0.8)[0].set_label(f"{name}, {len(seeds)} seeds")
        gaps = 100 * (fp8 / bfloat16 - 1)
        relative.plot(steps, gaps, "C1-", linewidth=0.6)[0].set_label("a seed")
        relative.plot(steps, gaps.mean(1), "k.-", label="the mean")
        relative.axhspan(-1, 1, color="0.9", zorder=0)
        absolute.set(ylabel=f"held-out loss, at a rate of {rate:g}")
        relative.set(ylabel="FP8 above bf16 (%)")
    for axes in rows.flat:
        axes.set(xlabel="step")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.suptitle(f"A small Llama from scratch, on rows of {runs[0]['tokens']:,} tokens")
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
