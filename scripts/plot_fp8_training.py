"""Plot held-out loss in FP8 beside bfloat16, from what bench_fp8_training.py prints. Each rate gets a row."""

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
    rates = sorted({run["learning_rate"] for run in runs})

    figure = Figure(figsize=(9, 3.4 * len(rates)), layout="constrained")
    rows = figure.subplots(len(rates), 2, sharey="col", squeeze=False)
    for run in runs:
        rate, seed, losses = run["learning_rate"], run["seed"], run["held_out_loss"]
        (absolute, relative), steps = rows[rates.index(rate)], list(map(int, losses))
        style, name = (".--", "FP8") if run["fp8"] else (".-", "bf16")
        absolute.plot(steps, list(losses.values()), style, color=f"C{seed}", label=f"{name}, seed {seed}")
        if run["fp8"]:
            gaps = [100 * (loss / bfloat16[rate, seed][step] - 1) for step, loss in losses.items()]
            relative.plot(steps, gaps, style, color=f"C{seed}")
    for rate, (absolute, relative) in zip(rates, rows, strict=True):
        absolute.set(ylabel=f"held-out loss, at a rate of {rate:g}")
        relative.set(ylabel="FP8 above bf16 (%)")
        relative.axhspan(-1, 1, color="0.9", zorder=0)
    for axes in rows.flat:
        axes.set(xlabel="step")
        axes.grid(alpha=0.3)
    rows[0, 0].legend(ncols=2, fontsize="small")
    figure.suptitle(f"A small Llama from scratch, on rows of {runs[0]['tokens']:,} tokens")
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
