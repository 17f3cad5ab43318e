"""The model card that `push_to_hub` uploads. It names only what is on the Hub: no local path, and none of the data."""

import json

from huggingface_hub import ModelCardData

from longctx.config import Recipe
from longctx.training.reporting.metrics import Metrics
from longctx.training.reporting.summary import LOSS_PLOT

# Only numbers and fixed choices. A key that holds the user's own text could hold a path or a secret.
_SETTINGS = (
    "objective", "max_length", "packing", "dtype", "optim", "learning_rate", "lr_scheduler_type", "warmup_steps",
    "warmup_ratio", "weight_decay", "max_grad_norm", "per_device_train_batch_size", "gradient_accumulation_steps",
    "seed", "lora_r", "lora_alpha", "use_rslora", "use_dora", "load_in_4bit", "rope_type", "rope_factor", "rope_theta",
    "fp8_attention", "fp8_linear",
)  # fmt: skip
_DPO_SETTINGS = ("beta", "loss_type", "loss_weights")
_RESULTS = ("loss", "eval_loss", "rewards/accuracies", "eval_rewards/accuracies", "needle_accuracy")


def model_card(recipe: Recipe, repository: str, base: str | None, datasets: list[str], metrics: list[Metrics]) -> str:
    """Return the card's text. `base` and `datasets` are names on the Hub."""
    data = ModelCardData(
        base_model=base,
        datasets=datasets or None,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["longctx", recipe.objective],
    )
    origin = f"[{base}](https://huggingface.co/{base}), fine-tuned" if base else "A language model, trained"
    tokens = sum(step["tokens"] for step in metrics)
    revision = f", revision={json.dumps(recipe.hub_revision)}" if recipe.hub_revision else ""
    lines = [
        "---", data.to_yaml(), "---", "",
        f"# {repository.rpartition('/')[2]}", "",
        f"{origin} with longctx for {len(metrics):,} steps, on {tokens:,} tokens.", "",
        "```python",
        "from transformers import AutoModelForCausalLM", "",
        f"model = AutoModelForCausalLM.from_pretrained({json.dumps(repository)}{revision})",
        "```", "",
    ]  # fmt: skip
    if recipe.lora_r:
        lines += ["Its LoRA adapter is merged into these weights. The adapter alone is in `adapter/`.", ""]
    lines += ["## Training", "", f"![The loss at each step]({LOSS_PLOT})", "", "| At the last step | |", "|---|---|"]
    lines += [f"| `{name}` | {metrics[-1][name]:.4f} |" for name in _RESULTS if name in metrics[-1]]
    settings = {name: getattr(recipe, name) for name in _SETTINGS + _DPO_SETTINGS * (recipe.objective == "dpo")}
    lines += ["", "| Setting | |", "|---|---|"]
    lines += [f"| `{name}` | {value} |" for name, value in settings.items() if value is not None and value is not False]
    return "\n".join(lines) + "\n"
