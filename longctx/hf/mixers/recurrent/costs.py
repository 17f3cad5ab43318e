"""What a recurrent mixer costs. `functions.py` and `forwards.py` run it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import nn

from longctx.hf.mixers.base import TokenMixer
from longctx.hf.mixers.recurrent.replacing import CONVOLUTION, DELTA_RULE, KDA, MAMBA, MAMBA2
from longctx.hf.model_info import LayerShape
from longctx.memory.layer_plan import Activations

UNKNOWN = "recurrent layers"

# With the state, for each token: to write and to read it, and in a delta rule to recall what it holds.
_PRODUCTS = {DELTA_RULE: 3, KDA: 3, MAMBA2: 2, MAMBA: 2}
_CHUNK = 64  # tokens, for each of which a scan's backward holds the state and its gradient
_STATE_SIZES = ("head_k_dim", "ssm_state_size", "head_dim")


@dataclass(frozen=True)
class Recurrent(TokenMixer):
    """A convolution, a scan or both, of the kind in `name`. It costs so little that a checkpoint keeps nothing of it.

    The sizes are values for each token. An unknown mixer is taken to need as much memory as a scan.
    """

    channels: int  # that are convolved
    width: int  # of the output, before its projection
    state_size: int  # for each value of that output

    @staticmethod
    def of(kind: str, shape: LayerShape, module: nn.Module) -> Recurrent:
        children, hidden = list(module.children()), shape.hidden_size
        channels = sum(child.in_channels for child in children if isinstance(child, nn.Conv1d))
        outputs = [vars(child)["in_features"] for child in children if getattr(child, "out_features", 0) == hidden]
        state_size = next((getattr(module, name) for name in _STATE_SIZES if hasattr(module, name)), 0)
        return Recurrent(kind, shape, channels, max(outputs, default=hidden), state_size)

    def flops(self, lengths: np.ndarray) -> float:
        # As a recurrence needs them, and twice that in the backward. The chunked kernels do more.
        return 6 * _PRODUCTS.get(self.name, 0) * self.width * self.state_size * float(lengths.sum())

    def kept_bytes(self, value_bytes: int) -> list[int]:
        return []

    def activations(self) -> Activations:
        channels, width, state = self.channels, self.width, self.width * self.state_size
        if self.name == CONVOLUTION:
            return Activations(rest=6 * channels, in_attention=10 * channels, around_mlp=6 * channels)
        # Both sides of the convolution; the output gate, and the output before and after it.
        saved, chunk_states = 2.0 * channels + 3 * width, state / _CHUNK
        if self.name == MAMBA:  # transformers' loop holds several float32 states for every token
            saved += 7 * width + 10 * state
            return Activations(rest=saved, in_attention=saved + 2 * channels + 6 * state, around_mlp=saved)
        # Each kind's further saved values, the peak of its backward beyond those, and what it keeps only without tiles.
        more, working, spare = {
            MAMBA2: (0, channels, chunk_states),
            KDA: (2 * width, 12 * width, 0),  # a decay for each channel, and gradients in float32
        }.get(self.name, (width / 2, 7 * width, 2 * width + chunk_states))
        saved += more
        return Activations(rest=saved, in_attention=saved + working + 2 * chunk_states, around_mlp=saved, in_mlp=spare)
