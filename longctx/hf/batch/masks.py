"""What transformers' mask interface returns for longctx: a description of the mask, never its N x N entries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from longctx._compat.torch import as_plain_tensors
from longctx._compat.transformers import read_mask_function


@dataclass
class CausalMask:
    """Query i is key `first_query + i`, and sees the real keys of its document up to itself.

    It sees `window` of them at most, or else only those of its own `chunk`. Chunks count from the document's start.
    """

    padding: Tensor | None  # the caller's 2D mask, over every token so far
    first_key: int  # in `padding`; a sliding cache has dropped those before it
    first_query: int | Tensor
    window: int | None
    chunk: int | None = None
    # In a model that is not patched, the mask is all that layers share, so it holds their BatchContext and its source.
    batch: Any = None
    cu_seq_lens: Tensor | None = None


class MaskTensor(Tensor):
    """Carries a CausalMask through code that expects a 4D tensor. It holds no entries, so using them is refused."""

    mask: CausalMask

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__name__
        if name in ("to", "contiguous", "detach", "clone") and isinstance(args[0], cls):
            return args[0]
        if name == "__getitem__" and isinstance(args[0], cls) and _selects_all(args[1]):
            return args[0]
        if name in _ABOUT_A_TENSOR:
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        raise NotImplementedError(
            f"longctx cannot run this model: it computes with its attention mask ({name}) "
            "instead of handing it to transformers' attention interface"
        )


_ABOUT_A_TENSOR = {
    "__get__", "__set__", "__len__", "__repr__", "__format__", "dim", "size", "stride", "numel", "storage_offset",
    "is_floating_point", "is_complex", "is_contiguous", "is_inference", "is_conj", "is_neg", "_is_view",
    "untyped_storage", "data_ptr", "element_size", "get_device",
}  # fmt: skip


def _selects_all(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(isinstance(part, slice) and not part.start and part.stop is part.step is None for part in parts)


@torch.compiler.disable
def describe_mask(
    *,
    batch_size: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> MaskTensor:
    """Return a description of the mask. This is the function registered with AttentionMaskInterface."""
    causal, window, chunk = read_mask_function(mask_function)
    if not causal:
        raise NotImplementedError(NOT_CAUSAL)
    if attention_mask is not None and (attention_mask.ndim != 2 or len(attention_mask) != batch_size):
        raise ValueError(f"attention_mask must be [{batch_size}, tokens], not {list(attention_mask.shape)}")
    carrier = torch.ones(batch_size, 1, 1, 1, dtype=torch.bool, device=device).as_subclass(MaskTensor)
    # The subtraction also copies a static cache's offset, which the first layer advances in place.
    carrier.mask = CausalMask(attention_mask, kv_offset, q_offset - kv_offset, window, chunk)
    return carrier


def real_tokens(attention_mask: Any, like: Tensor, past: int | Tensor | None = None) -> Tensor:
    """Return which of `like`'s [batch, tokens] are not padding, from any form of mask that a model is called with."""
    padding = padding_of(attention_mask)
    if padding is None:
        return torch.ones(like.shape[:2], dtype=torch.bool, device=like.device)
    if len(padding) != len(like) or padding.shape[1] < like.shape[1]:
        raise ValueError(f"attention_mask is {list(padding.shape)}, but the input is {list(like.shape[:2])}")
    if past is None or (isinstance(past, int) and past + like.shape[1] >= padding.shape[1]):
        return padding[:, -like.shape[1] :].to(like.device, torch.bool)
    # The mask may be as long as a static cache, whose `past` tokens are counted on the device.
    slots = (past + torch.arange(like.shape[1], device=like.device)).clamp(max=padding.shape[1] - 1)
    return padding.to(like.device, torch.bool)[:, slots]


def padding_of(attention_mask: Any) -> Tensor | None:
    if isinstance(attention_mask, dict) and (counts := attention_mask.get("indexed_attention")) is not None:
        # It counts the real tokens before each slot's edge, after a negative entry for each unfilled slot of the cache.
        slots = torch.arange(counts.shape[1] - 1, device=counts.device) - counts[0, 0]
        return functional.pad(counts.diff(dim=1) > 0, (0, 1))[:, slots.clamp(max=len(slots))]
    if isinstance(attention_mask, dict):  # one mask for each type of layer
        return padding_of(next((mask for mask in attention_mask.values() if mask is not None), None))
    if isinstance(attention_mask, MaskTensor):
        return attention_mask.mask.padding
    if attention_mask is None or (isinstance(attention_mask, Tensor) and attention_mask.ndim == 2):
        return attention_mask
    raise NotImplementedError(ARBITRARY_MASK)


ARBITRARY_MASK = (
    "longctx cannot apply an arbitrary 4D attention mask; "
    "pass a 2D padding mask, and mark packed documents with position_ids or cu_seq_lens_q"
)
NOT_CAUSAL = "longctx patches causal attention over text; images, encoders and bidirectional masks are not supported"
