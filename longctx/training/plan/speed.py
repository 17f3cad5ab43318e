"""The time that a planned step takes, from its FLOPs and the rates that each kind of work has reached on an H100."""

from typing import NamedTuple

import numpy as np

from longctx.hf.mixers.attention import Attention
from longctx.memory.layer_plan import LayerPlan
from longctx.models.flops import ModelFlops

# Shares of the GPU's peak. Those of products include all that lies between them, such as norms and routing.
MATRIX_RATE, EXPERT_RATE, RECURRENCE_RATE = 0.60, 0.33, 0.025
HOPPER_RATE, TRITON_RATE = 0.66, 0.41  # of attention, by backend
DEQUANTIZING_FLOPS = 1300  # that take as long as reading one 4-bit value and writing it in 16 bits
STREAM_FLOPS = 21000  # that take as long as a layer's forward spends on one value of several residual streams
TILE_FLOPS = 2700  # that each further tile costs for one weight of an expert, which it reads again for few rows
TILE_LAUNCH_SECONDS = 0.0135  # that the host needs to launch one tile of a layer's experts, in all its passes


class Work(NamedTuple):
    """The FLOPs that a GPU at its peak would do in the time that a pass takes."""

    forward: float
    step: float


def step_work(
    flops: ModelFlops, rows: np.ndarray, plan: LayerPlan, layers: int, forwards: int, quantized: float, is_hopper: bool
) -> Work:
    """Return the work of a step on documents of the lengths in `rows`, with so many `quantized` weights."""
    tokens, checkpointed = int(rows.sum()), 1 - plan.kept / layers
    attention = sum(mixer.flops_in_as_much_time(rows) for mixer in flops.mixers if isinstance(mixer, Attention))
    recurrences = sum(mixer.flops(rows) for mixer in flops.mixers if not isinstance(mixer, Attention))
    streams = tokens * flops.stream_values
    dequantized = forwards * quantized
    in_tiles = TILE_FLOPS * flops.expert_weights * forwards * checkpointed * (plan.mlp_tiles - 1)
    # For each kind of work: its rate, its forward, its backward, and how often its forward runs again.
    kinds = [
        (MATRIX_RATE, *(tokens * part for part in flops.head), 0),
        (MATRIX_RATE, *(tokens * part for part in flops.dense), checkpointed),
        (EXPERT_RATE, *(tokens * part for part in flops.experts), checkpointed * 2 / 3),  # but for their last product
        (RECURRENCE_RATE, recurrences / 3, 2 * recurrences / 3, checkpointed),
        (1 / (DEQUANTIZING_FLOPS * plan.mlp_tiles), dequantized, dequantized, checkpointed),
        (1 / STREAM_FLOPS, streams, 1.5 * streams, checkpointed),
        # Attention's backward computes the scores again.
        (HOPPER_RATE if is_hopper else TRITON_RATE, attention / 3, 2.5 * attention / 3, plan.recomputed / layers),
    ]
    return Work(
        forward=sum(forward / rate for rate, forward, _, _ in kinds),
        step=in_tiles + sum(((1 + again) * forward + backward) / rate for rate, forward, backward, again in kinds),
    )


def launch_seconds(flops: ModelFlops, plan: LayerPlan, layers: int) -> float:
    """Return the least time of one micro-batch. With small tiles of experts, the GPU waits for the host."""
    return TILE_LAUNCH_SECONDS * plan.mlp_tiles * (layers - plan.kept) if flops.expert_weights else 0.0
