"""Show that DPO teaches SmolLM2-135M-Instruct a preference that it starts out against, on pairs that it never sees.

The pairs are generated. The chosen answer spells its number out, and the rejected one gives the same number in digits.
It takes about three minutes on one CPU core.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from longctx.cli import main as longctx

NUMBERS = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
    "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty",
)  # fmt: skip
QUESTIONS = (
    ("What is {a} plus {b}?", "It is {sum}."),
    ("Add {a} and {b}.", "That makes {sum}."),
    ("I have {a} pens and buy {b}. How many now?", "You have {sum} pens."),
    ("{a} birds join {b} others. How many are there?", "There are {sum} birds."),
)
RECIPE = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "objective": "dpo",
    "dtype": "float32",
    "max_length": 384,
    "lora_r": 8,
    "learning_rate": 5e-4,
    "lr_scheduler_type": "constant",
    "test_split_size": 64,
    "eval_tasks": "loss",
    "save_final": False,
}


def pairs(count: int) -> list[dict[str, object]]:
    """Return pairs, no two of which have the same question."""
    cases = [(a, b, wording) for a in range(2, 11) for b in range(2, 11) for wording in QUESTIONS]
    return [
        {
            "system": "Be brief.",
            "instruction": question.format(a=a, b=b),
            "chosen": answer.format(sum=NUMBERS[a + b]),
            "rejected": answer.format(sum=a + b),
        }
        for a, b, (question, answer) in random.Random(0).sample(cases, count)
    ]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        data, run = Path(name, "pairs.jsonl"), Path(name, "run")
        data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs(160)))
        flags = [f"--{key}={value}" for key, value in (RECIPE | {"dataset": data, "output_dir": run}).items()]
        for command in ("eval", "train"):
            if status := longctx([command, *flags]):
                raise SystemExit(status)
        before, after = (
            json.loads(next(run.glob(f"eval/{folder}/results.json")).read_bytes()) for folder in ("base", "step-*")
        )
    print(f"\n{after['pairs']} held-out pairs    before    after")
    for metric in ("rewards/accuracies", "logps/accuracies", "rewards/margins", "loss"):
        print(f"{metric:20}{before[metric]:8.3f} {after[metric]:8.3f}")


if __name__ == "__main__":
    main()
