"""Plot activation memory against length, from the JSON lines that bench_train.py prints."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

BOTH, GPU = ("gpu_activations_gib", "host_activations_gib"), ("gpu_activations_gib",)
LINES = [
    ("stock", "transformers", GPU, "s-", "tab:red"),
    ("liger", "transformers + Liger", GPU, "^-", "tab:gray"),
    ("longctx", "longctx, GPU + host", BOTH, "o-", "tab:blue"),
    ("longctx", "longctx, GPU", GPU, "o--", "tab:blue"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    runs = sorted(map(json.loads, args.results.read_text().splitlines()), key=lambda run: run["tokens"])

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for stack, label, parts, style, colour in LINES:
        own = [run for run in runs if run["stack"] == stack]
        fitted = [run for run in own if "peak_gib" in run]
        if too_long := [run["tokens"] for run in own if run.get("out_of_memory")]:
            label += f" (out of memory at {too_long[0] // 1024}K)"
        memory = [sum(run[part] for part in parts) for run in fitted]
        axes.plot([run["tokens"] for run in fitted], memory, style, color=colour, label=label)
    lengths = sorted({run["tokens"] for run in runs})
    axes.set_xticks(lengths, [f"{length // 1024}K" for length in lengths])
    axes.set(xlim=0, ylim=0, xlabel="tokens in the row", ylabel="peak activation memory (GiB)")
    axes.set_title(f"LoRA on Llama-3.1-8B's shape, {runs[0]['gpu']}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
