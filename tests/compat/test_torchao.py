"""The private names in `longctx._compat.torchao` still do what longctx needs."""

import pytest
import torch

from longctx._compat.torchao import codes_and_scales, new_moment


def test_new_moments_are_those_of_torchaos_first_step_and_their_tensors_can_be_written():
    large, small = (torch.nn.Parameter(torch.zeros(shape)) for shape in ((64, 64), (8,)))
    optimizer = pytest.importorskip("torchao.optim").AdamW8bit([large, small])
    large.grad = torch.randn_like(large)
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()

    for name, signed in (("exp_avg", True), ("exp_avg_sq", False)):
        theirs, ours = optimizer.state[large][name], new_moment(optimizer, large, signed=signed)
        assert not ours.dequantize().any()
        for target, source in zip(codes_and_scales(ours), codes_and_scales(theirs), strict=True):
            target.copy_(source)
        assert theirs.dequantize().any()
        assert torch.equal(ours.dequantize(), theirs.dequantize())
    assert codes_and_scales(new_moment(optimizer, small, signed=True)) is None
