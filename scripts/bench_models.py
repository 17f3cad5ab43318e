"""One training step on slices of real models' shapes, with random weights and tokens. Needs a GPU. Prints JSON lines.

A slice keeps a model's mix of layers and shrinks its vocabulary in proportion, so its ratios are the whole model's.
A step is a forward and a backward in bfloat16, with every layer checkpointed, and LoRA of rank 16 on all linear
layers and experts. A process runs one stack, since the peers patch transformers for good:
  longctx  longctx.patch
  liger    transformers + Liger + cuDNN attention (FlexAttention for GPT-OSS), and fla-core's scans
  unsloth  Unsloth, with cuDNN first among PyTorch's attention backends

python scripts/bench_models.py --models qwen3.5-9b --tokens 32768 --document_tokens 2000 --kernels 40
"""

import argparse
import gc
import importlib
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


class Slice(NamedTuple):
    model_type: str
    layers: int
    whole_layers: int
    whole_vocabulary: int
    config: dict[str, Any]  # where the published one differs from its class's defaults


_QWEN3_5 = {"head_dim": 256, "num_attention_heads": 16, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
SLICES = {
    "llama-8b": Slice("llama", 4, 32, 128256, {
        "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
    }),
    "qwen3.5-9b": Slice("qwen3_5_text", 4, 32, 248320, {
        "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 4, **_QWEN3_5,
    }),
    "qwen3.5-35b-a3b": Slice("qwen3_5_moe_text", 4, 40, 248320, {
        "hidden_size": 2048, "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, **_QWEN3_5,
    }),
    "qwen3-30b-a3b": Slice("qwen3_moe", 4, 48, 151936, {
        "hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    }),
    "gpt-oss-20b": Slice("gpt_oss", 4, 24, 201088, {"num_local_experts": 32}),
    "gemma4-31b": Slice("gemma4_text", 6, 60, 262144, {
        "hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16,
        "num_global_key_value_heads": 4, "attention_k_eq_v": True, "sliding_window": 1024,
        "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0,
    }),
    "nemotron-h-8b": Slice("nemotron_h", 13, 52, 131072, {"hybrid_override_pattern": "M-M-M*-M-M-M-"}),
    "kimi-linear-48b-a3b": Slice("kimi_linear", 4, 27, 163840, {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    }),
}  # fmt: skip

# What a kernel does, by its name. The first pattern that matches counts.
KERNEL_KINDS = {
    "scans": r"^_?(chunk_|mamba2_chunk_)",
    "attention": r"^_(wide_)?forward$|^_key_(value_)?gradients|^_query_gradient|^_(write|multiply)_weights|"
    r"flash|fmha|sdpa|flex_attention",
    "products": r"gemm|nvjet|cutlass|xmma|splitKreduce|_product",
    "other": "",
}
ATTENTION_ORDER = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def random_model(name: str, device: str, **options: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM  # not at the top: Unsloth must be imported first

    shape = SLICES[name]
    config = AutoConfig.for_model(
        shape.model_type, num_hidden_layers=shape.layers, max_position_embeddings=2**19, use_cache=False,
        vocab_size=shape.whole_vocabulary * shape.layers // shape.whole_layers // 128 * 128,
        pad_token_id=0, bos_token_id=1, eos_token_id=2, **shape.config,
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)


def lora_targets(model: Any) -> list[str]:
    """Return the names of the layers' linear modules, but for a gate with one output and those that PEFT refuses."""
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and ".layers." in name]
    names = [name for name in linears if not name.endswith(("shared_expert_gate", "mixer.out_proj"))]
    return sorted({name.rsplit(".", 1)[1] for name in names})


def with_lora(model: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    experts = {name.split(".", 3)[3] for name, p in model.named_parameters() if p.ndim == 3 and "experts" in name}
    linears = rf".*\.({'|'.join(lora_targets(model))})"  # PEFT would map a list's names onto the experts as well
    lora = LoraConfig(r=16, target_modules=linears, target_parameters=sorted(experts) or None, task_type="CAUSAL_LM")
    return get_peft_model(model, lora, autocast_adapter_dtype=False)


def build(stack: str, name: str, full: bool = False, device: str = "cuda") -> Any:
    """Return the slice as that stack trains it: with LoRA, or with `full` on all its weights."""
    if stack == "unsloth":
        return _unsloth_model(name).train()
    has_sinks = SLICES[name].model_type == "gpt_oss"  # which SDPA cannot run
    if stack == "liger":
        from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

        MODEL_TYPE_TO_APPLY_LIGER_FN.get(SLICES[name].model_type, lambda: None)()
        model = random_model(name, device, attn_implementation="flex_attention" if has_sinks else "sdpa")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return (model if full else with_lora(model)).train()
    import longctx

    model = random_model(name, device, attn_implementation="eager")
    return longctx.patch(model if full else with_lora(model), offload_activations=False).train()


def _unsloth_model(name: str) -> Any:
    fast = importlib.import_module("unsloth").FastLanguageModel
    with tempfile.TemporaryDirectory() as folder:  # it loads only from files
        subprocess.run([sys.executable, __file__, "--models", name, "--save", folder], check=True)
        model, _ = fast.from_pretrained(folder, max_seq_length=2**17, dtype=torch.bfloat16, load_in_4bit=False)
    targets = sorted({*lora_targets(model), "gate_proj", "up_proj", "down_proj"})  # those three take in the experts
    model = fast.get_peft_model(
        model, r=16, lora_alpha=16, target_modules=targets, use_gradient_checkpointing="unsloth", max_seq_length=2**17
    )
    fast.for_training(model)
    return model


def save(name: str, folder: str) -> None:
    """Write the slice, and a tokenizer of single bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    random_model(name, "cuda").save_pretrained(folder)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = [*special.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE(dict(zip(vocabulary, itertools.count())), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def random_batch(model: Any, tokens: int, document_tokens: int | None = None) -> dict[str, Tensor]:
    """Return one row: a single document, or packed ones of half to one and a half times `document_tokens`."""
    embedding, draw = model.get_input_embeddings().weight, random.Random(1)
    ids = torch.randint(3, len(embedding), (1, tokens), generator=torch.Generator().manual_seed(1))
    batch = {"input_ids": ids, "labels": ids}
    if document_tokens:
        positions: list[int] = []
        while len(positions) < tokens:
            positions += range(draw.randint(-(-document_tokens // 2), 3 * document_tokens // 2))
        batch["position_ids"] = torch.tensor([positions[:tokens]])
    return {name: tensor.to(embedding.device) for name, tensor in batch.items()}


def step(stack: str, model: Any, batch: dict[str, Tensor]) -> tuple[float, float]:
    """Return the seconds of one step, and its loss."""
    autocast = torch.autocast("cuda", torch.bfloat16, enabled=stack == "unsloth")  # as its trainer runs it
    torch.cuda.synchronize()
    started = time.perf_counter()
    with sdpa_kernel(ATTENTION_ORDER, set_priority=True), autocast:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
    model.zero_grad()
    torch.cuda.synchronize()
    return time.perf_counter() - started, loss.item()


def profile(stack: str, model: Any, batch: dict[str, Tensor], longest: int) -> dict[str, Any]:
    """Return the GPU's milliseconds in each kind of kernel, and the milliseconds, calls and names of the longest."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step(stack, model, batch)
    kernels = sorted(((e.device_time_total / 1e3, e.count, e.key) for e in profiler.key_averages()), reverse=True)
    by_kind = dict.fromkeys(KERNEL_KINDS, 0.0)
    for ms, _, name in kernels:
        by_kind[next(kind for kind, pattern in KERNEL_KINDS.items() if re.search(pattern, name))] += ms
    row: dict[str, Any] = {f"{kind}_ms": round(ms, 1) for kind, ms in by_kind.items()}
    return row | ({"kernels": [(round(ms, 2), n, name[:160]) for ms, n, name in kernels[:longest]]} if longest else {})


def measure(stack: str, model: Any, batch: dict[str, Tensor], steps: int = 3, kernels: int = 0) -> dict[str, Any]:
    """Return the median and the best of `steps` steps, after one that compiles, and a profile of one more."""
    first_seconds, loss = step(stack, model, batch)
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    seconds = [step(stack, model, batch)[0] for _ in range(steps)]
    return {
        "ms": round(1e3 * statistics.median(seconds)),
        "best_ms": round(1e3 * min(seconds)),
        "first_step_s": round(first_seconds, 1),
        "loss": round(loss, 4),
        "trained": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "activations_gib": round((torch.cuda.max_memory_allocated() - resting) / 2**30, 1),
        **(profile(stack, model, batch, kernels) if stack == "longctx" or kernels else {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stack", choices=["longctx", "liger", "unsloth"], default="longctx")
    parser.add_argument("--models", nargs="+", choices=list(SLICES), default=["qwen3.5-9b"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768])
    parser.add_argument("--document_tokens", type=int, help="pack documents of about this length")
    parser.add_argument("--full", action="store_true", help="train all weights")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the longest kernels")
    parser.add_argument("--save", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    if args.document_tokens and args.stack != "longctx":
        parser.error("only longctx finds packed documents by their position_ids in every model")
    if args.full and args.stack == "unsloth":
        parser.error("Unsloth is measured with LoRA only")
    if args.save:
        save(args.models[0], args.save)
        return

    machine = {"gpu": torch.cuda.get_device_name(), **{name: version(name) for name in ("triton", "transformers")}}
    for name in args.models:
        model = build(args.stack, name, args.full)
        for tokens in args.tokens:
            case = {"stack": args.stack, "model": name, "full": args.full, "tokens": tokens}
            row = measure(
                args.stack, model, random_batch(model, tokens, args.document_tokens), args.steps, args.kernels
            )
            print(json.dumps(machine | case | {"document_tokens": args.document_tokens} | row), flush=True)
        del model
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
