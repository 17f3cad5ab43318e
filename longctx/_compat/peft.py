"""What longctx uses of PEFT beyond its public interface."""

from typing import Any


def lora_a_takes_the_input(wrapper: Any) -> bool:
    """Return whether a ParamWrapper's `lora_A` is as wide as its experts' input, and `lora_B` as their output.

    Early releases take every weight to be [experts, in, out]. Remove this when none of them is supported.
    """
    return getattr(wrapper, "_did_swap_in_out_features", False) != wrapper.get_base_layer().is_transposed
