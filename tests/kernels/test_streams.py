"""The gated mean of residual streams against float64."""

import pytest
import torch

from longctx_kernels.layers.streams import gated_mean
from tests.kernels.oracle import gpu, needs_interpreter


@pytest.mark.parametrize(
    ("device", "dtype"),
    [pytest.param("cpu", torch.float32, marks=needs_interpreter), pytest.param("cuda", torch.bfloat16, marks=gpu)],
)
@pytest.mark.parametrize("shape", [(2, 3, 4, 2048), (5, 3, 1100)])
def test_the_mean_and_both_gradients(device, dtype, shape):
    inputs = [x.requires_grad_() for x in (4 * torch.randn(2, *shape, device=device)).to(dtype)]
    gate, streams = wide = [x.detach().double().requires_grad_() for x in inputs]
    got, want = gated_mean(*inputs), (streams / (1 + torch.exp(-gate))).mean(-2)
    d_out = torch.randn_like(got)
    found = got, *torch.autograd.grad(got, inputs, d_out)
    for ours, exact in zip(found, (want, *torch.autograd.grad(want, wide, d_out.double())), strict=True):
        assert (ours - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm()
