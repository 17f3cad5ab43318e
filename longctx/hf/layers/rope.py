"""Fused RoPE. Models apply it through a function of their module, so attention gets a forward that finds ours."""

import functools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from longctx.hf.layers.probing import agrees
from longctx.hf.overrides import Forward, copy_function, under_decorators
from longctx_kernels.layers import pointwise

_ROPE_FUNCTION = "apply_rotary_pos_emb"
_PROBED_DIM = 16


def with_fused_rope(module: nn.Module) -> Forward | None:
    """Return the forward for `module` with RoPE fused, if it applies RoPE to the two halves of each head."""
    return forward_with_our_rope if under_decorators(type(module).forward, finding_our_rope) else None


def forward_with_our_rope(module: nn.Module, _stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Run the forward of a module that `with_fused_rope` recognised."""
    forward = under_decorators(type(module).forward, finding_our_rope)
    assert forward is not None
    return forward(module, *args, **kwargs)


def finding_our_rope(forward: FunctionType) -> Forward | None:
    """Return a copy of an attention forward that finds our RoPE among its globals.

    Assigning to the real globals would change every model of the family, patched or not.
    """
    names = forward.__globals__
    if _ROPE_FUNCTION in forward.__code__.co_names and (rope := _replacement(names.get(_ROPE_FUNCTION))):
        return copy_function(forward, names | {_ROPE_FUNCTION: rope}, forward.__closure__)
    return None


def _replacement(stock: Any) -> Forward | None:
    for rotates, fused in ((_rotates_q_and_k, _rope_of_q_and_k), (_rotates_one, _rope_of_one)):
        if rotates(stock, _PROBED_DIM):
            return functools.partial(fused, stock, rotates(stock, _PROBED_DIM // 2))
    return functools.partial(_rope_by_half_tables, stock) if _rotates_by_half_tables(stock) else None


def _rotates_q_and_k(function: Forward, width: int) -> bool:
    q, k, (cos, sin) = torch.randn(2, 3, 5, _PROBED_DIM), torch.randn(2, 1, 5, _PROBED_DIM), torch.randn(2, 2, 5, width)
    return agrees(lambda: torch.cat(function(q, k, cos, sin), 1), pointwise.rope_twin(torch.cat([q, k], 1), cos, sin))


def _rotates_by_half_tables(function: Forward) -> bool:
    q, k = torch.randn(2, 3, 5, _PROBED_DIM), torch.randn(2, 1, 5, _PROBED_DIM)
    cos, sin = torch.randn(2, 2, 5, _PROBED_DIM // 2)
    expected = pointwise.rope_twin(torch.cat([q, k], 1), cos.tile(2), sin.tile(2))
    return agrees(lambda: torch.cat(function(q, k, cos, sin), 1), expected)


def _rotates_one(function: Forward, width: int) -> bool:
    x, (cos, sin) = torch.randn(2, 5, 3, _PROBED_DIM), torch.randn(2, 2, 5, width)
    expected = pointwise.rope_twin(x.transpose(1, 2), cos, sin).transpose(1, 2)
    return agrees(lambda: function(x, cos, sin, unsqueeze_dim=2), expected)


def _rope_of_q_and_k(stock: Forward, allows_partial: bool, *args: Any, **kwargs: Any) -> Any:
    """Llama's form, on [batch, heads, tokens, dim]."""
    if len(args) == 4 and not kwargs:
        q, k, cos, sin = args
        if _fits(q, cos, sin, allows_partial) and k.shape[2:] == q.shape[2:]:
            return pointwise.rope_both(q, k, cos, sin)
    return stock(*args, **kwargs)


def _rope_by_half_tables(stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """GPT-OSS's form: Llama's, with each angle given once for both halves of a head."""
    if len(args) == 4 and not kwargs:
        q, k, cos, sin = *args[:2], args[2].tile(2), args[3].tile(2)
        if _fits(q, cos, sin, allows_partial=False) and k.shape[2:] == q.shape[2:]:
            return pointwise.rope_both(q, k, cos, sin)
    return stock(*args, **kwargs)


def _rope_of_one(stock: Forward, allows_partial: bool, *args: Any, **kwargs: Any) -> Any:
    """Gemma 4's form, on one tensor of [batch, tokens, heads, dim]."""
    if len(args) == 3 and kwargs == {"unsqueeze_dim": 2} and args[0].ndim == 4:
        x, cos, sin = args[0].transpose(1, 2), *args[1:]
        if _fits(x, cos, sin, allows_partial):
            return pointwise.rope(x, cos, sin).transpose(1, 2)
    return stock(*args, **kwargs)


def _fits(x: Tensor, cos: Tensor, sin: Tensor, allows_partial: bool) -> bool:
    if x.ndim != 4 or cos.requires_grad or sin.requires_grad:
        return False
    batch, _, tokens, dim = x.shape
    return cos.shape[:-1] in ((1, tokens), (batch, tokens)) and (allows_partial or cos.shape[-1] == dim)
