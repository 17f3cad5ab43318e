"""The experts' kernels compile once for all lengths and routings, without a GPU, with whichever Triton is installed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
HERE = Path(__file__).parent


@pytest.mark.parametrize("flags", ["90", *(pytest.param(f, marks=pytest.mark.slow) for f in ("80", "89 fp8", "120"))])
def test_they_fit_in_shared_memory(flags):
    path = os.pathsep.join([str(HERE.parents[1] / "scripts"), os.environ["PYTHONPATH"]])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    command = [sys.executable, HERE / "compile_experts.py", *flags.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    limit = 227 if flags == "90" else 99  # consumer cards have 99 KiB
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > limit * 1024] == []
    hopper = [kernel for kernel in kernels if kernel["kernel"] == "_hopper_product"]
    assert len(hopper) == (4 if flags == "90" else 0)  # gathered or not, for either layout of the weight
    for kernel in hopper:
        assert not kernel["spills"]
        assert not kernel["serialized"]
        assert kernel["shared_bytes"] - kernel["first_barrier_byte"] < 1024  # barriers share no byte with a tile
