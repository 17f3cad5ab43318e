"""Reading a layer's input from several residual streams."""

import torch
from torch import Tensor

from longctx_kernels.runtime import fuses, launch_bound


def gated_mean(gate: Tensor, streams: Tensor) -> Tensor:
    """Return the mean of sigmoid(gate) * streams over the streams. Both are [..., streams, width]."""
    if launch_bound(gate) or not fuses(gate) or gate.dtype != streams.dtype:
        return gated_mean_twin(gate, streams)
    from longctx_kernels.layers.triton.streams import GatedMean

    return GatedMean.apply(gate.contiguous(), streams.contiguous())


def gated_mean_twin(gate: Tensor, streams: Tensor) -> Tensor:
    """`gated_mean` in plain PyTorch."""
    return (torch.sigmoid(gate) * streams).mean(-2)
