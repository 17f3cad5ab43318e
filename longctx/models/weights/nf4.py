"""One weight in bitsandbytes' 4 bits: NormalFloat with its scales quantized too, or as a 4-bit base stores it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

BLOCK = 64  # values that share a scale
# Codes are held four bytes to a word. FSDP2 shards only floats before PyTorch 2.12, and on their way it copies 16-bit
# floats through float32, which changes the bits of those that read as NaN.
CODES_DTYPE = torch.float32
_VALUES_AT_ONCE = 2**27  # of a stack of experts, which may be larger than bitsandbytes can index


@dataclass
class FourBitFormat:
    """How a flat tensor of codes stands for a weight. A stack of experts is quantized a few experts at a time."""

    shape: torch.Size
    dtype: torch.dtype
    states: list[QuantState] = field(default_factory=list)  # each piece's scales, once the weight has been quantized

    @property
    def words(self) -> int:
        """The length of the tensor of codes."""
        return -(-sum(self._bytes_of_pieces()) // CODES_DTYPE.itemsize)

    def quantize(self, weight: Tensor, device: torch.device) -> Tensor:
        """Return a weight's codes on `device`, and keep its scales there."""
        from bitsandbytes.functional import quantize_4bit

        pieces = (piece.to(device, self.dtype).contiguous() for piece in self._pieces(weight))
        quantized = [quantize_4bit(p, blocksize=BLOCK, compress_statistics=True, quant_type="nf4") for p in pieces]
        self.states = [state for _, state in quantized]
        return self._as_words(torch.cat([codes for codes, _ in quantized]))

    def adopt(self, codes: Tensor, state: dict[str, Tensor], device: torch.device) -> Tensor:
        """Do as `quantize` does, for a linear layer's weight that bitsandbytes has stored."""
        from bitsandbytes.functional import QuantState

        self.states = [QuantState.from_dict(dict(state), device)]
        return self._as_words(codes.to(device).view(torch.uint8))  # FSDP's users store them as floats

    def dequantize(self, codes: Tensor) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        sizes = self._bytes_of_pieces()
        pieces = codes.view(torch.uint8)[: sum(sizes), None].split(sizes)
        if len(pieces) == 1:
            return dequantize_4bit(pieces[0], self.states[0]).to(self.dtype)
        weight = codes.new_empty(self.shape, dtype=self.dtype)
        for out, piece, state in zip(self._pieces(weight), pieces, self.states, strict=True):
            if out.is_cuda:  # elsewhere bitsandbytes takes no `out`
                dequantize_4bit(piece, state, out=out)
            else:
                out.copy_(dequantize_4bit(piece, state))
        return weight

    def _pieces(self, weight: Tensor) -> tuple[Tensor, ...]:
        return weight.split(max(_VALUES_AT_ONCE // self.shape[1:].numel(), 1)) if weight.ndim == 3 else (weight,)

    def _bytes_of_pieces(self) -> list[int]:
        return [-(-piece.numel() // 2) for piece in self._pieces(torch.empty(self.shape, device="meta"))]

    def _as_words(self, codes: Tensor) -> Tensor:
        return functional.pad(codes.flatten(), (0, self.words * CODES_DTYPE.itemsize - codes.numel())).view(CODES_DTYPE)
