"""`longctx train` beside its peers: LoRA on Llama-3.1-8B's shape, one document of real text a row. Needs a GPU.

Each stack runs in a process of its own, from the same random weights and on the same rows. Prints JSON lines.
  longctx  the command itself, with no setting but the recipe's
  fp8      the same with fp8_attention and fp8_linear
  full     the same on all weights, with 8-bit AdamW
  liger    transformers + Liger + cuDNN attention + gradient checkpointing
  stock    the same without Liger
"""

import argparse
import dataclasses
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, set_seed

from longctx.config import Recipe, Source
from longctx.data.documents import Encoder
from longctx.data.mix import Mix
from longctx.data.sources import find_files, find_sources
from longctx.data.steps import Steps
from longctx.recipe_files import load_recipe, save_recipe

PEERS = ("liger", "stock")
LLAMA_8B: dict[str, Any] = {
    "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
    },
}  # fmt: skip


def real_tokens(tokenizer_name: str, count: int) -> list[int]:
    """Python's standard library as one long text, repeated if it is too short."""
    tokenizer, tokens = AutoTokenizer.from_pretrained(tokenizer_name), []
    for file in itertools.cycle(find_files(Source(path="stdlib:*.py"))):
        tokens += tokenizer(file.read_text(encoding="utf-8-sig"), verbose=False).input_ids
        if len(tokens) >= count:
            break
    return tokens


def write_rows(path: Path, text: list[int], tokens: int, rows: int) -> Path:
    documents = (text[row * tokens : (row + 1) * tokens] for row in range(rows))
    path.write_text("".join(json.dumps({"input_ids": document}) + "\n" for document in documents))
    return path


def train_peer(stack: str, recipe: Recipe) -> None:
    """A bare loop, at the peer's fastest: bfloat16 adapters and fused AdamW, with no trainer around it."""
    if stack == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    config = LlamaConfig.from_pretrained(recipe.model_name_or_path)
    encoder = Encoder(None, config.vocab_size, recipe.max_length, "error")
    steps = Steps(Mix.read(find_sources(recipe), encoder, recipe), recipe)
    set_seed(recipe.seed)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    lora = LoraConfig(r=recipe.lora_r, lora_alpha=recipe.lora_alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    set_seed(recipe.seed)  # as longctx does, for the same adapters
    model = get_peft_model(model, lora, autocast_adapter_dtype=False).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, recipe.learning_rate, weight_decay=0.0, fused=True)

    Path(recipe.output_dir).mkdir()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), Path(recipe.output_dir, "metrics.jsonl").open("w") as log:
        for step in steps:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            started, tokens = time.perf_counter(), step.micro_batches[0].inputs["input_ids"].cuda()
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            norm = torch.cat([parameter.grad.flatten() for parameter in trainable]).float().norm()
            torch.nn.utils.clip_grads_with_norm_(trainable, recipe.max_grad_norm, norm)
            optimizer.step()
            optimizer.zero_grad()
            metrics = {"loss": loss.item(), "grad_norm": norm.item()}
            metrics["seconds"] = time.perf_counter() - started
            metrics["tokens_per_second"] = tokens.numel() / metrics["seconds"]
            metrics["peak_memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
            metrics["resting_memory_gib"] = torch.cuda.memory_allocated() / 2**30
            log.write(json.dumps(metrics) + "\n")


def measure(stack: str, recipe: Recipe) -> dict[str, Any]:
    path = Path(recipe.output_dir + ".yaml")
    save_recipe(recipe, path)
    arguments = [__file__, "--peer", stack, str(path)] if stack in PEERS else ["-m", "longctx", "train", str(path)]
    allocator = "expandable_segments:True"
    if recipe.gpu_memory_gib:  # so that more than this runs out of memory, in loading too
        share = recipe.gpu_memory_gib * 2**30 / torch.cuda.get_device_properties(0).total_memory
        allocator += f",per_process_memory_fraction:{share:.4f}"
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if result.returncode and "out of memory" in result.stderr:
        return {"out_of_memory": True}
    if result.returncode:
        return {"error": result.stderr[-2000:]}
    steps = [json.loads(line) for line in Path(recipe.output_dir, "metrics.jsonl").read_text().splitlines()]
    timed, last = steps[1:], steps[-1]  # the first step also compiles
    plan = re.search(r"(.*)\nThe planned peak is (\S+) GiB", result.stdout)
    return {
        "tokens_per_second": round(statistics.median(step["tokens_per_second"] for step in timed)) if timed else None,
        "timed_steps": len(timed),
        "first_step_seconds": round(steps[0]["seconds"], 1),
        "first_loss": round(steps[0]["loss"], 4),
        "first_grad_norm": round(steps[0]["grad_norm"], 4),
        "peak_gib": round(last["peak_memory_gib"], 2),
        "gpu_activations_gib": round(last["peak_memory_gib"] - last["resting_memory_gib"], 2),
        "host_activations_gib": round(last.get("offloaded_gib", 0), 2),
        **({"plan": plan[1], "planned_peak_gib": float(plan[2])} if plan else {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768, 131072])
    parser.add_argument("--stacks", nargs="+", choices=["longctx", "fp8", "full", *PEERS], default=["longctx", "liger"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--kept_layers", type=int, help="as many as fit unless given")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M", help="Llama's own is gated")
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    if args.peer:
        train_peer(args.peer[0], load_recipe(args.peer[1], {}))
        return

    text = real_tokens(args.tokenizer, max(args.tokens) * args.steps)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DATASETS_CACHE"] = f"{folder}/cache"
        context = {"max_position_embeddings": max(*args.tokens, LLAMA_8B["max_position_embeddings"])}
        LlamaConfig(num_hidden_layers=args.layers, **LLAMA_8B | context).save_pretrained(folder)
        for tokens in args.tokens:
            rows = write_rows(Path(folder, f"{tokens}.jsonl"), text, tokens, args.steps)
            for stack in args.stacks:
                recipe = Recipe(
                    model_name_or_path=folder, random_init=True, dataset=str(rows), max_length=tokens,
                    lora_r=16, lora_alpha=32, learning_rate=1e-4, lr_scheduler_type="constant", save_final=False,
                    fp8_attention=stack == "fp8", fp8_linear=stack == "fp8", output_dir=f"{folder}/{stack}-{tokens}",
                    kept_layers=args.kept_layers,
                )  # fmt: skip
                if stack == "full":
                    recipe = dataclasses.replace(recipe, lora_r=None, lora_alpha=None, optim="adamw_torch_8bit")
                about = {"gpu": torch.cuda.get_device_name(), "layers": args.layers, "stack": stack, "tokens": tokens}
                print(json.dumps(about | measure(stack, recipe)), flush=True)


if __name__ == "__main__":
    main()
