"""Decoding as PyTorch custom ops, for torch.compile. A backward through them raises."""

from typing import Any

import torch
from torch import Tensor

from longctx_kernels.decoding import dispatch
from longctx_kernels.decoding.contract import Cache, Decoding, Rotary


@torch.library.custom_op("longctx::decode", mutates_args=())
def decode(
    q: Tensor, k: Tensor, v: Tensor, rows: Tensor | None, pages: Tensor | None, lengths: Tensor | None, more: int,
    before: int, after: int, scale: float, softcap: float | None, starts: Tensor | None, slopes: Tensor | None,
    splits: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    cache = Cache(k, v, rows, pages, lengths, more)
    return dispatch.decode(Decoding(q, cache, before, after, scale, softcap, starts, None, slopes, splits))


@decode.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return dispatch.empty_results(q, v)


@torch.library.custom_op("longctx::append", mutates_args=("k", "v"))
def append(
    q: Tensor, k: Tensor, v: Tensor, rows: Tensor | None, pages: Tensor | None, lengths: Tensor | None, more: int,
    new_k: Tensor, new_v: Tensor, cos: Tensor | None, sin: Tensor | None, interleaved: bool, queries_advance: bool,
) -> Tensor:  # fmt: skip
    """Write to the cache, and return the rotated q, or without angles an empty tensor."""
    rotary = None if cos is None or sin is None else Rotary(cos, sin, interleaved, queries_advance)
    turned = dispatch.append(Cache(k, v, rows, pages, lengths, more), new_k, new_v, q, rotary)
    return q.new_empty(0) if turned is None else turned


@append.register_fake
def _(q: Tensor, *others: Any) -> Tensor:
    *_, cos, _, _, _ = others
    return q.new_empty(0 if cos is None else q.shape)
