"""generate() on Llama-3.1-8B's shape with random weights. Needs a GPU. Prints JSON lines.

sdpa        transformers, on the backend that PyTorch chooses
sdpa-flash  the same, held to FlashAttention-2
longctx     the patched model
"""

import argparse
import contextlib
import itertools
import json
import statistics
import time
from typing import Any

import torch
from bench_train import LLAMA_8B
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.generation.streamers import BaseStreamer

import longctx


class Clock(BaseStreamer):
    """generate() hands it the prompt, and then each token, on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(model: Any, tokens: int, new: int) -> dict[str, float]:
    torch.cuda.empty_cache()  # or the second stack would find the first one's memory ready
    prompt, clock = torch.randint(model.config.vocab_size, (1, tokens), device=model.device), Clock()
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new, do_sample=False, streamer=clock)
    prefill, *steps = (after - before for before, after in itertools.pairwise(clock.times))
    return {"prefill_seconds": round(prefill, 4), "ms_per_token": round(1e3 * statistics.median(steps), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2**10, 2**13, 2**15, 2**16, 2**17])
    parser.add_argument("--new", type=int, default=16)
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    config = LlamaConfig.from_dict(LLAMA_8B | {"num_hidden_layers": args.layers, "eos_token_id": None})
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
    about = {"gpu": torch.cuda.get_device_name(), "layers": args.layers}
    for stack in ("sdpa", "sdpa-flash", "longctx"):
        if stack == "longctx":
            longctx.patch(model)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if stack == "sdpa-flash" else contextlib.nullcontext():
            for tokens in (1024, 8192):  # compiles, for short prompts and for long ones
                measure(model, tokens, 3)
            for tokens in args.tokens:
                times = measure(model, tokens, args.new)
                print(json.dumps(about | {"stack": stack, "tokens": tokens} | times), flush=True)


if __name__ == "__main__":
    main()
