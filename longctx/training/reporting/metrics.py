"""Measuring a step: its speed and its memory."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from longctx.data.steps import Step
from longctx.memory.capacity import GIB
from longctx.memory.offload import host_pool
from longctx.models.flops import ModelFlops

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets. The first name that is part of a GPU's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312,
    "L40S": 362, "RTX 4090": 165,
}  # fmt: skip

Metrics = dict[str, Any]  # a step's JSON object in metrics.jsonl


def peak_tflops(gpu_name: str) -> int | None:
    """Return a GPU's peak speed, or None if it is not known."""
    return next((peak for model, peak in PEAK_TFLOPS.items() if model in gpu_name), None)


class StepTimer:
    """Times each step from the end of the one before, so that waiting for data counts too."""

    def __init__(self, flops: ModelFlops, device: torch.device, ranks: int) -> None:
        self._flops, self._ranks = flops, ranks
        self._gpu = device if device.type == "cuda" else None
        self._peak_tflops = peak_tflops(torch.cuda.get_device_name(self._gpu)) if self._gpu else None
        self._restart()

    def _restart(self) -> None:
        if self._gpu:
            torch.cuda.synchronize(self._gpu)
            torch.cuda.reset_peak_memory_stats(self._gpu)
        self._started = time.perf_counter()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave what happens within, between two steps, out of the next one's time and peak memory."""
        yield
        self._restart()

    def measure(self, step: Step) -> Metrics:
        """Return the speed and memory of the step that has just ended, and start timing the next."""
        if self._gpu:
            torch.cuda.synchronize(self._gpu)
        seconds, tokens = time.perf_counter() - self._started, int(step.lengths.sum())
        tflops = step.flops(self._flops) / seconds / self._ranks / 1e12
        measured = {
            "epoch": step.epoch,
            "tokens": tokens,
            "target_tokens": step.targets,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "tflops_per_device": tflops,
            "mfu": self._peak_tflops and tflops / self._peak_tflops,
            **self._memory(),
        }
        self._restart()
        return measured

    def _memory(self) -> dict[str, float]:
        if self._gpu is None:
            return {"peak_memory_gib": _peak_resident_bytes() / GIB}
        return {
            "peak_memory_gib": torch.cuda.max_memory_allocated(self._gpu) / GIB,
            "resting_memory_gib": torch.cuda.memory_allocated(self._gpu) / GIB,
            "offloaded_gib": host_pool(self._gpu).total_bytes / GIB,
        }


def _peak_resident_bytes() -> int:
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
