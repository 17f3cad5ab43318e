"""What longctx uses of PEFT beyond its public interface."""

from typing import Any


def lora_a_takes_the_input(wrapper: Any, is_transposed: bool) -> bool:
    """Return whether a ParamWrapper's `lora_A` is as wide as its experts' input, and `lora_B` as their output.

    PEFT guesses a weight's layout, in early releases and for Llama 4 wrongly. Remove this when it says what it took.
    """
    return getattr(wrapper, "_did_swap_in_out_features", False) != is_transposed
