"""Fine-tune a model with TRL's `SFTTrainer`, on packed documents that are split across ranks.

    python examples/trl_sft.py [MODEL] [--dataset rows.jsonl]
    torchrun --nproc-per-node 2 examples/trl_sft.py --sequence_parallel_size 2

The defaults are small enough for a CPU: on a GPU, raise `--max_length` up to the model's context. docs/trainers.md says
what `longctx.patch_trainer` changes.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import longctx


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="a folder or a name on the Hub")
    parser.add_argument("--dataset", help="JSON lines with text or messages; default: Python's own source")
    parser.add_argument("--sequence_parallel_size", type=int, default=1, help="ranks that share a batch")
    parser.add_argument("--max_length", type=int, default=1024, help="tokens in a packed row")
    parser.add_argument("--max_steps", type=int, default=10)
    parser.add_argument("--learning_rate", type=float, default=5e-5)
    parser.add_argument("--output_dir", default="runs/trl_sft")
    return parser.parse_args()


def python_modules() -> Dataset:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
    return Dataset.from_dict({"text": [file.read_text(encoding="utf-8") for file in files]})


def main() -> None:
    args, has_gpu = parse_arguments(), torch.cuda.is_available()
    config = SFTConfig(
        args.output_dir,
        packing=True,
        max_length=args.max_length,
        per_device_train_batch_size=1,  # of a group of ranks
        max_steps=args.max_steps,
        learning_rate=args.learning_rate,
        bf16=has_gpu,
        use_cpu=not has_gpu,
        logging_steps=1,
        save_strategy="no",
    )
    rows = Dataset.from_json(args.dataset) if args.dataset else python_modules()
    trainer = SFTTrainer(args.model, config, train_dataset=rows)
    longctx.patch_trainer(trainer, sequence_parallel_size=args.sequence_parallel_size)
    trainer.train()
    trainer.save_model()  # a stock model, which loads without longctx


if __name__ == "__main__":
    main()
