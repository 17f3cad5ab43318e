"""What one step of a selection consists of. `torch.py` and `triton.py` each implement `select(panel, out)`."""

from typing import NamedTuple

from torch import Tensor


class Panel(NamedTuple):
    """Consecutive queries, and the keys that their spans touch. All bounds count from the first of all keys."""

    q: Tensor  # [queries, heads, dim]
    weights: Tensor | None  # [queries, heads], in float32 or wider
    lo: Tensor  # [queries], int32
    hi: Tensor
    gaps: Tensor | None  # [queries, 2], int32: the keys within its span that a query passes over
    k: Tensor  # [keys, dim]
    first_key: int
