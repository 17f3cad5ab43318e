"""Both GPU backends compile, on a machine without a GPU, with whichever Triton is installed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


def compiled(*flags):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT / "kernels")}
    command = [sys.executable, ROOT / "scripts/inspect_kernels.py", *flags, "--tokens", "256", "1", "16", "1001"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("flags", "backward"),
    [
        ("--dim 128", ["_key_gradients", "_postprocess"]),
        ("--dim 128 --fp8", ["_key_gradients", "_postprocess"]),
        pytest.param(
            "--dim 64 --dtype float16 --softcap 30 --deterministic",
            ["_key_gradients", "_query_gradient"],
            marks=pytest.mark.slow,
        ),
        ("--dim 64 --fp8 --softcap 30", ["_key_gradients", "_postprocess"]),  # nearly fills shared memory
        ("--dim 256", ["_key_gradients_256", "_query_gradient"]),
        pytest.param("--dim 64 --value-dim 256", ["_key_gradients_256", "_query_gradient"], marks=pytest.mark.slow),
        pytest.param("--dim 256 --selected", ["_key_gradients_256", "_query_gradient"], marks=pytest.mark.slow),
        ("--dim 512", ["_write_weights", "_multiply_weights"]),
        pytest.param("--dim 320 --softcap 30", ["_write_weights", "_multiply_weights"], marks=pytest.mark.slow),
    ],
)
def test_hopper_compiles_once_for_all_lengths(flags, backward):
    kernels = compiled("--backend", "hopper", *flags.split())
    assert sum(kernel["kernel"] == "_quantize" for kernel in kernels) == (3 if "fp8" in flags else 0)
    kernels = [kernel for kernel in kernels if kernel["kernel"] not in ("_quantize", "_set_bits")]
    forward = "_wide_forward" if "_write_weights" in backward else "_forward"
    assert [kernel["kernel"] for kernel in kernels] == [forward, "_preprocess", *backward]
    assert all(kernel["shared_bytes"] <= 227 * 1024 for kernel in kernels)
    assert not any(kernel["serialized"] for kernel in kernels)
    assert not any(kernel["overwritten_operands"] for kernel in kernels if kernel["kernel"] == "_key_gradients_256")
    for kernel in kernels:  # barriers come after all tiles, and share no byte with one
        if kernel["kernel"] not in ("_preprocess", "_postprocess"):
            assert kernel["shared_bytes"] - kernel["first_barrier_byte"] < 1024


@pytest.mark.parametrize(
    "flags",
    [
        "--arch 90 --dim 128",
        pytest.param("--arch 90 --dim 256 --softcap 30", marks=pytest.mark.slow),
        "--arch 80 --dim 64 --dtype float16 --dropout-and-alibi",
        pytest.param("--arch 80 --dim 128", marks=pytest.mark.slow),
        pytest.param("--arch 80 --dim 256", marks=pytest.mark.slow),
        pytest.param("--arch 80 --dim 256 --dtype float32", marks=pytest.mark.slow),
    ],
)
def test_triton_compiles_once_for_all_lengths(flags):
    kernels = compiled("--backend", "triton", *flags.split())
    assert [kernel["kernel"] for kernel in kernels] == ["_forward", "_query_gradient", "_key_value_gradients"]
    limit = 227 if "90" in flags else 99  # consumer cards have 99 KiB
    assert all(kernel["shared_bytes"] <= limit * 1024 for kernel in kernels)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--dim 256", "--dim 256 --dtype float32", "--dim 192 --value-dim 128"])
def test_selected_keys_compile_once_and_fit_any_gpu(flags):
    kernels = compiled("--backend", "triton", "--arch", "80", "--selected", *flags.split())
    assert len(kernels) == 10  # two masks, three dense kernels, two of the indexer, and three that gather
    assert all(kernel["shared_bytes"] <= 99 * 1024 for kernel in kernels)


def test_decoding_compiles_once_for_all_lengths():
    kernels = compiled("--backend", "decoding", "--arch", "80", "--softcap", "30")
    assert [kernel["kernel"] for kernel in kernels] == ["_decode", "_merge", "_append", "_decode"]
    assert all(kernel["shared_bytes"] <= 99 * 1024 for kernel in kernels)
