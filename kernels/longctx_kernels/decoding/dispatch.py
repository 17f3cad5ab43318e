"""The two operations on a cache, each on Triton's kernels where they can run, and otherwise in PyTorch."""

import functools
import importlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from longctx_kernels import runtime
from longctx_kernels.attention.triton import MAX_HEAD_DIM
from longctx_kernels.decoding.contract import Cache, Decoding, Rotary


def decode(call: Decoding) -> tuple[Tensor, Tensor]:
    """Return `out` as [batch, queries, heads, value_dim], and `lse` as [heads, batch * queries].

    A sequence that is longer than the cache, or whose row or pages do not exist, gives NaN.
    """
    if _is_empty(call):
        out, lse = empty_results(call.q, call.cache.v)
        return out.zero_(), lse.fill_(-torch.inf)
    return _backend(call.cache).decode(_within_reach(call))


def prepare_decode(call: Decoding, wants_lse: bool) -> Callable[..., tuple[Tensor, Tensor | None]] | None:
    """Return a quick `decode` for all calls whose tensors have this call's `signature`s, or None if there is none.

    It takes such a call's `tensors()`, or any others that start at the same addresses.
    """
    prepared = None if _is_empty(call) else getattr(_backend(call.cache), "PreparedDecode", None)
    return None if prepared is None else prepared(_within_reach(call), wants_lse)


def prepare_append(
    cache: Cache, k: Tensor, v: Tensor, q: Tensor, rotary: Rotary | None
) -> Callable[..., Tensor | None]:
    """Return the same for `append`, if `prepare_decode` has one. It takes `cache.tensors()`, k, v, q, cos and sin."""
    return _backend(cache).PreparedAppend(cache, k, v, q, rotary)


def signature(value: object) -> Hashable:
    """Return all about an argument that checks and launches depend on: of a tensor, not its address or contents."""
    if isinstance(value, Tensor):
        kind = type(value), value.dtype, value.get_device(), value.requires_grad
        return kind, value.shape, value.stride(), value.data_ptr() % 16
    return value if value is None or isinstance(value, int) else object()  # which matches no other call


def append(cache: Cache, k: Tensor, v: Tensor, q: Tensor, rotary: Rotary | None) -> Tensor | None:
    """Write k and v after the filled slots, leaving out what has no slot. With `rotary`, return the rotated q."""
    return _backend(cache).append(cache, k, v, q, rotary)


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    lse = q.new_empty(heads, batch * queries, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(batch, queries, heads, v.shape[3]), lse


def _is_empty(call: Decoding) -> bool:
    return call.q.numel() == 0 or call.cache.k.numel() == 0 or call.cache.capacity == 0


def _within_reach(call: Decoding) -> Decoding:
    """Return the call with its window cut down to the cache, so that no slot's number overflows."""
    reach = call.cache.capacity + call.q.shape[1]
    return call._replace(before=min(call.before, reach), after=min(call.after, reach))


def _backend(cache: Cache) -> Any:
    obstacle = runtime.why_no_triton(cache.k.device, cache.k.dtype)
    if (dim := max(cache.k.shape[3], cache.v.shape[3])) > MAX_HEAD_DIM:
        obstacle = f"it takes head dims up to {MAX_HEAD_DIM}, not {dim}"
    if obstacle and cache.k.device.type != "cpu":
        runtime.say_once(f"decoding runs on the slower torch backend instead of triton ({obstacle})")
    return _load("torch" if obstacle else "triton")


@functools.cache
def _load(name: str) -> Any:
    return importlib.import_module(f"longctx_kernels.decoding.{name}")
