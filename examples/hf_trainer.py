"""Fine-tune a model on packed documents with transformers' `Trainer`.

    python examples/hf_trainer.py [MODEL] [--files a.txt b.txt ...]
    torchrun --nproc-per-node 2 examples/hf_trainer.py --sequence_parallel_size 2

Each file is one document, truncated to `--max_length` tokens. The defaults are small enough for a CPU: on a GPU, raise
`--max_length` up to the model's context. docs/trainers.md says what `longctx.patch_trainer` changes.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening, Trainer, TrainingArguments

import longctx


def parse_arguments() -> argparse.Namespace:
    standard_library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="a folder or a name on the Hub")
    parser.add_argument("--files", nargs="+", type=Path, default=standard_library, help="default: Python's own source")
    parser.add_argument("--sequence_parallel_size", type=int, default=1, help="ranks that share a batch")
    parser.add_argument("--max_length", type=int, default=256, help="tokens in a document")
    parser.add_argument("--max_steps", type=int, default=10)
    parser.add_argument("--learning_rate", type=float, default=5e-5)
    parser.add_argument("--output_dir", default="runs/hf_trainer")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = [file.read_text(encoding="utf-8-sig") for file in args.files]
    documents = tokenizer(texts, truncation=True, max_length=args.max_length).input_ids

    # The weights stay in float32, so that small updates add up. `bf16` below sets the precision of the arithmetic.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    has_gpu = torch.cuda.is_available()
    trainer = Trainer(
        model,
        TrainingArguments(
            args.output_dir,
            max_steps=args.max_steps,
            learning_rate=args.learning_rate,
            lr_scheduler_type="constant",
            per_device_train_batch_size=4,
            bf16=has_gpu,
            use_cpu=not has_gpu,
            logging_steps=1,
            save_strategy="no",
        ),
        train_dataset=[{"input_ids": document} for document in documents],
        # Packs a batch's documents into one row, and restarts `position_ids` at each. longctx keeps them apart by that.
        data_collator=DataCollatorWithFlattening(),
        processing_class=tokenizer,
    )
    longctx.patch_trainer(trainer, sequence_parallel_size=args.sequence_parallel_size)
    trainer.train()
    trainer.save_model()  # a stock model, which loads without longctx


if __name__ == "__main__":
    main()
