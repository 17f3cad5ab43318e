"""SmolLM2-135M's loss by position up to twice its context, without and with YaRN: the plot in docs/evaluation.md."""

import argparse
import json
import tempfile
from pathlib import Path

from longctx.cli import main as longctx
from longctx.eval.plots import plot_loss_by_position

LENGTH = 16384
MODULES = ["argparse.py", "inspect.py", "tarfile.py", "typing.py"]
SETTINGS = {"as released": [], "YaRN, factor 2": ["--rope_type", "yarn"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path, help="the PNG file to write")
    plot = parser.parse_args().plot
    command = ["eval", "--model_name_or_path", "HuggingFaceTB/SmolLM2-135M", "--max_length", str(LENGTH)]
    command += ["--eval_tasks", "loss", "--eval_dataset"]
    command += [f"{{path: 'stdlib:{module}', max_tokens: {LENGTH}}}" for module in MODULES]
    curves = {}
    for label, flags in SETTINGS.items():
        with tempfile.TemporaryDirectory() as folder:
            if status := longctx([*command, *flags, "--output_dir", folder]):
                raise SystemExit(status)
            curves[label] = json.loads(Path(folder, "eval/base/results.json").read_text())["loss_by_position"]
        for half in (curves[label][:16], curves[label][16:]):
            loss = sum(one["loss"] * one["target_tokens"] for one in half) / sum(one["target_tokens"] for one in half)
            print(f"{label}, positions {half[0]['start']} to {half[-1]['end']}: loss {loss:.3f}")
    plot_loss_by_position(curves, plot)


if __name__ == "__main__":
    main()
