"""The two operations on a cache, each on Triton's kernels where they can run, and otherwise in PyTorch."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from longctx_kernels import runtime
from longctx_kernels.decoding.contract import Cache, Decoding, Rotary


def decode(call: Decoding) -> tuple[Tensor, Tensor]:
    """`out` as [batch, queries, heads, value_dim], and `lse` as [heads, batch * queries].

    A sequence that is longer than the cache, or whose row or pages do not exist, gives NaN.
    """
    q, cache = call[:2]
    if q.numel() == 0 or cache.k.numel() == 0 or cache.capacity == 0:
        out, lse = empty_results(q, cache.v)
        return out.zero_(), lse.fill_(-torch.inf)
    reach = cache.capacity + q.shape[1]
    with runtime.launching_on(q.device):
        return _backend(cache).decode(call._replace(before=min(call.before, reach), after=min(call.after, reach)))


def append(cache: Cache, k: Tensor, v: Tensor, q: Tensor, rotary: Rotary | None) -> Tensor | None:
    """Write k and v after the filled slots, leaving out what has no slot. With `rotary`, return the turned q."""
    with runtime.launching_on(q.device):
        return _backend(cache).append(cache, k, v, q, rotary)


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    lse = q.new_empty(heads, batch * queries, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(batch, queries, heads, v.shape[3]), lse


def _backend(cache: Cache) -> Any:
    obstacle = runtime.why_no_triton(cache.k.device, cache.k.dtype)
    if (dim := max(cache.k.shape[3], cache.v.shape[3])) > 256:
        obstacle = f"it takes head dims up to 256, not {dim}"
    if obstacle and cache.k.device.type != "cpu":
        runtime.say_once(f"decoding runs on the slower torch backend instead of triton ({obstacle})")
    return _load("torch" if obstacle else "triton")


@functools.cache
def _load(name: str) -> Any:
    return importlib.import_module(f"longctx_kernels.decoding.{name}")
