"""The private names in `longctx._compat.foreach` still do what longctx needs."""

import pytest
import torch

from longctx._compat.foreach import scale_in_place, total_norm


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_norm_of_mixed_and_empty_tensors_has_float32s_precision(device):
    tensors = [torch.randn(300, 7).bfloat16().to(device), torch.randn(5).to(device), torch.empty(0, 3, device=device)]
    exact = torch.cat([tensor.double().flatten() for tensor in tensors]).norm().item()
    assert total_norm(tensors).item() == pytest.approx(exact, rel=1e-5)


def test_scaling_is_in_place():
    tensors = [torch.ones(3), torch.full((2,), 4.0).bfloat16()]
    scale_in_place(tensors, 0.5)
    assert [tensor.tolist() for tensor in tensors] == [[0.5] * 3, [2.0] * 2]
