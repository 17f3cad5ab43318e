"""One query over a KV cache, beside cuDNN, FlashAttention-2 in torch and a copy. Needs a GPU. Prints JSON lines.

For `us` each contender is a CUDA graph, so that the host's time is out of it, and L2 is flushed before every replay.
`us_from_python` is a call's share of a loop of plain calls, in which the slower of the host and the GPU sets the pace.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from longctx_kernels import flash_attn_with_kvcache

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
CALLS = 50
SDPA_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def contenders(batch: int, keys: int) -> dict[str, Callable[[], Tensor]]:
    """Return the calls to time. All read a cache in transformers' layout, but for the one in shuffled pages."""
    q = torch.randn(batch, 1, HEADS, DIM, device="cuda", dtype=torch.bfloat16)
    cache = torch.randn(2, batch, KV_HEADS, keys, DIM, device="cuda", dtype=torch.bfloat16)
    (k, v), lengths = cache.transpose(2, 3), torch.full((batch,), keys, device="cuda", dtype=torch.int32)
    order = torch.randperm(batch * keys // PAGE, device="cuda")
    k_pages, v_pages = (t.reshape(-1, PAGE, KV_HEADS, DIM)[order] for t in (k, v))
    paged: dict[str, Any] = {"cache_seqlens": lengths, "block_table": order.argsort().view(batch, -1).int()}
    copied = torch.empty_like(cache[0])

    heads_first = q.transpose(1, 2), cache[0], cache[1]
    return {
        **dict.fromkeys(SDPA_BACKENDS, lambda: scaled_dot_product_attention(*heads_first, enable_gqa=True)),
        "longctx": lambda: flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths),
        "longctx, pages of 16": lambda: flash_attn_with_kvcache(q, k_pages, v_pages, **paged),
        "copy": lambda: copied.copy_(cache[0]),  # reads and writes as many bytes as the others read
    }


def backend_of(name: str) -> AbstractContextManager[object]:
    """Return the context in which a contender runs. Entering it is not timed."""
    return sdpa_kernel(SDPA_BACKENDS[name]) if name in SDPA_BACKENDS else nullcontext()


def microseconds(functions: dict[str, Callable[[], Tensor]], rounds: int) -> dict[str, float]:
    graphs = {name: torch.cuda.CUDAGraph() for name in functions}
    for name, graph in graphs.items():
        with backend_of(name), torch.cuda.graph(graph):
            functions[name]()
    # Flushed by reading, since dirty lines would be written back during the contender's time.
    flush, marks = torch.zeros(2**27, device="cuda"), []
    for _ in range(rounds):
        for name in random.sample(list(graphs), len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.sum()
            start.record()
            graphs[name].replay()
            end.record()
            marks.append((name, start, end))
    torch.cuda.synchronize()
    return {name: 1e3 * statistics.median(a.elapsed_time(b) for n, a, b in marks if n == name) for name in graphs}


def microseconds_from_python(functions: dict[str, Callable[[], Tensor]], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name in random.sample(list(functions), len(functions)):
            with backend_of(name):
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(CALLS):
                    functions[name]()
                torch.cuda.synchronize()
                samples[name].append((time.perf_counter() - start) / CALLS)
    return {name: 1e6 * statistics.median(own) for name, own in samples.items()}


def race(batch: int, keys: int, rounds: int) -> None:
    functions = contenders(batch, keys)
    results = {}
    for name, function in functions.items():
        with backend_of(name):
            results[name] = function().flatten()
    times, want = microseconds(functions, rounds), results["cuDNN"].float()
    from_python = microseconds_from_python(functions, 5)
    for name, us in times.items():
        row = {"batch": batch, "keys": keys, "attention": name, "us": round(us, 1)}
        row["us_from_python"] = round(from_python[name], 1)
        row["gb_per_second"] = round(4 * batch * keys * KV_HEADS * DIM / us / 1e3)
        if name != "copy":
            row["difference_from_cudnn"] = round(((results[name] - want).norm() / want.norm()).item(), 4)
        print(json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}))
    for batch in (1, 8):
        for keys in (2**15, 2**17):
            race(batch, keys, args.rounds)


if __name__ == "__main__":
    main()
