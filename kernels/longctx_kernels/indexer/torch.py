"""The selection in plain PyTorch, for CPUs and wherever Triton is missing."""

import torch
from torch import Tensor

from longctx_kernels.indexer.contract import Panel
from longctx_kernels.runtime import widened

QUERY_TILE = 128


def select(panel: Panel, out: Tensor) -> None:
    """Write the panel's selected keys into `out`, which is filled with -1."""
    lo, hi = panel.lo.cpu(), panel.hi.cpu()
    for first in range(0, len(out), QUERY_TILE):
        rows = slice(first, first + QUERY_TILE)
        start, stop = int(lo[first]), int(hi[rows][-1])
        keys = torch.arange(start, stop, device=out.device)
        hidden = (keys < panel.lo[rows, None]) | (keys >= panel.hi[rows, None])
        if panel.gaps is not None:
            hidden |= (keys >= panel.gaps[rows, :1]) & (keys < panel.gaps[rows, 1:])
        scores = _scores(panel, rows, slice(start - panel.first_key, stop - panel.first_key))
        ranking = scores.nan_to_num_().masked_fill_(hidden, -torch.inf).argsort(dim=1, descending=True, stable=True)
        best = ranking[:, : out.shape[1]]
        chosen = keys[best].masked_fill(hidden.gather(1, best), stop).sort(1).values
        out[rows, : chosen.shape[1]] = chosen.masked_fill(chosen == stop, -1)


def _scores(panel: Panel, rows: slice, keys: slice) -> Tensor:
    q, k = widened(panel.q[rows]), widened(panel.k[keys])
    scores = q.new_zeros(len(q), len(k))
    for head in range(q.shape[1]):
        products = (q[:, head] @ k.T).relu_()
        scores += products if panel.weights is None else products.mul_(panel.weights[rows, head, None])
    return scores
