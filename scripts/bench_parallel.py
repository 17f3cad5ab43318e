"""A ring's work, timed one rank at a time on one GPU, and its scaling projected from that. Prints JSON lines.

Each rank runs the real ring code, forward and backward, with its transfers left out.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor

from longctx.parallel import ring
from longctx.parallel.groups import Group, Groups
from longctx.parallel.sequence import SpreadSequence
from longctx_kernels import Spans, attention

HEADS, KV_HEADS, DIM = 32, 8, 128
LONG_MIX = [40000, 25001, 18000, 12345, 9000, 7000, 5000, 4097, 3000, 2500, 2000, 1500, 900, 500, 229]
LINK_BYTES_PER_SECOND = {"nvlink": 450e9, "infiniband_400": 50e9}  # one way, at the nominal rate


class NoTransfer:
    def __init__(self, tensor: Tensor, group: Group, tag: int) -> None:
        self.wait = lambda: tensor


def forward_and_backward(function: Callable[..., Tensor], tokens: int) -> Callable[[], tuple[float, float]]:
    *qkv, d_out = (
        torch.randn(tokens, heads, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )

    def milliseconds() -> tuple[float, float]:
        start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        start.record()
        out = function(*qkv)
        middle.record()
        torch.autograd.grad(out, qkv, d_out)
        end.record()
        end.synchronize()
        return start.elapsed_time(middle), middle.elapsed_time(end)

    return milliseconds


def one_rank(spans: Spans, rank: int, size: int) -> Callable[[], tuple[float, float]]:
    alone, member = Group(0, 1), Group(rank, size)
    sequence = SpreadSequence(spans.keys, Groups(alone, member, member, alone), spans.lo.device)
    local = sequence.local_spans(spans)
    return forward_and_backward(lambda *qkv: sequence.attend(qkv, local), len(sequence.own_part(spans.lo)))


def measure(name: str, lengths: list[int], size: int, ranks: list[int], rounds: int) -> None:
    spans = Spans.causal(lengths, device="cuda")
    runs = [one_rank(spans, rank, size) for rank in ranks]
    whole = len(ranks) == size
    if whole:
        runs.append(forward_and_backward(lambda q, k, v: attention(q, k, v, spans), spans.keys))
    samples = [[run() for run in runs] for _ in range(1 + rounds)][1:]  # the first round warms up
    times = [[statistics.median(part) for part in zip(*own, strict=True)] for own in zip(*samples, strict=True)]
    totals = [sum(parts) for parts in times[: len(ranks)]]
    row = {"work": name, "tokens": spans.keys, "ring": size, "ranks": ranks, "ms": [round(t, 1) for t in totals]}
    row["slowest_over_mean"] = round(max(totals) / statistics.mean(totals), 3)
    if whole:
        row |= {"unsharded_ms": round(sum(times[-1]), 1), "sum_over_unsharded": round(sum(totals) / sum(times[-1]), 3)}

    # K and V make size - 1 hops each way, and their float32 gradients make size. All but the last hop overlap compute.
    hop = spans.keys / size * KV_HEADS * 2 * DIM * 2
    forward, backward = times[totals.index(max(totals))]
    row["sent_mib"] = round(hop * (4 * size - 2) / 2**20)
    for link, rate in LINK_BYTES_PER_SECOND.items():
        hop_ms = 1e3 * hop / rate
        projected = (
            forward / size + (size - 1) * max(forward / size, hop_ms)
            + backward / size + (size - 1) * max(backward / size, 3 * hop_ms) + 2 * hop_ms
        )  # fmt: skip
        row[f"projected_ms_{link}"] = round(projected, 1)
    print(json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    with mock.patch.object(ring, "PassOn", NoTransfer):
        measure("one document", [2**17], 8, list(range(8)), args.rounds)
        measure("long mix", LONG_MIX, 8, list(range(8)), args.rounds)
        measure("one document", [2**20], 64, [0, 31, 63], args.rounds)


if __name__ == "__main__":
    main()
