"""Held-out loss of a small Llama that `longctx train` trains from scratch, in FP8 and in bfloat16 for each seed.

The text is PyTorch's Python source, with each row one document. Needs a GPU. Prints JSON lines.
"""

import argparse
import functools
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, LlamaConfig

from longctx.config import Recipe
from longctx.recipe_files import save_recipe

MODEL = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 4, "num_key_value_heads": 2}
FP8_KEYS = ["fp8_attention", "fp8_linear"]
HELD_OUT_ROWS = 16
RUNS_AT_ONCE = 8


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


def train(folder: str, args: argparse.Namespace, run: tuple[int, list[str]]) -> dict[str, Any]:
    seed, fp8 = run
    output = Path(tempfile.mkdtemp(dir=folder))
    recipe = Recipe(
        model_name_or_path=folder, random_init=True, seed=seed,
        fp8_attention="fp8_attention" in fp8, fp8_linear="fp8_linear" in fp8,
        dataset=f"{folder}/train.jsonl", eval_dataset=f"{folder}/held-out.jsonl", eval_tasks=["loss"],
        eval_steps=max(args.steps // 10, 1), max_length=args.tokens, max_steps=args.steps,
        learning_rate=args.learning_rate, lr_scheduler_type="cosine", warmup_steps=0.1, adam_beta2=0.95,
        weight_decay=0.1, save_final=False, output_dir=str(output),
    )  # fmt: skip
    save_recipe(recipe, path := output.with_suffix(".yaml"))
    subprocess.run([sys.executable, "-m", "longctx", "train", path], stdout=sys.stderr, check=True)
    steps = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    losses = {step["step"]: round(step["eval_loss"], 4) for step in steps if "eval_loss" in step}
    about = {"tokens": args.tokens, "learning_rate": args.learning_rate, "seed": seed, "fp8": fp8}
    return about | {"held_out_loss": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--learning_rate", type=float, default=3e-4)
    parser.add_argument("--each_key", action="store_true", help="also run each FP8 key alone")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    alone = [[key] for key in FP8_KEYS if args.each_key]
    runs = itertools.product(args.seeds, [[], FP8_KEYS, *alone])

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(RUNS_AT_ONCE) as pool:
        os.environ["HF_DATASETS_CACHE"] = f"{folder}/cache"
        vocab = write_rows(Path(folder), args.tokenizer, args.tokens, args.steps)
        sizes = {"vocab_size": vocab, "num_hidden_layers": args.layers, "max_position_embeddings": args.tokens}
        LlamaConfig(**MODEL, **sizes, rope_theta=500000.0, tie_word_embeddings=True).save_pretrained(folder)
        for result in pool.map(functools.partial(train, folder, args), runs):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
