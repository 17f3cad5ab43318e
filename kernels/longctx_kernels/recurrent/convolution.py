"""The short depthwise convolution that comes before a scan."""

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels.recurrent.boundaries import Boundaries


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, boundaries: Boundaries, *, activation: str | None = None,
    dilation: int = 1,
) -> Tensor:  # fmt: skip
    """Convolve each channel of x [tokens, channels] with its row of `weight` [channels, taps], within each sequence.

    The last tap meets the token itself. `activation` is None, or "silu" or "swish", which are the same.
    """
    boundaries.check(x)
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"the causal convolution has no activation {activation!r}")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    out = wide * weight[:, -1] if bias is None else wide * weight[:, -1] + bias
    for back in range(1, weight.shape[1]):
        shift = back * dilation
        earlier = functional.pad(wide, (0, 0, shift, 0))[: len(x)]
        out = out + earlier.where(boundaries.positions[:, None] >= shift, 0) * weight[:, -1 - back]
    return (functional.silu(out) if activation else out).to(x.dtype)
