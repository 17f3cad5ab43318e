"""Causal attention, forward and backward, beside its peers. Needs a GPU. Prints JSON lines.

The card is power-bound, so each contender is timed under sustained load, in shuffled rounds.
"""

import argparse
import functools
import importlib.util
import inspect
import itertools
import json
import random
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from longctx_kernels import Spans, attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [tokens, heads, dim]
FA2, FA3 = "FlashAttention-2", "FlashAttention-3"  # the one in torch, and one that is left out unless installed
TRITON, DETERMINISTIC, FP8 = "longctx, triton", "longctx, deterministic", "longctx, fp8"
LONG_MIX = [40000, 25001, 18000, 12345, 9000, 7000, 5000, 4097, 3000, 2500, 2000, 1500, 900, 500, 229]


class Work(NamedTuple):
    lengths: list[int]
    contenders: list[str]  # longctx always joins them, and the first is the yardstick
    dim: int = 128
    heads: int = 32
    kv_heads: int = 8
    window: int | None = None


WORKS = {
    "8k": Work([8192], ["cuDNN", FA3]),
    "32k": Work([32768], ["cuDNN", FA3, FA2, "FlexAttention", TRITON, DETERMINISTIC, FP8]),
    "128k": Work([131072], ["cuDNN", FA3, FA2, "FlexAttention", FP8]),
    "long-mix": Work(LONG_MIX, ["varlen_attn", FA3]),
    "documents-of-1000": Work([1000] * 131 + [72], ["varlen_attn", FA3]),
    "dim-64": Work([32768], ["cuDNN", FA2, TRITON, DETERMINISTIC, FP8], dim=64),
    "dim-256": Work([32768], ["cuDNN", DETERMINISTIC, FP8], dim=256, heads=16),
    "dim-256-on-4": Work([32768], ["cuDNN"], dim=256, heads=16, kv_heads=4),
    "dim-256-on-4-128k": Work([131072], ["cuDNN"], dim=256, heads=16, kv_heads=4),
    "dim-512": Work([32768], [TRITON], dim=512, kv_heads=4),
    "dim-512-128k": Work([131072], [TRITON], dim=512, kv_heads=4),
    "dim-512-documents-of-1000": Work([1000] * 131 + [72], [], dim=512, kv_heads=4),
    "window": Work([131072], ["FlexAttention"], window=4096),
}


def heads_first(function: Callable[..., Tensor]) -> Attention:
    return lambda *qkv: function(*(t.unsqueeze(0).transpose(1, 2) for t in qkv)).transpose(1, 2).squeeze(0)


def sequences(work: Work) -> tuple[Tensor, Tensor, int, int]:
    cu = torch.tensor([0, *itertools.accumulate(work.lengths)], dtype=torch.int32, device="cuda")
    return cu, cu, max(work.lengths), max(work.lengths)


def ours(work: Work, **options: Any) -> Attention:
    spans = Spans.causal(work.lengths, work.window, device="cuda")
    return lambda q, k, v: attention(q, k, v, spans, **options)


def sdpa(backend: SDPBackend, work: Work) -> Attention:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return heads_first(run)


def flex(work: Work) -> Attention:
    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key < work.window) if work.window else query >= key

    (tokens,) = work.lengths
    blocks = torch.compile(create_block_mask, dynamic=False)(visible, None, None, tokens, tokens)
    compiled = torch.compile(flex_attention, dynamic=False)
    return heads_first(functools.partial(compiled, block_mask=blocks, enable_gqa=True))


