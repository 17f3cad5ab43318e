"""What the experts' backends share: the order of the routed rows, and the operations on them.

Each of a token's choices of an expert becomes a row, and the rows are sorted by expert. A backend may pad each
expert's rows to whole tiles. A padding row reads zeros for its token, and has a routing weight of zero.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from longctx_kernels.experts.activation import Activation


class Routing(NamedTuple):
    """Integer tensors on the device. Their sizes do not depend on what the router chose."""

    tokens: Tensor  # [rows]: each row's token, or -1 for padding
    choices: Tensor  # [rows]: each row's place in the flattened [tokens, top_k] choices, or -1 for padding
    rows: Tensor  # [tokens, top_k]: each choice's row, or -1 if it names no expert
    starts: Tensor  # [experts + 1]: each expert's first row. Rows from `starts[-1]` on are never read or written
    tile_experts: Tensor  # [tiles]: each tile's expert


class Update(NamedTuple):
    """A low-rank term of a product: each row of `low_rank` times its expert's `factor`."""

    low_rank: Tensor  # [rows, rank]
    factor: Tensor  # [experts, rank, columns]


class Backend(Protocol):
    """An operand that is `gathered` has a row for each token, which the operation reads in the routed order."""

    RANK_MULTIPLE: int  # that an update's rank must be

    def route(self, chosen: Tensor, experts: int) -> Routing:
        """Sort the [tokens, top_k] choices by expert, and within an expert by token."""

    def multiply(
        self, routing: Routing, x: Tensor, weight: Tensor, gathered: bool, update: Update | None, fp8: bool
    ) -> Tensor:
        """Return each row times its expert's [inner, columns] `weight`, plus the `update`."""

    def sum_outer_products(
        self, routing: Routing, left: Tensor, right: Tensor, gathered: tuple[bool, bool], dtype: torch.dtype
    ) -> Tensor:
        """Return `left.T @ right` over each expert's rows, which is zero for an expert that has none."""

    def activate(self, projected: Tensor, scales: Tensor | None, activation: Activation) -> Tensor:
        """Return each row's activation times its scale. Unlike the others, this operation is differentiable."""

    def combine(self, routing: Routing, rows: Tensor) -> Tensor:
        """Return the sum of each token's rows."""
