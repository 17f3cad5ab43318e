"""Llama 4's attention temperature, which grows with a query's distance from the start of its document.

The stock layer counts from the start of the row. So `patch` turns its temperature off, and attention applies this one.
"""

from typing import Any

import torch
from torch import Tensor, nn

SWITCH = "attn_temperature_tuning"  # of the config, and of each attention module


def is_taken_over(attention: nn.Module) -> bool:
    """Return whether a layer has a temperature that `patch` has turned off. Only those without RoPE have one."""
    is_off = vars(attention).get(SWITCH) is False
    return is_off and getattr(attention.config, SWITCH, False) and not attention.use_rope


def scaled(attention: Any, query: Tensor, offsets: Tensor) -> Tensor:
    """Return the queries, [batch, heads, tokens, dim], at the temperature of these [batch, tokens] offsets."""
    steps = torch.floor((offsets.to(query.device).float() + 1) / attention.floor_scale)
    factors = torch.log1p(steps) * attention.attn_scale + 1
    return (query * factors[:, None, :, None]).to(query.dtype)
