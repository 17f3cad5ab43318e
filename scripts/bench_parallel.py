"""The ring on one GPU: whether a transfer overlaps attention, each rank's time, and the scaling projected from them.

The stand-in for a transfer is NCCL's own kernel, sending to its own rank. For the ranks' times, each runs the real ring
code in turn, forward and backward, with its transfers left out. Prints JSON lines.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from longctx.parallel import ring
from longctx.parallel.groups import Group, Groups
from longctx.parallel.overlap import TRANSFER_SMS, transfer_options
from longctx.parallel.sequence import ShardedSequence
from longctx_kernels import Spans, attention
from longctx_kernels.attention.api import AttentionCall
from longctx_kernels.attention.contract import Options

HEADS, KV_HEADS, DIM = 32, 8, 128
LONG_MIX = [40000, 25001, 18000, 12345, 9000, 7000, 5000, 4097, 3000, 2500, 2000, 1500, 900, 500, 229]
LINK_BYTES_PER_SECOND = {"nvlink": 450e9, "infiniband_400": 50e9}  # one way, at the nominal rate


class NoTransfer:
    def __init__(self, tensor: Tensor, group: Group, tag: int) -> None:
        self.wait = lambda: tensor


def random_inputs(tokens: int) -> list[Tensor]:
    """Return q, k, v and the output's gradient."""
    return [
        torch.randn(tokens, heads, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    ]


def late_transfer(
    work: Callable[[], object], group: Group, hop: Tensor, side_stream: torch.cuda.Stream
) -> tuple[float, float]:
    """Start `work`, and 2 ms later a transfer on another stream. Return the milliseconds that each took."""
    work_start, work_end, transfer_start, transfer_end = (torch.cuda.Event(enable_timing=True) for _ in range(4))
    torch.cuda.synchronize()
    work_start.record()
    work()
    work_end.record()
    time.sleep(0.002)
    with torch.cuda.stream(side_stream):
        transfer_start.record()
        ring.RingTransfer(hop, group, tag=0).wait()
        transfer_end.record()
    torch.cuda.synchronize()
    return work_start.elapsed_time(work_end), transfer_start.elapsed_time(transfer_end)


def measure_overlap(setting: str, rounds: int) -> float:
    """Print how long 64 MiB take to send beside attention over 32K tokens, and return their bytes a second alone."""
    options = transfer_options()
    assert options is not None
    defaults = dist.ProcessGroupNCCL.Options()
    if setting in ("no priority", "none"):
        options.is_high_priority_stream = False
    if setting in ("no limit on blocks", "none"):
        options.config.max_ctas = defaults.config.max_ctas
    if setting in ("clusters", "none"):
        options.config.cga_cluster_size = defaults.config.cga_cluster_size
    margin = 0 if setting in ("no margin", "none") else TRANSFER_SMS

    group = Group(0, 1, dist.new_group([0], pg_options=options))
    q, k, v, d_out = random_inputs(2**15)
    call = AttentionCall.checked(q, k, v, Spans.causal([len(q)], device="cuda"), Options(sm_margin=margin))
    out, hop = call.run()[0], torch.zeros(2**26, dtype=torch.uint8, device="cuda")
    works: dict[str, Callable[[], object]] = {
        "alone": lambda: None,
        "forward": call.run,
        "backward": lambda: torch.autograd.grad(out, (q, k, v), d_out, retain_graph=True),
    }
    side_stream, work_ms, transfer_ms = torch.cuda.Stream(), {}, {}
    for name, work in works.items():
        samples = [late_transfer(work, group, hop, side_stream) for _ in range(1 + rounds)][1:]
        work_ms[name], transfer_ms[name] = (round(statistics.median(ms), 2) for ms in zip(*samples, strict=True))
    del work_ms["alone"]
    print(json.dumps({"setting": setting, "transfer_ms": transfer_ms, "attention_ms": work_ms}), flush=True)
    return hop.nbytes / transfer_ms["alone"] * 1e3


def forward_and_backward(function: Callable[..., Tensor], tokens: int) -> Callable[[], tuple[float, float]]:
    *qkv, d_out = random_inputs(tokens)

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
    sequence = ShardedSequence(spans.keys, Groups(alone, member, member, alone), spans.lo.device)
    local = sequence.local_spans(spans)
    return forward_and_backward(lambda *qkv: sequence.attend(qkv, local), len(sequence.local_part(spans.lo)))


def measure(name: str, lengths: list[int], size: int, ranks: list[int], rounds: int, nccl_rate: float) -> None:
    """Print the ranks' times. The projection takes a link's rate, or `nccl_rate` where that is lower."""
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
        hop_ms = 1e3 * hop / min(rate, nccl_rate)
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
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
    nccl_rate = measure_overlap("all", args.rounds)
    for setting in ("no margin", "no priority", "no limit on blocks", "clusters", "none"):
        measure_overlap(setting, args.rounds)
    dist.destroy_process_group()
    with mock.patch.object(ring, "RingTransfer", NoTransfer):
        measure("one document", [2**17], 8, list(range(8)), args.rounds, nccl_rate)
        measure("long mix", LONG_MIX, 8, list(range(8)), args.rounds, nccl_rate)
        measure("one document", [2**20], 64, [0, 31, 63], args.rounds, nccl_rate)


if __name__ == "__main__":
    main()
