"""The plan's GPU peak and speed, beside those of `longctx train`'s later steps. Needs a GPU. Prints JSON lines.

The models have real shapes and random weights, and the tokens are random. QLoRA is held to a 24 GB card's memory.
bench_train.py gives the same for Llama-3.1-8B in 16 bits.
"""

import argparse
import contextlib
import copy
import io
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from bench_train import LLAMA_8B, measure, write_rows
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from longctx.config import Recipe
from longctx.training.plan.report import show_plan


class Run(NamedTuple):
    shape: dict[str, Any]
    tokens: int
    keys: dict[str, Any]


def shape(family: str, layers: int, hidden: int, mlp: int, heads: tuple[int, int, int], **rest: Any) -> dict[str, Any]:
    sizes = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    sizes |= {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    return {"model_type": family, "max_position_embeddings": 131072, **sizes, **rest}


LORA, TIED = {"lora_r": 16}, {"tie_word_embeddings": True}
IN_24_GB = {"load_in_4bit": True, "gpu_memory_gib": 22, "host_memory_gib": 64}
QWEN3_30B = shape(
    "qwen3_moe", 48, 2048, 6144, (32, 4, 128), vocab_size=151936, num_experts=128, moe_intermediate_size=768
)
GPT_OSS_20B = shape("gpt_oss", 24, 2880, 2880, (64, 8, 64), num_local_experts=32)
RUNS = {
    "SmolLM2-135M": Run(shape("llama", 30, 576, 1536, (9, 3, 64), vocab_size=49152, **TIED), 32768, {}),
    "Llama-3.2-1B": Run(shape("llama", 16, 2048, 8192, (32, 8, 64), vocab_size=128256, **TIED), 65536, {}),
    "Gemma-3-1B": Run(
        shape("gemma3_text", 26, 1152, 6912, (4, 1, 256), vocab_size=262144, sliding_window=512), 131072, LORA
    ),
    "Gemma-4-12B": Run(
        shape("gemma4_unified_text", 48, 3840, 15360, (16, 8, 256), num_global_key_value_heads=1)
        | {"attention_k_eq_v": True, "final_logit_softcapping": 30.0},
        131072,
        LORA,
    ),
    "Qwen3-4B": Run(shape("qwen3", 36, 2560, 9728, (32, 8, 128), vocab_size=151936, **TIED), 16384, LORA),
    "Llama-3.1-8B": Run({"model_type": "llama", "num_hidden_layers": 32, **LLAMA_8B}, 65536, LORA | IN_24_GB),
    "Qwen3-30B-A3B": Run(QWEN3_30B, 32768, LORA | {"lora_expert_r": 2}),
    "Qwen3-30B-A3B-QLoRA": Run(QWEN3_30B, 16384, LORA | {"lora_expert_r": 2} | IN_24_GB),
    "GPT-OSS-20B": Run(GPT_OSS_20B, 32768, LORA),
    "GPT-OSS-20B-512K": Run(
        GPT_OSS_20B, 524288, LORA | {"load_in_4bit": True, "rope_factor": 128, "host_memory_gib": 128}
    ),
    "Qwen3.5-35B-A3B": Run(
        {"model_type": "qwen3_5_moe_text", "max_position_embeddings": 262144}, 32768, LORA | {"lora_expert_r": 2}
    ),
}


def save_repeated_layer(config: PreTrainedConfig, folder: str) -> None:
    """Save random weights for QLoRA to read. Every layer is the first, which a pickle stores only once."""
    one_layer = copy.deepcopy(config)
    one_layer.num_hidden_layers = 1
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        weights = AutoModelForCausalLM.from_config(one_layer, dtype=torch.bfloat16).cpu().state_dict()
    layers = range(config.num_hidden_layers)
    repeated = {name.replace(".layers.0.", f".layers.{n}."): weight for name, weight in weights.items() for n in layers}
    torch.save(repeated, Path(folder, "pytorch_model.bin"))
    torch.cuda.empty_cache()


def write_run(run: Run, folder: str, steps: int) -> Recipe:
    """Write a run's model and rows into `folder`, and return its recipe."""
    (config := AutoConfig.for_model(**run.shape)).save_pretrained(folder)
    if quantized := "load_in_4bit" in run.keys:
        save_repeated_layer(config, folder)
    text = torch.randint(config.vocab_size, (steps * run.tokens,), generator=torch.Generator().manual_seed(0))
    rows = write_rows(Path(folder, "rows.jsonl"), text.tolist(), run.tokens, steps)
    return Recipe(
        model_name_or_path=folder, random_init=not quantized, dataset=str(rows), max_length=run.tokens,
        save_final=False, output_dir=f"{folder}/run", **run.keys,
    )  # fmt: skip


def planned_speed(recipe: Recipe) -> dict[str, int]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        show_plan(recipe)
    found = re.search(r"([\d,]+) tokens/s", printed.getvalue())
    return {"planned_tokens_per_second": int(found[1].replace(",", ""))} if found else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--steps", type=int, default=2, help="the first also compiles, and is not timed")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    for name in args.models:
        run = RUNS[name]
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HF_DATASETS_CACHE"] = f"{folder}/cache"
            recipe = write_run(run, folder, args.steps)
            about = {"gpu": torch.cuda.get_device_name(), "model": name, "tokens": run.tokens, **run.keys}
            print(json.dumps(about | measure("longctx", recipe) | planned_speed(recipe)), flush=True)


if __name__ == "__main__":
    main()
