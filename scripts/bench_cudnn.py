"""The `cudnn` backend beside bare cuDNN and the `triton` backend, forward + backward. Needs a GPU. Prints JSON lines.

one document  the median of shuffled rounds, after a warm-up
ring          the same for one rank of eight, with its transfers left out
packed        the mean of steps whose documents' lengths are all new, on the host's clock. Building the spans and all
              planning count; only the first call of each backend, which compiles, is left out and given apart
"""

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from bench_parallel import NoTransfer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from longctx.parallel import ring
from longctx.parallel.groups import Group, Groups
from longctx.parallel.sequence import ShardedSequence
from longctx_kernels import Spans, attention
from longctx_kernels.attention.contract import Options

HEADS, KV_HEADS, DIM = 32, 8, 128
BACKENDS = ("cudnn", "triton")
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def random_inputs(tokens: int) -> list[Tensor]:
    """Return q, k, v and the output's gradient."""
    shapes = [(tokens, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]


def milliseconds(function: Attention, inputs: list[Tensor]) -> float:
    *qkv, d_out = inputs
    torch.cuda.synchronize()
    start = time.perf_counter()
    torch.autograd.grad(function(*qkv), qkv, d_out)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def medians(functions: dict[str, Attention], inputs: list[Tensor], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(1 + rounds):
        for name in random.sample(list(functions), len(functions)):
            samples[name].append(milliseconds(functions[name], inputs))
    return {name: round(statistics.median(own[1:]), 2) for name, own in samples.items()}


def bare_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        q, k, v = (t[None].transpose(1, 2) for t in (q, k, v))
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).squeeze(0).transpose(0, 1)


def one_document(tokens: int, rounds: int) -> dict[str, float]:
    spans = Spans.causal([tokens], device="cuda")
    ours: dict[str, Attention] = {name: partial(attention, spans=spans, backend=name) for name in BACKENDS}
    return medians(ours | {"bare cuDNN": bare_cudnn}, random_inputs(tokens), rounds)


def ring_rank(tokens: int, rounds: int) -> dict[str, float]:
    alone, member = Group(0, 1), Group(3, 8)
    sequence = ShardedSequence(tokens, Groups(alone, member, member, alone), torch.device("cuda"))
    spans = sequence.local_spans(Spans.causal([tokens], device="cuda"))

    def attend(backend: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sequence.attend((q, k, v), spans, Options(backend=backend))

    with mock.patch.object(ring, "RingTransfer", NoTransfer):
        return medians({name: partial(attend, name) for name in BACKENDS}, random_inputs(tokens // 8), rounds)


def packed(tokens: int, longest: int, steps: int) -> dict[str, float]:
    """Lengths are log-uniform from 256 to `longest`."""
    draw, inputs = random.Random(0), random_inputs(tokens)

    def attend(backend: str, lengths: list[int], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, Spans.causal(lengths, device="cuda"), backend=backend)

    warm_up = [tokens - 1000, 1000]
    row = {f"{name}, first call": round(milliseconds(partial(attend, name, warm_up), inputs), 1) for name in BACKENDS}
    totals = dict.fromkeys(BACKENDS, 0.0)
    for _ in range(steps):
        lengths: list[int] = []
        while (room := tokens - sum(lengths)) > 0:
            lengths.append(min(round(math.exp(draw.uniform(math.log(256), math.log(longest)))), room))
        for name in draw.sample(BACKENDS, len(BACKENDS)):
            totals[name] += milliseconds(partial(attend, name, lengths), inputs)
    return {name: round(total / steps, 2) for name, total in totals.items()} | row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    def report(work: str, tokens: int, times: dict[str, float]) -> None:
        print(json.dumps({"work": work, "tokens": tokens, "ms": times}), flush=True)

    print(json.dumps({"gpu": torch.cuda.get_device_name(), "cudnn": torch.backends.cudnn.version()}))
    for tokens in (8192, 30001, 32768):
        report("one document", tokens, one_document(tokens, args.rounds))
    for tokens, longest in ((2**15, 2**12), (2**15, 2**15), (2**17, 2**16)):
        report(f"packed, up to {longest}", tokens, packed(tokens, longest, args.steps))
    report("ring", 2**17, ring_rank(2**17, args.rounds))


if __name__ == "__main__":
    main()
