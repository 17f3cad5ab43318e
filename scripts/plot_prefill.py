"""Plot the time of generate()'s prefill against the prompt's length, from what bench_generate.py prints."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

LINES = {
    "sdpa": ("transformers with SDPA", "s-", "tab:red"),
    "sdpa-flash": ("the same on FlashAttention-2", "^-", "tab:gray"),
    "longctx": ("longctx", "o-", "tab:blue"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    runs = list(map(json.loads, args.results.read_text().splitlines()))
    lengths = sorted({run["tokens"] for run in runs})

    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for stack in dict.fromkeys(run["stack"] for run in runs):
        label, style, colour = LINES[stack]
        points = [(run["tokens"], run["prefill_seconds"]) for run in runs if run["stack"] == stack]
        axes.plot(*zip(*points, strict=True), style, color=colour, label=label)
    axes.set(xscale="log", ylim=0, xlabel="tokens in the prompt", ylabel="prefill (s)")
    axes.minorticks_off()
    axes.set_xticks(lengths, [f"{length // 1024}K" for length in lengths])
    axes.grid(alpha=0.3)
    axes.legend()
    figure.suptitle(f"generate() on Llama-3.1-8B's shape, {runs[0]['gpu']}")
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
