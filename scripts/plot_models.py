"""Plot each slice's step at 32K beside its fastest peer's, from what bench_models.py prints."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

MODELS = {
    "llama-8b": "Llama-3.1-8B (dense)",
    "gemma4-31b": "Gemma-4-31B (head dim 512)",
    "qwen3.5-9b": "Qwen3.5-9B (hybrid)",
    "qwen3-30b-a3b": "Qwen3-30B-A3B (MoE)",
    "gpt-oss-20b": "GPT-OSS-20B (MoE)",
    "qwen3.5-35b-a3b": "Qwen3.5-35B-A3B (hybrid MoE)",
}
PEERS = {"unsloth": "Unsloth", "liger": "Liger + cuDNN"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    runs = [json.loads(line) for path in args.results for line in path.read_text().splitlines()]
    runs = [run for run in runs if run["tokens"] == 32768 and not run["full"] and not run.get("document_tokens")]

    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for row, model in enumerate(MODELS):
        ours = next(run["ms"] for run in runs if (run["model"], run["stack"]) == (model, "longctx"))
        ms, peer = min((run["ms"], run["stack"]) for run in runs if run["model"] == model and run["stack"] in PEERS)
        axes.bar_label(
            axes.barh(row - 0.2, ms / ours, 0.4, color="tab:blue"), [f"longctx, {ms / ours:.2f}x"], padding=3
        )
        axes.bar_label(axes.barh(row + 0.2, 1, 0.4, color="tab:gray"), [PEERS[peer]], padding=3)
    axes.set_yticks(range(len(MODELS)), list(MODELS.values()))
    axes.invert_yaxis()
    axes.set(xlabel="speed, as a multiple of the fastest peer's", xlim=(0, 1.12 * axes.get_xlim()[1]))
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"A LoRA step at 32K tokens on a slice of each model, on one {runs[0]['gpu']}")
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