def varlen(work: Work) -> Attention:
    options: dict[str, Any] = {"window_size": (-1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    bounds = sequences(work)
    return lambda q, k, v: varlen_attn(q, k, v, *bounds, **options)  # type: ignore[return-value]


def flash_attention_3(work: Work) -> Attention:
    from flash_attn_interface import flash_attn_func, flash_attn_varlen_func

    options = {"causal": True, "window_size": (work.window - 1, 0) if work.window else (-1, -1)}
    if len(work.lengths) == 1:
        return lambda *qkv: flash_attn_func(*(t.unsqueeze(0) for t in qkv), **options).squeeze(0)
    bounds = sequences(work)
    return lambda *qkv: flash_attn_varlen_func(*qkv, *bounds, **options)


CONTENDERS: dict[str, Callable[[Work], Attention]] = {
    "longctx": ours,
    TRITON: functools.partial(ours, backend="triton"),
    DETERMINISTIC: functools.partial(ours, deterministic=True),
    FP8: functools.partial(ours, fp8=True),
    "cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    FA2: functools.partial(sdpa, SDPBackend.FLASH_ATTENTION),
    FA3: flash_attention_3,
    "FlexAttention": flex,
    "varlen_attn": varlen,
}


def timed(function: Attention, qkv: list[Tensor], d_out: Tensor | None, repeats: int) -> tuple[float, float]:
    """Return the mean milliseconds of the forward and of the backward, after a third as many calls to warm up."""
    marks = []
    for _ in range(repeats // 3 + repeats):
        start, middle, end = events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        start.record()
        out = function(*qkv)
        middle.record()
        if d_out is not None:
            torch.autograd.grad(out, qkv, d_out)
        end.record()
        marks.append(events)
    torch.cuda.synchronize()
    forward, backward = (statistics.mean(m[i].elapsed_time(m[i + 1]) for m in marks[-repeats:]) for i in range(2))
    return forward, backward


def race(title: str, work: Work, rounds: int, tflop: float) -> None:
    """Print a row for each contender. A round times as many calls as make up `tflop` in their forwards."""
    *qkv, d_out = (
        torch.randn(sum(work.lengths), heads, work.dim, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in (work.heads, work.kv_heads, work.kv_heads, work.heads)
    )
    names = [n for n in (*work.contenders, "longctx") if n != FA3 or importlib.util.find_spec("flash_attn_interface")]
    functions, differences, reference = {name: CONTENDERS[name](work) for name in names}, {}, None
    for name, function in functions.items():  # compiles each, and shows that all compute the same thing
        out = function(*qkv)
        results = [out.detach(), *torch.autograd.grad(out, qkv, d_out)]
        reference = reference or results
        differences[name] = max(((a - b).norm() / b.norm()).item() for a, b in zip(results, reference, strict=True))

    spans = Spans.causal(work.lengths, work.window)
    flops = 4 * work.heads * work.dim * int((spans.hi - spans.lo).sum())  # of the forward; the backward is 2.5x
    repeats = max(1, round(tflop * 1e12 / flops))
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    alone: dict[str, list[float]] = {name: [] for name in ("longctx", FP8) if FP8 in names}
    for _ in range(rounds):
        for name in random.sample(names, len(names)):
            times[name].append(timed(functions[name], qkv, d_out, repeats))
    for _ in range(rounds):  # between backwards, a forward runs at the clock that they leave
        for name in random.sample(list(alone), len(alone)):
            alone[name].append(timed(functions[name], qkv, None, 3 * repeats)[0])
    totals = {name: statistics.median(map(sum, pairs)) for name, pairs in times.items()}
    for name, pairs in times.items():
        forward, backward = map(statistics.median, zip(*pairs, strict=True))
        row = {
            "work": title,
            "attention": name,
            "ms": round(totals[name], 2),
            "rounds_ms": [round(sum(pair), 2) for pair in pairs],
            "tflops": round(3.5 * flops / totals[name] / 1e9),
            "forward_tflops": round(flops / forward / 1e9),
            "backward_tflops": round(2.5 * flops / backward / 1e9),
            "vs_yardstick": round(totals[names[0]] / totals[name], 3),
            "difference_from_yardstick": round(differences[name], 4),
        }
        if name in alone:
            row["forward_alone_ms"] = round(statistics.median(alone[name]), 2)
        print(json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--without", nargs="+", choices=CONTENDERS, default=[], help="contenders to leave out")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tflop", type=float, default=50, help="of forwards in a round; more evens out the clock")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    print(json.dumps(machine))
    for title in args.works:
        everyone = WORKS[title].contenders
        contenders = everyone[:1] + [name for name in everyone[1:] if name not in args.without]
        race(title, WORKS[title]._replace(contenders=contenders), args.rounds, args.tflop)


if __name__ == "__main__":
    main()
