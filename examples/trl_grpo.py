"""Tune a LoRA adapter on rewards with TRL's `GRPOTrainer`. A prompt is trained once for all its completions.

    python examples/trl_grpo.py [MODEL] [--dataset rows.jsonl]
    torchrun --nproc-per-node 2 examples/trl_grpo.py --sequence_parallel_size 2

The default rows are short enough for a CPU. docs/trainers.md says what `longctx.patch_trainer` changes.
"""

import argparse
import difflib
import sysconfig
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import longctx


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="a folder or a name on the Hub")
    parser.add_argument("--dataset", help="JSON lines with prompt and answer, as text; default: naming Python modules")
    parser.add_argument("--sequence_parallel_size", type=int, default=1, help="ranks that share a batch")
    parser.add_argument("--max_completion_length", type=int, default=8)
    parser.add_argument("--max_steps", type=int, default=10)
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    parser.add_argument("--output_dir", default="runs/trl_grpo")
    return parser.parse_args()


def naming_modules() -> Dataset:
    """Return rows that show the start of a module, and ask for its name."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    prompts = [f"{file.read_text(encoding='utf-8')[:1000]}\n\nThis module is named" for file in files]
    return Dataset.from_dict({"prompt": prompts, "answer": [f" {file.stem}." for file in files]})


def similarity(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """Return each completion's reward, from 0 to 1. TRL passes the dataset's other columns by name."""
    return [difflib.SequenceMatcher(None, *pair).ratio() for pair in zip(completions, answer, strict=True)]


def main() -> None:
    args, has_gpu = parse_arguments(), torch.cuda.is_available()
    config = GRPOConfig(
        args.output_dir,
        num_generations=4,
        per_device_train_batch_size=4,  # so a micro-batch holds all the completions of one prompt, and shares it
        max_completion_length=args.max_completion_length,
        max_steps=args.max_steps,
        learning_rate=args.learning_rate,
        bf16=has_gpu,
        use_cpu=not has_gpu,
        logging_steps=1,
        save_strategy="no",
    )
    rows = Dataset.from_json(args.dataset) if args.dataset else naming_modules()
    lora = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = GRPOTrainer(args.model, similarity, config, train_dataset=rows, peft_config=lora)
    longctx.patch_trainer(trainer, sequence_parallel_size=args.sequence_parallel_size)
    trainer.train()
    trainer.save_model()  # the adapter


if __name__ == "__main__":
    main()
