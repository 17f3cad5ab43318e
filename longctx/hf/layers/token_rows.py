"""Training a few rows of a frozen embedding and head, for tokens that the base model has never learnt.

The frozen matrices stay as they are, and a small parameter holds what is added to those rows. PEFT's own
`trainable_token_indices` would copy both matrices, and compute their whole gradients, in every pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from longctx_kernels.layers.cross_entropy import RowDeltas

DELTAS = "lora_row_deltas"  # the parameter's name, by which engines treat it as a part of the adapter


class HeadWithRowDeltas(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return row_deltas_of(self).add_to(super().forward(hidden), hidden)


def train_rows(module: nn.Embedding | nn.Linear, tokens: Sequence[int], tied_to: nn.Module | None = None) -> None:
    """Make the rows of `tokens`, which are sorted, trainable. A head that is `tied_to` an embedding shares its own."""
    width = module.in_features if isinstance(module, nn.Linear) else module.embedding_dim
    device = module.weight.device
    deltas = getattr(tied_to, DELTAS) if tied_to else nn.Parameter(torch.zeros(len(tokens), width, device=device))
    module.register_parameter(DELTAS, deltas)
    module.register_buffer("trained_tokens", torch.tensor(tokens, device=device), persistent=False)
    if isinstance(module, nn.Linear):
        module.__class__ = HeadWithRowDeltas
    else:
        module.forward = functools.partial(_embed, module, module.forward)  # type: ignore[method-assign]


def row_deltas_of(module: nn.Module) -> RowDeltas:
    return RowDeltas(module.get_buffer("trained_tokens"), getattr(module, DELTAS))


def _embed(embedding: nn.Embedding, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with _AddingRows(row_deltas_of(embedding)):
        return stock(*args, **kwargs)


class _AddingRows(TorchFunctionMode):
    """Adds the deltas at the lookup itself, since an embedding module may go on to scale or normalize its rows."""

    def __init__(self, rows: RowDeltas) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not functional.embedding:
            return result
        (tokens, deltas), ids = self._rows, args[0].contiguous()
        slots = torch.searchsorted(tokens, ids).clamp(max=len(tokens) - 1)
        return result + functional.embedding(slots, deltas.to(result.dtype)) * (tokens[slots] == ids).unsqueeze(-1)
