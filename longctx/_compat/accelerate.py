"""What longctx uses of accelerate beyond its public interface."""

from accelerate.state import AcceleratorState, PartialState


def has_state() -> bool:
    """Return whether accelerate has already settled this process's device and ranks.

    Remove this when that can be asked of the class: making a `PartialState` to ask it would settle them.
    """
    return bool(PartialState._shared_state)


def reset_state() -> None:
    """Make the next `Accelerator` find its device and ranks anew, rather than assume a process group that has gone.

    Remove this when `Accelerator.end_training` does so.
    """
    AcceleratorState._reset_state(reset_partial_state=True)
