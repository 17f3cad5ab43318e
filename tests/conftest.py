import importlib
import os
import sys
import tempfile

import pytest
import torch

_DATASETS_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _DATASETS_CACHE.name
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the processes that tests start
if not torch.cuda.is_available():
    # Read when Triton is imported: the kernels then run on CPU tensors.
    os.environ.setdefault("TRITON_INTERPRET", "1")
importlib.import_module("tests.without_fla")  # which imports Triton
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _layers_in_pytorch_on_a_cpu(request, monkeypatch):
    """Outside the kernels' own tests a CPU takes the path that users get, not the interpreter."""
    if "kernels" not in request.path.parts[-3:-1]:
        monkeypatch.setattr("longctx_kernels.runtime.INTERPRETED", False)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
