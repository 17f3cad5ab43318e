"""The short depthwise convolution that comes before a scan."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from longctx_kernels.layers.grouped_norm import l2_normalised
from longctx_kernels.recurrent.boundaries import Boundaries
from longctx_kernels.runtime import fuses, say_once, widened

MAX_KERNEL_TAPS = 8  # the kernel holds each tap's weights and input in registers


class Part(NamedTuple):
    """Adjacent channels of a convolution's output, such as a scan's queries."""

    channels: int
    l2norm_dim: int | None = None  # if given, each head of this many channels is normalised after the activation


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, boundaries: Boundaries, *, activation: str | None = None,
    dilation: int = 1,
) -> Tensor:  # fmt: skip
    """Convolve each channel of x [tokens, channels] with its row of `weight` [channels, taps], within each sequence.

    The last tap meets the token itself. `activation` is None, or "silu" or "swish", which are the same.
    """
    (out,) = convolved_parts(x, weight, bias, boundaries, [Part(len(weight))], activation=activation, dilation=dilation)
    return out


def convolved_parts(
    x: Tensor, weight: Tensor, bias: Tensor | None, boundaries: Boundaries, parts: Sequence[Part], *,
    activation: str | None = None, dilation: int = 1,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Return `causal_conv1d`'s output in parts. The kernel writes each as a tensor of its own, as a scan reads it."""
    boundaries = boundaries.beside(x)
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"the causal convolution has no activation {activation!r}")
    if not x.shape[1:] == weight.shape[:-1] == (sum(part.channels for part in parts),):
        raise ValueError(f"a weight {list(weight.shape)} cannot convolve {list(x.shape)} into {list(parts)}")
    if fuses(x):
        if weight.shape[1] <= MAX_KERNEL_TAPS:
            from longctx_kernels.recurrent.triton.convolution import Convolution

            return Convolution.apply(x, weight, bias, boundaries, parts, activation is not None, dilation)
        say_once(f"a convolution of more than {MAX_KERNEL_TAPS} taps runs unfused")
    out = _convolution_twin(x, weight, bias, boundaries, dilation)
    return tuple(part.to(x.dtype) for part in split_into_parts(functional.silu(out) if activation else out, parts))


def split_into_parts(out: Tensor, parts: Sequence[Part]) -> list[Tensor]:
    """Return the parts of a convolution's whole output, each normalised if it asks for that."""
    splits = out.split([part.channels for part in parts], 1)
    return [
        x if dim is None else l2_normalised(x.unflatten(1, (-1, dim))).flatten(1)
        for x, (_, dim) in zip(splits, parts, strict=True)
    ]


def _convolution_twin(x: Tensor, weight: Tensor, bias: Tensor | None, boundaries: Boundaries, dilation: int) -> Tensor:
    x = widened(x)
    out = x * weight[:, -1] if bias is None else x * weight[:, -1] + bias
    for back in range(1, weight.shape[1]):
        shift = back * dilation
        earlier = functional.pad(x, (0, 0, shift, 0))[: len(x)]
        out = out + earlier.where(boundaries.positions[:, None] >= shift, 0) * weight[:, -1 - back]
    return out
