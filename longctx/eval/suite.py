"""The evaluations that a recipe asks for, and the folder that each round of them writes."""

import json
from pathlib import Path
from typing import Any

from longctx import atomic
from longctx.config import Recipe
from longctx.data.documents import Encoder
from longctx.data.mix import Mix
from longctx.data.sources import Found
from longctx.data.steps import Steps
from longctx.errors import UserError
from longctx.eval.loss import held_out_loss
from longctx.eval.needles import Needles
from longctx.eval.scorer import Generate, Scorer

FORMAT_VERSION = 1


class EvalSuite:
    """A recipe's evaluations, with their data. Making it reads that data, and refuses tasks that cannot run."""

    def __init__(self, recipe: Recipe, held_out: list[Found], encoder: Encoder) -> None:
        self._recipe = recipe
        tokenizer = encoder.tokenizer
        can_hide_needles = tokenizer is not None and tokenizer.is_fast
        tasks = recipe.eval_tasks or ["loss"] * bool(held_out) + ["needles"] * can_hide_needles
        if "needles" in tasks and not can_hide_needles:
            raise UserError("needle retrieval needs a model with a tokenizer.json")
        needles = Needles(tokenizer, recipe) if tokenizer and "needles" in tasks else None
        self._needles = needles if needles and needles.cells else None
        if not held_out and ("loss" in tasks or self._needles is None):
            raise UserError("eval_dataset is not set; give it in the recipe or as --eval_dataset")
        self.mix = Mix.read_held_out(held_out, encoder, recipe) if "loss" in tasks else None

    def run(self, scorer: Scorer, generate: Generate | None = None) -> dict[str, Any]:
        """Return the results as JSON. All ranks call it. Without `generate`, needles are scored by forward passes."""
        results: dict[str, Any] = {}
        if self.mix is not None:
            steps = Steps.once_through(self.mix, self._recipe, scorer.data_rank, scorer.data_size)
            results = scorer.preferences(steps) if self._recipe.objective == "dpo" else held_out_loss(scorer, steps)
        return results | ({"needles": self._needles.accuracies(scorer, generate)} if self._needles else {})


def summary_metrics(results: dict[str, Any]) -> dict[str, float]:
    """Return the figures of an evaluation that go into a step's metrics."""
    metrics = {f"eval_{name}": results[name] for name in results if name.startswith(("rewards/", "logps/"))}
    metrics = ({"eval_loss": results["loss"]} if "loss" in results else {}) | metrics
    if cells := results.get("needles"):
        metrics["needle_accuracy"] = sum(cell["accuracy"] for cell in cells) / len(cells)
    return metrics


def write_results(results: dict[str, Any], folder: Path) -> None:
    """Write results.json and its plots, in place of any earlier ones in `folder`."""
    from longctx.eval import plots  # matplotlib is slow to import

    with atomic.replacing(folder) as partial:
        text = json.dumps({"format_version": FORMAT_VERSION, **results}, indent=1)
        (partial / "results.json").write_text(text + "\n", encoding="utf-8")
        if "loss_by_position" in results:
            plots.plot_loss_by_position({folder.name: results["loss_by_position"]}, partial / "loss_by_position.png")
        if "needles" in results:
            plots.plot_needles(results["needles"], partial / "needles.png")
