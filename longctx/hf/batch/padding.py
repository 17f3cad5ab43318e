"""Moving each row's padding to its end, where recurrent and convolution layers cannot carry it into the document."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from longctx._compat.torch import map_tensors
from longctx.hf.batch.layout import has_gaps


class RightPadding(NamedTuple):
    """Rolls rows that hold one document each."""

    real: Tensor
    leading: Tensor  # [batch, 1] padding tokens before the document

    @staticmethod
    def if_needed(real: Tensor, mixer_name: str) -> RightPadding | None:
        if has_gaps(real):
            raise NotImplementedError(
                f"this model has {mixer_name}, which would count padding inside a row; pad on the left or the right"
            )
        leading = real.byte().argmax(1, keepdim=True)
        return RightPadding(real, leading) if leading.any() else None

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        moved = {name: value for name, value in given.items() if not name.startswith("cu_seq_lens")}
        moved["attention_mask"] = self.real
        positions = moved.pop("position_ids")
        moved = map_tensors(lambda tensor: self._rolled(tensor, self.leading), moved)
        positions = positions.expand(*positions.shape[:-2], *self.real.shape)  # multimodal RoPE has axes in front
        columns = self._columns(self.leading).to(positions.device)
        return moved | {"position_ids": positions.gather(-1, columns.expand_as(positions))}

    def undo(self, output: Any) -> Any:
        return map_tensors(lambda tensor: self._rolled(tensor, -self.leading), output)

    def _rolled(self, tensor: Tensor, steps: Tensor) -> Tensor:
        if tensor.shape[:2] == self.real.shape:
            rows = torch.arange(len(tensor), device=tensor.device)[:, None]
            return tensor[rows, self._columns(steps).to(tensor.device)]
        if tensor.ndim == 2 and len(tensor) == self.real.numel():  # a router's logits
            return self._rolled(tensor.unflatten(0, self.real.shape), steps).flatten(0, 1)
        return tensor

    def _columns(self, steps: Tensor) -> Tensor:
        tokens = self.real.shape[1]
        return (torch.arange(tokens, device=steps.device) + steps) % tokens
