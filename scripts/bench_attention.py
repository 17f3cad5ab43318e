"""Causal attention, forward and backward, beside its peers. Needs a GPU.

The card is power-bound, so each contender is timed under sustained load, in shuffled rounds.
"""

import argparse
import functools
import importlib.util
import json
import random
import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from longctx_kernels import Spans, attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [tokens, heads, dim]


def heads_first(function: Callable[..., Tensor]) -> Attention:
    return lambda *qkv: function(*(t.unsqueeze(0).transpose(1, 2) for t in qkv)).transpose(1, 2).squeeze(0)


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def contenders(tokens: int) -> dict[str, Attention]:
    spans = Spans.causal([tokens], device="cuda")
    blocks = torch.compile(create_block_mask, dynamic=False)(lambda b, h, q, k: q >= k, None, None, tokens, tokens)
    flex = torch.compile(flex_attention, dynamic=False)
    found: dict[str, Attention] = {
        "cuDNN": heads_first(functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION)),
        "longctx": lambda q, k, v: attention(q, k, v, spans),
        "longctx, triton backend": lambda q, k, v: attention(q, k, v, spans, backend="triton"),
        "FlashAttention-2": heads_first(functools.partial(sdpa, SDPBackend.FLASH_ATTENTION)),
        "FlexAttention": heads_first(functools.partial(flex, block_mask=blocks, enable_gqa=True)),
    }
    if importlib.util.find_spec("flash_attn_interface"):
        from flash_attn_interface import flash_attn_func

        found["FlashAttention-3"] = lambda *qkv: flash_attn_func(*(t.unsqueeze(0) for t in qkv), causal=True).squeeze(0)
    return found


def timed(function: Attention, qkv: list[Tensor], d_out: Tensor, repeats: int) -> tuple[float, float]:
    """Mean milliseconds of the forward and of the backward. A first third as many calls bring the card to load."""
    marks = []
    for _ in range(repeats // 3 + repeats):
        start, middle, end = events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        start.record()
        out = function(*qkv)
        middle.record()
        torch.autograd.grad(out, qkv, d_out)
        end.record()
        marks.append(events)
    torch.cuda.synchronize()
    forward, backward = (statistics.mean(m[i].elapsed_time(m[i + 1]) for m in marks[-repeats:]) for i in range(2))
    return forward, backward


def race(tokens: int, heads: int, kv_heads: int, dim: int, rounds: int) -> None:
    *qkv, d_out = (
        torch.randn(tokens, count, dim, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    functions, differences, reference = contenders(tokens), {}, None
    for name, function in functions.items():  # compiles each, and shows that all compute the same thing
        out = function(*qkv)
        results = [out.detach(), *torch.autograd.grad(out, qkv, d_out)]
        reference = reference or results
        differences[name] = max(((a - b).norm() / b.norm()).item() for a, b in zip(results, reference, strict=True))

    flops = 4 * heads * dim * tokens * (tokens + 1) / 2  # of the forward, over visible pairs; the backward is 2.5x
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name in random.sample(list(functions), len(functions)):
            times[name].append(timed(functions[name], qkv, d_out, repeats=max(1, round(50e12 / flops))))
    totals = {name: statistics.median(map(sum, pairs)) for name, pairs in times.items()}
    for name, pairs in times.items():
        forward, backward = map(statistics.median, zip(*pairs, strict=True))
        row = {
            "tokens": tokens,
            "attention": name,
            "ms": round(totals[name], 2),
            "forward_tflops": round(flops / forward / 1e9),
            "backward_tflops": round(2.5 * flops / backward / 1e9),
            "vs_cudnn": round(totals["cuDNN"] / totals[name], 3),
            "difference_from_cudnn": round(differences[name], 4),
        }
        print(json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768, 131072])
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--kv-heads", type=int, default=8)
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    print(json.dumps(machine))
    for tokens in args.tokens:
        race(tokens, args.heads, args.kv_heads, args.dim, args.rounds)


if __name__ == "__main__":
    main()
