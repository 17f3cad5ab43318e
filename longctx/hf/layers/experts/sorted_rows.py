"""Llama 4's kind of MoE, which is outside the experts interface.

Its block hands every token to every expert, times a score that is zero for all but the chosen ones, and its experts
take those rows sorted by expert. The fused block hands over the chosen rows alone.
"""

from typing import Any

import torch
from torch import Tensor, nn

from longctx._compat.torch import child_slots, parameter_slots, shallow_copy
from longctx.hf.layers.experts.forward import as_experts
from longctx.hf.layers.experts.interface import takes_sorted_rows
from longctx.hf.layers.probing import agrees
from longctx.hf.overrides import Forward, has_own_forward


def as_block_of_all_experts(block: Any) -> Forward | None:
    """Return the forward for `block`, if it runs all its experts on inputs that are scaled by the router's scores."""
    if child_slots(block).keys() != {"experts", "router", "shared_expert"}:
        return None
    experts = block.experts.get_base_layer() if hasattr(block.experts, "get_base_layer") else block.experts
    if not takes_sorted_rows(experts) or has_own_forward(experts) or as_experts(experts) is None:
        return None
    count, hidden = experts.num_experts, experts.hidden_size
    router = shallow_copy(block.router, parameters=parameter_slots(nn.Linear(hidden, count, bias=False)))
    children = {"experts": _ProbeExperts(count), "router": router, "shared_expert": nn.Softsign()}
    probe, x = shallow_copy(block, children=children).train(), torch.randn(2, 3, hidden)
    same = agrees(lambda: torch.cat(probe.forward(x), 1), lambda: torch.cat(_forward(probe, probe.forward, x), 1))
    return _forward if same else None


def _forward(block: Any, _stock: Forward, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    scores, logits = block.router(x)
    scores, chosen = scores.topk(block.top_k)
    rows = (x[:, None] * scores[:, :, None]).flatten(0, 1)
    shared = block.shared_expert(x)
    routed = block.experts(rows, chosen.view(-1, 1), rows.new_ones(len(rows), 1))
    return shared + (routed if block.top_k == 1 else routed.unflatten(0, chosen.shape).sum(1)), logits


class _ProbeExperts(nn.Module):
    """Cheap experts that differ from each other, and take their rows in either way."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def forward(self, rows: Tensor, chosen: Tensor | None = None, _weights: Tensor | None = None) -> Tensor:
        if chosen is None:
            chosen = torch.arange(self._count).repeat_interleave(len(rows) // self._count)[:, None]
        return rows.tanh() * (1 + chosen)
