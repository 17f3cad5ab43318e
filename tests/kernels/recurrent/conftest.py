import pytest


@pytest.fixture(autouse=True)
def _layers_in_pytorch_on_a_cpu():
    """These are kernels' own tests, so they keep Triton's interpreter."""
