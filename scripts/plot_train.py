"""Plot a step's speed and its peak memory beside the peer's, from what bench_train.py prints."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

PEER = "liger"
BARS = {
    PEER: ("Liger + cuDNN, LoRA", "tab:gray"),
    "longctx": ("longctx, LoRA", "tab:blue"),
    "fp8": ("longctx, LoRA in FP8", "tab:cyan"),
    "full": ("longctx, all weights", "tab:purple"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    runs = [run for run in map(json.loads, args.results.read_text().splitlines()) if run.get("tokens_per_second")]
    runs.sort(key=lambda run: (run["tokens"], list(BARS).index(run["stack"])))
    peers = {run["tokens"]: run["tokens_per_second"] for run in runs if run["stack"] == PEER}

    figure = Figure(figsize=(9.5, 3.4), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    for run in runs:
        (name, colour), rate = BARS[run["stack"]], run["tokens_per_second"]
        row, gpu, host = f"{run['tokens'] // 1024}K: {name}", run["peak_gib"], run["host_activations_gib"]
        ratio = f" ({rate / peers[run['tokens']]:.2f}x)" if run["stack"] in ("longctx", "fp8") else ""
        speed.bar_label(speed.barh(row, rate, color=colour), [f"{rate:,}{ratio}"], padding=3)
        memory.barh(row, gpu, color=colour)
        label = f"{gpu:.0f} + {host:.0f}" if host else f"{gpu:.0f}"
        memory.bar_label(memory.barh(row, host, left=gpu, color=colour, alpha=0.35), [label], padding=3)
    speed.invert_yaxis()
    for axes, title in ((speed, "tokens/s"), (memory, "peak GiB on the GPU + on the host")):
        axes.set(xlabel=title, xlim=(0, 1.35 * axes.get_xlim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Training Llama-3.1-8B's shape on one {runs[0]['gpu']}")
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
