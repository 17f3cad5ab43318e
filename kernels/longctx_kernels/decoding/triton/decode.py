"""A program takes one split of a KV head's keys, against a tile that holds all of that head's query heads."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from longctx_kernels.attention.tiling import LN_2, LOWEST
from longctx_kernels.attention.triton.merge import merge_of_splits
from longctx_kernels.attention.triton.modifiers import alibi
from longctx_kernels.attention.triton.tiles import in_base_2, product, scores_and_slope
from longctx_kernels.decoding.contract import Decoding
from longctx_kernels.decoding.triton.addresses import UNSPECIALISED, addresses, cache_arguments, filled, strided
from longctx_kernels.launch import Launch, cached_jit
from longctx_kernels.runtime import INTERPRETED, cdiv, is_hopper, launching_on, multiprocessors, next_power_of_2


class Settings(NamedTuple):
    tile_bytes: int  # of keys in a step
    warps: int
    stages: int
    programs: int  # on a multiprocessor at once


SETTINGS = Settings(16384, 4, 3, 2)
LEAST_KEYS = 256  # in a split, or merging would cost more than it saves


def decode(call: Decoding) -> tuple[Tensor, Tensor]:
    out, lse = PreparedDecode(call, wants_lse=True)(*call.tensors())
    assert lse is not None
    return out, lse


class PreparedDecode:
    """The launches for all calls that differ from `call` only in their tensors' addresses and contents."""

    def __init__(self, call: Decoding, wants_lse: bool) -> None:
        q, cache = call.q, call.cache
        (batch, queries, heads, dim), (kv_heads, value_dim) = q.shape, cache.v.shape[2:]
        group, widths = heads // kv_heads, [max(16, next_power_of_2(d)) for d in (dim, value_dim)]
        widest, size, tokens = max(*widths, 64), q.element_size(), batch * queries
        rows = 16 if queries * group <= 16 or size == 4 else min(8192 // widest, 64)
        keys = max(SETTINGS.tile_bytes // (widest * size), 16)
        stages = SETTINGS.stages if keys * widest * size <= SETTINGS.tile_bytes else 1  # to fit in shared memory
        programs = batch * cdiv(queries * group, rows) * kv_heads
        splits = call.splits or _splits(call, programs)
        merges_early = splits > 1 and is_hopper(q.device) and not INTERPRETED

        self._device, self._wants_lse = q.device, wants_lse
        self._shapes = (batch, queries, heads, value_dim), (heads, tokens)
        self._split_shapes = (splits, tokens, heads, value_dim), (splits, heads, tokens)
        self._merge = None if splits == 1 else merge_of_splits(splits, tokens, heads, value_dim, merges_early)
        self._decode = Launch(
            _decode, (programs, splits), *strided(q), *cache_arguments(cache), *[None] * 5, call.scale, call.before,
            call.after, queries, tokens, kv_heads, group, dim, value_dim, *widths, call.softcap, rows, keys,
            merges_early, num_warps=SETTINGS.warps, num_stages=stages, enable_fp_fusion=True,
        )  # fmt: skip

    def __call__(self, q: Tensor, *others: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Take a call's `tensors()`, of which only the addresses count, and return `out` and, if wanted, `lse`."""
        out_shape, lse_shape = self._shapes
        with launching_on(self._device):
            if self._merge is None:
                out, lse = q.new_empty(out_shape), q.new_empty(lse_shape, dtype=torch.float32)
                self._decode(q, *others, out, lse)
                return out, lse
            outs = q.new_empty(self._split_shapes[0], dtype=torch.float32)
            lses = outs.new_empty(self._split_shapes[1])
            self._decode(q, *others, outs, lses)
            out, wanted_lse = q.new_empty(out_shape), outs.new_empty(lse_shape) if self._wants_lse else None
            self._merge(outs, lses, None, out, wanted_lse)
        return out, wanted_lse


def _splits(call: Decoding, programs: int) -> int:
    """Return as many splits as fill the GPU once. Only shapes count, so a CUDA graph stays right as lengths grow."""
    cache = call.cache
    longest = min(cache.more if cache.lengths is None else cache.capacity, call.before + call.after + call.q.shape[1])
    # Looking up pages takes a stage of the pipeline, so twice the programs keep as many loads under way.
    room = SETTINGS.programs * (1 if cache.pages is None else 2) * multiprocessors(call.q.device)
    return max(1, min(room // programs, longest // LEAST_KEYS))


@cached_jit(do_not_specialize=[*UNSPECIALISED, "before", "after", "tokens"])
def _decode(
    q_ptr: tl.tensor, q_batch_stride: tl.int64, q_stride: tl.int64, q_head_stride: tl.int64,
    k_ptr: tl.tensor, k_stored_stride: tl.int64, k_stride: tl.int64, k_head_stride: tl.int64,
    v_ptr: tl.tensor, v_stored_stride: tl.int64, v_stride: tl.int64, v_head_stride: tl.int64,
    table_ptr: tl.tensor, lengths_ptr: tl.tensor, stored_count: tl.int32, capacity: tl.int32, more: tl.int32,
    PAGE: tl.constexpr, starts_ptr: tl.tensor, real_ptr: tl.tensor, slopes_ptr: tl.tensor, out_ptr: tl.tensor,
    lse_ptr: tl.tensor, scale: tl.float32, before: tl.int32, after: tl.int32, queries: tl.int32, tokens: tl.int32,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    MERGES_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    if MERGES_EARLY:
        gdc_launch_dependents()
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head, tile, tiles = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS, tl.cdiv(queries * GROUP, ROWS)
    sequence, rows, split = tile // tiles, tile % tiles * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    query, head = rows // GROUP, kv_head * GROUP + rows % GROUP
    token, inside = sequence * queries + query, query < queries
    dims, value_dims = tl.arange(0, BLOCK_DIM)[None, :], tl.arange(0, BLOCK_VALUE_DIM)[None, :]
    q_rows = q_ptr + sequence.to(tl.int64) * q_batch_stride + query.to(tl.int64) * q_stride + head * q_head_stride
    q = tl.load(q_rows[:, None] + dims, inside[:, None] & (dims < DIM), 0.0)
    k_ptr += kv_head * k_head_stride
    v_ptr += kv_head * v_head_stride

    end = filled(lengths_ptr, more, sequence)
    fits = (end >= 0) & (end <= capacity)
    end = tl.where(fits, end, 0)
    diagonal = end - queries + query
    lo, hi = tl.maximum(diagonal - before, 0), tl.where(inside, tl.minimum(diagonal + after + 1, end), 0)
    if starts_ptr is not None:
        lo = tl.maximum(lo, tl.load(starts_ptr + token, inside, 0))
    if slopes_ptr is not None:
        slopes = tl.load(slopes_ptr + sequence * HEADS + head)[:, None]
    start, stop = tl.min(tl.where(lo < hi, lo, capacity), 0), tl.max(tl.where(lo < hi, hi, 0), 0)
    share = tl.cdiv(tl.maximum(stop - start, 0), KEYS * tl.num_programs(1)) * KEYS
    start += split * share
    stop = tl.minimum(stop, start + share)

    top = tl.full([ROWS], LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32) + tl.where(fits, 0.0, float("nan"))
    out = tl.zeros([ROWS, BLOCK_VALUE_DIM], tl.float32)
    for first in range(start, stop, KEYS):
        slots = first + tl.arange(0, KEYS)
        stored, within, exists = addresses(table_ptr, sequence, slots, slots < stop, stored_count, capacity, PAGE)
        k_rows, v_rows = stored * k_stored_stride + within * k_stride, stored * v_stored_stride + within * v_stride
        k = tl.load(k_ptr + k_rows[:, None] + dims, exists[:, None] & (dims < DIM), 0.0)
        v = tl.load(v_ptr + v_rows[:, None] + value_dims, exists[:, None] & (value_dims < VALUE_DIM), 0.0)
        scores = scores_and_slope(q, k, scale, SOFTCAP)[0]
        if slopes_ptr is not None:
            scores = alibi(scores, slopes, diagonal[:, None] - slots[None, :], scale, SOFTCAP)
        if table_ptr is not None:
            scores = tl.where(exists[None, :], scores, float("nan"))
        seen = (slots[None, :] >= lo[:, None]) & (slots[None, :] < hi[:, None])
        if real_ptr is not None:
            seen &= tl.load(real_ptr + sequence.to(tl.int64) * capacity + slots, slots < stop, 0)[None, :] != 0
        scores = tl.where(seen, in_base_2(scores, scale, SOFTCAP), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        out = product(weights, v, out * decay[:, None])
        top = new_top

    out *= (1.0 / tl.where(total == 0, 1.0, total))[:, None]
    split = split.to(tl.int64)
    pointers = out_ptr + (((split * tokens + token) * HEADS + head) * VALUE_DIM)[:, None] + value_dims
    tl.store(pointers, out.to(out_ptr.dtype.element_ty), inside[:, None] & (value_dims < VALUE_DIM))
    tl.store(lse_ptr + (split * HEADS + head) * tokens + token, (top + tl.log2(total)) * LN_2, inside)
