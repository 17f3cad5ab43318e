"""What longctx uses of transformers' `Trainer` beyond its public interface."""

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType

from torch import Tensor

# The method that adds a micro-batch's tokens, summed over all processes, to `num_input_tokens_seen`.
TRACK_TOKENS = "_track_num_input_tokens"

_MODULE = "transformers.trainer"


def callers_in(module: str) -> Iterator[FrameType]:
    """Yield the frames of `module`'s functions that the running code was called from, the nearest first."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return (frame for frame in frames if frame.f_globals.get("__name__") == module)


def is_called_by_trainer() -> bool:
    """Return whether a `Trainer` is running this code, and so has counted `num_items_in_batch` from the labels.

    Remove this when `Trainer` asks the model which labels are targets.
    """
    return any(callers_in(_MODULE))


def labels_kept_by_trainer() -> Tensor | None:
    """Return the labels that the calling `Trainer` keeps from the model, to compute the loss itself from the logits.

    It does so for label smoothing and `compute_loss_func`. Remove this when it hands them to the model too.
    """
    frames = (frame for frame in callers_in(_MODULE) if frame.f_code.co_name == "compute_loss")
    return next((frame.f_locals.get("labels") for frame in frames), None)
