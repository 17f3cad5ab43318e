"""transformers' dynamic cache copies itself for each new token, which at 128K takes longer than attention does.

Here a layer's keys and values are the start of a larger buffer, and new tokens are written behind them.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.cache_utils import Cache, DynamicLayer

# Only the newest view of a buffer may grow, so a cache that was cropped, reordered or copied gets its own.
# A cache must stay a stock object that can be copied and saved, so the buffer is found from that view.
_buffers = WeakTensorKeyDictionary()


@contextlib.contextmanager
def growing_in_place(cache: Cache | None) -> Iterator[None]:
    """Make a dynamic cache's layers grow in place during one pass, after which the cache is a stock object again."""
    possible = not torch.is_grad_enabled() and not getattr(cache, "offloading", False)
    layers = [layer for layer in getattr(cache, "layers", ()) if possible and _is_stock(layer)]
    try:
        for layer in layers:
            layer.update = functools.partial(_update, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("update", None)


def _is_stock(layer: DynamicLayer) -> bool:
    return getattr(getattr(layer, "update", None), "__func__", None) is DynamicLayer.update


def _update(
    layer: DynamicLayer, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    if layer.get_seq_length() == 0:
        DynamicLayer.update(layer, key_states[..., :0, :], value_states[..., :0, :], *args, **kwargs)
    layer.keys, layer.values = _extended(layer.keys, key_states), _extended(layer.values, value_states)
    return layer.keys, layer.values


def _extended(old: Tensor, new: Tensor) -> Tensor:
    """Return `old` followed by `new`, written into the buffer behind `old` if that has room."""
    (*rows, filled, dim), (*new_rows, added, new_dim) = old.shape, new.shape
    if (rows, dim, old.dtype, old.device) != (new_rows, new_dim, new.dtype, new.device):
        return torch.cat([old, new], -2)
    buffer, total = _buffers.pop(old, None), filled + added
    if buffer is None or buffer.shape[-2] < total or buffer.is_inference() != torch.is_inference_mode_enabled():
        buffer = new.new_empty(*rows, total + total // 16 + 32, dim)
        buffer[..., :filled, :] = old
        buffer[..., total:, :] = 0  # torch.save writes the whole buffer
    buffer.narrow(-2, filled, added).copy_(new)
    view = buffer.narrow(-2, 0, total)
    _buffers[view] = buffer
    return view
