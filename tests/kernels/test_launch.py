"""A cached launch must get the variant that Triton itself would choose."""

from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from longctx_kernels import launch  # noqa: E402
from longctx_kernels.launch import CachedKernel  # noqa: E402


def scaled_copy(from_ptr, to_ptr, stride, count: tl.int32, factor: tl.float32, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(to_ptr + index, tl.load(from_ptr + index * stride, index < count) * factor, index < count)


def test_only_what_triton_does_not_specialise_on_shares_a_variant(monkeypatch):
    kernel, compiled, launched = CachedKernel(scaled_copy, ["count"]), [], []
    variant = SimpleNamespace(launch=lambda grid, args: launched.append((grid, args[3])))
    monkeypatch.setattr(launch, "_Variant", lambda _: variant)

    class Uncompiled:
        def __getitem__(self, grid):
            return lambda *args, **options: compiled.append(1) or "compiled"

    kernel._kernel, x = Uncompiled(), torch.zeros(64)
    kernel[(1,)](x, x, 1, 5, 2.0, 32)
    kernel[(2, 3)](x.clone(), x[4:], 1, 7, 2.0, 32)
    assert (len(compiled), launched) == (1, [((2, 3, 1), 7)])
    for changed in ((x[1:], x, 1, 5, 2.0, 32), (x, x.half(), 1, 5, 2.0, 32), (None, x, 1, 5, 2.0, 32)):
        kernel[(1,)](*changed)
    kernel[(1,)](x, x, 2, 5, 2.0, 32)
    kernel[(1,)](x, x, 1, 5, 2.0, 64)
    kernel[(1,)](x, x, 1, 5, 2.0, 32, num_warps=8)
    assert (len(compiled), len(launched)) == (7, 1)


@pytest.mark.gpu
def test_on_a_gpu():
    kernel, x = CachedKernel(scaled_copy, ["count"]), torch.randn(4096, device="cuda")
    for start, stride, count in [(0, 1, 1024), (0, 1, 1), (0, 1, 16), (0, 1, 999), (1, 1, 999), (0, 3, 999)] * 2:
        out = torch.zeros(1024, device="cuda")
        kernel[(1,)](x[start:], out, stride, count, 2.0, 1024)
        assert torch.equal(out[:count], 2 * x[start::stride][:count])
        assert not out[count:].any()
