"""The planned GPU peak, beside that of `longctx train`'s second step. Needs a GPU. Prints JSON lines.

The models have real shapes and random weights. No memory key is set, but QLoRA is held to a 24 GB card's memory.
bench_train.py gives the same for Llama-3.1-8B in 16 bits.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from bench_train import LLAMA_8B, measure, real_tokens, write_rows
from transformers import AutoConfig, AutoModelForCausalLM

from longctx.config import Recipe

STEPS = 2


class Run(NamedTuple):
    shape: dict[str, Any]
    tokens: int
    keys: dict[str, Any]


def shape(family: str, layers: int, hidden: int, mlp: int, heads: tuple[int, int, int], **rest: Any) -> dict[str, Any]:
    sizes = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    sizes |= {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    return {"model_type": family, "max_position_embeddings": 131072, **sizes, **rest}


LORA, TIED = {"lora_r": 16}, {"tie_word_embeddings": True}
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
    "Qwen3-30B-A3B": Run(
        shape("qwen3_moe", 48, 2048, 6144, (32, 4, 128), vocab_size=151936, num_experts=128, moe_intermediate_size=768),
        8192,
        LORA | {"lora_target_modules": "q_proj,k_proj,v_proj,o_proj"},
    ),
    "Llama-3.1-8B": Run(
        {"model_type": "llama", "num_hidden_layers": 32, **LLAMA_8B},
        65536,
        LORA | {"load_in_4bit": True, "gpu_memory_gib": 22, "host_memory_gib": 64},
    ),
}


def save_random_weights(config: Any, folder: str) -> None:
    """bitsandbytes quantizes weights as they are read."""
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="2GB")
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    text = real_tokens(args.tokenizer, STEPS * max(run.tokens for run in RUNS.values()))
    for name in args.models:
        run = RUNS[name]
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HF_DATASETS_CACHE"] = f"{folder}/cache"
            (config := AutoConfig.for_model(**run.shape)).save_pretrained(folder)
            if quantized := "load_in_4bit" in run.keys:
                save_random_weights(config, folder)
            rows = write_rows(Path(folder, "rows.jsonl"), text, run.tokens, STEPS)
            recipe = Recipe(
                model_name_or_path=folder, random_init=not quantized, dataset=str(rows), max_length=run.tokens,
                save_final=False, output_dir=f"{folder}/run", **run.keys,
            )  # fmt: skip
            about = {"gpu": torch.cuda.get_device_name(), "model": name, "tokens": run.tokens, **run.keys}
            print(json.dumps(about | measure("longctx", recipe)), flush=True)


if __name__ == "__main__":
    main()
