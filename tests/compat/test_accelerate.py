"""The private names in `longctx._compat.accelerate` still do what longctx needs."""

import torch
from accelerate import Accelerator

from longctx._compat.accelerate import has_state, reset_state


def test_accelerates_state_can_be_seen_and_reset():
    reset_state()
    assert not has_state()
    Accelerator(cpu=True, mixed_precision="bf16")
    assert has_state()
    reset_state()
    assert not has_state()
    # With its earlier state, accelerate would refuse another precision or device.
    assert Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no").mixed_precision == "no"
    reset_state()
