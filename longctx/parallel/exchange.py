"""Fetching tokens from whichever ranks hold them."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from longctx.parallel.groups import Group
from longctx.parallel.ulysses import all_to_all


class Exchange:
    """Gives each rank the rows that it wants of a tensor that is spread over a group. It is differentiable.

    All ranks build it with the same arguments, and call it in step.

    Args:
        wanted: for each rank, the rows that it wants, on the host. Rows are numbered across the ranks in order, and
            -1 stands for a row of zeros.
        held: for each rank, how many rows it holds.
    """

    def __init__(self, wanted: Sequence[Tensor], held: Sequence[int], group: Group, device: torch.device) -> None:
        self._group, own = group, wanted[group.rank]
        self._zeros = (own < 0).to(device) if (own < 0).any() else None
        if group.size == 1:
            self._places = own.clamp(min=0).to(device)
            return
        wanted = [rows.clamp(min=0) for rows in wanted]
        starts = torch.tensor([0, *itertools.accumulate(held)])
        first, end = starts[group.rank], starts[group.rank + 1]
        sent = [rows[(rows >= first) & (rows < end)] - first for rows in wanted]
        holders = torch.searchsorted(starts, wanted[group.rank], right=True) - 1
        self._sent, self._sent_counts = torch.cat(sent).to(device), [len(rows) for rows in sent]
        self._received_counts = holders.bincount(minlength=group.size).tolist()
        self._places = holders.argsort(stable=True).argsort().to(device)

    def __call__(self, x: Tensor) -> Tensor:
        if self._group.size > 1:
            x = all_to_all(_rows(x, self._sent), self._group, self._sent_counts, self._received_counts)
        x = _rows(x, self._places)
        return x if self._zeros is None else x.masked_fill(self._zeros.view(-1, *[1] * (x.ndim - 1)), 0)


def _rows(x: Tensor, indices: Tensor) -> Tensor:
    """Return `x[indices]`. Unlike indexing, an embedding sums a repeated row's gradients in float32, and repeatably."""
    width = x.shape[1:].numel()
    return functional.embedding(indices, x.reshape(len(x), width)).view(len(indices), *x.shape[1:])
