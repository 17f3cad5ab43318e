"""Held-out loss of a small Llama that `longctx train` trains from scratch, in FP8 and in bfloat16 for each seed.

The text is PyTorch's Python source, with each row one document. Needs a GPU. Prints JSON lines.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig

from longctx.config import Recipe
from longctx.recipe_files import save_recipe

MODEL = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 4, "num_key_value_heads": 2}
FP8_KEYS = ["fp8_attention", "fp8_linear"]
HELD_OUT_ROWS = 16


def write_rows(folder: Path, tokenizer_name: str, tokens: int, steps: int) -> int:
    """No file is in both sets. Returns the size of the vocabulary."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    files = sorted(Path(torch.__file__).parent.rglob("*.py"))
    random.Random(0).shuffle(files)
    texts = [file.read_text(encoding="utf-8") for file in files]
    batches = (tokenizer(texts[first : first + 128], verbose=False).input_ids for first in range(0, len(texts), 128))
    encoded = itertools.chain.from_iterable(batches)
    for name, rows in (("held-out", HELD_OUT_ROWS), ("train", steps)):
        text: list[int] = []
        while len(text) < rows * tokens and (ids := next(encoded, None)) is not None:
            text += ids
        documents = (text[row * tokens : (row + 1) * tokens] for row in range(min(rows, len(text) // tokens)))
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
    return len(tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--learning_rate", type=float, default=3e-4)
    parser.add_argument("--keys", nargs="+", choices=FP8_KEYS, default=FP8_KEYS, help="that an FP8 run turns on")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DATASETS_CACHE"] = f"{folder}/cache"
        vocab = write_rows(Path(folder), args.tokenizer, args.tokens, args.steps)
        sizes = {"vocab_size": vocab, "num_hidden_layers": args.layers, "max_position_embeddings": args.tokens}
        LlamaConfig(**MODEL, **sizes, rope_theta=500000.0, tie_word_embeddings=True).save_pretrained(folder)
        processes, runs = [], list(itertools.product(args.seeds, ([], args.keys)))
        for index, (seed, fp8) in enumerate(runs):
            recipe = Recipe(
                model_name_or_path=folder, random_init=True, seed=seed,
                fp8_attention="fp8_attention" in fp8, fp8_linear="fp8_linear" in fp8,
                dataset=f"{folder}/train.jsonl", eval_dataset=f"{folder}/held-out.jsonl", eval_tasks=["loss"],
                eval_steps=max(args.steps // 10, 1), max_length=args.tokens, max_steps=args.steps,
                learning_rate=args.learning_rate, lr_scheduler_type="cosine", warmup_steps=0.1, adam_beta2=0.95,
                weight_decay=0.1, save_final=False, output_dir=f"{folder}/{index}",
            )  # fmt: skip
            save_recipe(recipe, path := Path(folder, f"{index}.yaml"))
            processes.append(subprocess.Popen([sys.executable, "-m", "longctx", "train", path], stdout=sys.stderr))
        statuses = [process.wait() for process in processes]
        if any(statuses):
            sys.exit("a run failed")
        for index, (seed, fp8) in enumerate(runs):
            steps = map(json.loads, Path(folder, str(index), "metrics.jsonl").read_text().splitlines())
            losses = {step["step"]: round(step["eval_loss"], 4) for step in steps if "eval_loss" in step}
            about = {"tokens": args.tokens, "learning_rate": args.learning_rate, "seed": seed, "fp8": fp8}
            print(json.dumps(about | {"held_out_loss": losses}))


if __name__ == "__main__":
    main()
