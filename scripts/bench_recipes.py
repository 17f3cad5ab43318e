"""`longctx train` with LoRA on a whole model's shape, with random weights. Needs a GPU. Prints one JSON line.

  packed  Python's standard library, one document for each file, packed into rows
  dpo     one pair in each row: a prompt and two answers, cut from the same text
  sft     one document in each row, with as many tokens as such a pair has distinct ones

The first step also compiles and pins the host's memory, so speed is that of the later ones.
"""

import argparse
import contextlib
import io
import json
import os
import re
import statistics
import tempfile
from typing import Any

import torch
from bench_models import SLICES
from bench_train import real_tokens
from datasets import Dataset
from transformers import AutoConfig, AutoTokenizer

import longctx


def whole_config(name: str) -> Any:
    if name == "qwen4":
        return AutoConfig.for_model("qwen4_text", max_position_embeddings=2**18)
    shape = SLICES[name]
    sizes = {"num_hidden_layers": shape.whole_layers, "vocab_size": shape.whole_vocabulary}
    return AutoConfig.for_model(shape.model_type, max_position_embeddings=2**18, **sizes, **shape.config)


def data_keys(args: argparse.Namespace) -> dict[str, Any]:
    """Return the recipe's keys for the case's data."""
    if args.case == "packed":
        return {"dataset": "stdlib:*.py", "max_length": args.tokens}
    prompt, answer = args.prompt_tokens, args.answer_tokens
    length = prompt + 2 * answer
    text = real_tokens(args.tokenizer, args.steps * length)
    rows = [text[step * length : (step + 1) * length] for step in range(args.steps)]
    if args.case == "sft":
        return {"dataset": Dataset.from_dict({"input_ids": rows}), "max_length": length}
    pairs = [
        {"prompt_ids": row[:prompt], "chosen_ids": row[prompt:-answer], "rejected_ids": row[-answer:]} for row in rows
    ]
    return {"dataset": Dataset.from_list(pairs), "objective": "dpo", "max_length": length + 1}


def printed_number(pattern: str, text: str) -> float | None:
    found = re.search(pattern, text)
    return float(found[1].replace(",", "")) if found else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["packed", "dpo", "sft"])
    parser.add_argument("--model", choices=["qwen3.5-9b", "qwen4", "llama-8b"], default="qwen3.5-9b")
    parser.add_argument("--tokens", type=int, default=131072, help="in a packed row")
    parser.add_argument("--prompt_tokens", type=int, default=120 * 1024)
    parser.add_argument("--answer_tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        os.environ["HF_DATASETS_CACHE"] = f"{folder}/cache"  # which would otherwise hold an earlier run's reference
        whole_config(args.model).save_pretrained(folder)
        AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(folder)
        steps = longctx.train(
            model_name_or_path=folder, random_init=True, lora_r=16, max_steps=args.steps, save_final=False,
            output_dir=f"{folder}/run", **data_keys(args),
        ).metrics  # fmt: skip
    row = {"gpu": torch.cuda.get_device_name(), "model": args.model, "case": args.case}
    row |= {name: [round(step[name], 4) for step in steps] for name in ("tokens", "seconds", "loss", "mfu")}
    reference = printed_number(r"The reference took (\S+) s", printed.getvalue())
    seconds = statistics.median(step["seconds"] for step in steps[1:] or steps) + (reference or 0) / len(steps)
    row |= {
        "reference_seconds": reference,
        "tokens_per_second": round(steps[-1]["tokens"] / seconds),
        "plan": re.findall(r"(.*)\nThe planned peak", printed.getvalue()),
        "planned_peak_gib": printed_number(r"The planned peak is (\S+) GiB", printed.getvalue()),
        "peak_gib": round(max(step["peak_memory_gib"] for step in steps), 2),
        "host_activations_gib": round(steps[-1]["offloaded_gib"], 2),
    }
    print(json.dumps(row))


if __name__ == "__main__":
    main()
