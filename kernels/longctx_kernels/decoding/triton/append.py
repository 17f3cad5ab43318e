"""A program writes one new token to the cache, and rotates one query."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.decoding.contract import Cache, Rotary
from longctx_kernels.decoding.triton.addresses import UNSPECIALISED, addresses, cache_arguments, filled, strided
from longctx_kernels.launch import Launch, cached_jit
from longctx_kernels.runtime import launching_on, next_power_of_2

HEADS_AT_ONCE = tl.constexpr(8)


def append(cache: Cache, k: Tensor, v: Tensor, q: Tensor, rotary: Rotary | None) -> Tensor | None:
    angles = (None, None) if rotary is None else (rotary.cos, rotary.sin)
    return PreparedAppend(cache, k, v, q, rotary)(*cache.tensors(), k, v, q, *angles)


class PreparedAppend:
    """The launch for all calls that differ from this one only in their tensors' addresses and contents."""

    def __init__(self, cache: Cache, k: Tensor, v: Tensor, q: Tensor, rotary: Rotary | None) -> None:
        (batch, queries, heads, dim), (_, new, kv_heads, value_dim) = q.shape, v.shape
        angles, pairs = (0, 0) if rotary is None else rotary.cos.shape
        self._device, self._tokens = q.device, max(new, 0 if rotary is None else queries)
        self._append = Launch(
            _append, (batch * self._tokens,), *cache_arguments(cache), *strided(k), *strided(v), *strided(q), None,
            *(rotary or [None] * 4), pairs, angles, self._tokens, new, queries, heads, kv_heads, dim, value_dim,
            next_power_of_2(max(dim, value_dim)), enable_fp_fusion=True,
        )  # fmt: skip

    def __call__(self, *tensors: Any) -> Tensor | None:
        """Take the cache's `tensors()`, k, v, q, cos and sin, and with angles return the rotated q."""
        *others, q, cos, sin = tensors
        rotated = None if cos is None else q.new_empty(q.shape)
        if self._tokens:
            with launching_on(self._device):
                self._append(*others, q, rotated, cos, sin)
        return rotated


@cached_jit(do_not_specialize=[*UNSPECIALISED, "angles", "tokens", "new"])
def _append(
    k_ptr: tl.tensor, k_stored_stride: tl.int64, k_stride: tl.int64, k_head_stride: tl.int64,
    v_ptr: tl.tensor, v_stored_stride: tl.int64, v_stride: tl.int64, v_head_stride: tl.int64,
    table_ptr: tl.tensor, lengths_ptr: tl.tensor, stored_count: tl.int32, capacity: tl.int32, more: tl.int32,
    PAGE: tl.constexpr,
    new_k_ptr: tl.tensor, new_k_batch_stride: tl.int64, new_k_stride: tl.int64, new_k_head_stride: tl.int64,
    new_v_ptr: tl.tensor, new_v_batch_stride: tl.int64, new_v_stride: tl.int64, new_v_head_stride: tl.int64,
    q_ptr: tl.tensor, q_batch_stride: tl.int64, q_stride: tl.int64, q_head_stride: tl.int64,
    rotated_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, INTERLEAVED: tl.constexpr,
    QUERIES_ADVANCE: tl.constexpr, PAIRS: tl.constexpr, angles: tl.int32, tokens: tl.int32, new: tl.int32,
    queries: tl.int32, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    sequence, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    first_slot = filled(lengths_ptr, more, sequence).to(tl.int64)
    slot = first_slot + token
    wanted = (token < new) & (slot >= 0) & (slot < capacity)
    stored, within, exists = addresses(table_ptr, sequence, slot, wanted, stored_count, capacity, PAGE)
    if exists:
        _copy_heads(
            new_k_ptr + sequence * new_k_batch_stride + token * new_k_stride, new_k_head_stride,
            k_ptr + stored * k_stored_stride + within * k_stride, k_head_stride,
            cos_ptr, sin_ptr, slot, angles, KV_HEADS, DIM, WIDTH, PAIRS, INTERLEAVED,
        )  # fmt: skip
        _copy_heads(
            new_v_ptr + sequence * new_v_batch_stride + token * new_v_stride, new_v_head_stride,
            v_ptr + stored * v_stored_stride + within * v_stride, v_head_stride,
            None, None, slot, angles, KV_HEADS, VALUE_DIM, WIDTH, 0, None,
        )  # fmt: skip
    if rotated_ptr is not None:  # noqa: SIM102 (the first test is the compiler's)
        if token < queries:
            slot = slot if QUERIES_ADVANCE else first_slot
            _copy_heads(
                q_ptr + sequence * q_batch_stride + token * q_stride, q_head_stride,
                rotated_ptr + (sequence * queries + token) * (HEADS * DIM), DIM,
                cos_ptr, sin_ptr, slot, angles, HEADS, DIM, WIDTH, PAIRS, INTERLEAVED,
            )  # fmt: skip


@triton.jit
def _copy_heads(
    from_ptr: tl.tensor, from_stride: tl.tensor, to_ptr: tl.tensor, to_stride: tl.tensor, cos_ptr: tl.tensor,
    sin_ptr: tl.tensor, slot: tl.tensor, angles: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    dims = tl.arange(0, WIDTH)[None, :]
    if PAIRS > 0:
        pair, is_left = (dims // 2, dims % 2 == 0) if INTERLEAVED else (dims % PAIRS, dims < PAIRS)
        partner = dims + tl.where(is_left, 1, -1) * (1 if INTERLEAVED else PAIRS)
        turns = dims < 2 * PAIRS
        offsets = slot * PAIRS + pair
        known = turns & (offsets >= 0) & (offsets < angles.to(tl.int64) * PAIRS)
        cos = tl.load(cos_ptr + offsets, known, float("nan")).to(tl.float32)
        sin = tl.load(sin_ptr + offsets, known, 0.0).to(tl.float32)
    for first in range(0, HEADS, HEADS_AT_ONCE):
        head = first + tl.arange(0, HEADS_AT_ONCE)[:, None]
        inside = (head < HEADS) & (dims < DIM)
        x = tl.load(from_ptr + head * from_stride + dims, inside)
        if PAIRS > 0:
            other = tl.load(from_ptr + head * from_stride + partner, inside & turns, 0.0)
            x = tl.where(turns, (x * cos + other * tl.where(is_left, -sin, sin)).to(x.dtype), x)
        tl.store(to_ptr + head * to_stride + dims, x, inside)
