"""Every launcher, with the shipped configurations: five rows on two data-parallel ranks give one process's step."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.training.runs import (
    ONE_SGD_STEP,
    assert_took_the_large_batchs_step,
    flags,
    labelled_rows,
    save_model,
    write_rows,
)

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture
def start(tmp_path, monkeypatch):
    rows = labelled_rows(60, 3, 41, 15, 2)
    base = {"model_name_or_path": save_model(tmp_path / "model"), "dataset": write_rows(tmp_path / "d.jsonl", rows)}
    base |= ONE_SGD_STEP | {"max_length": 64, "packing": False, "gradient_accumulation_steps": 3, "output_dir": "run"}
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def start(*command, **keys):
        result = subprocess.run([*command, *flags(**base | keys)], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert_took_the_large_batchs_step(tmp_path / "run", rows)
        return yaml.safe_load((tmp_path / "run/resolved_recipe.yaml").read_text()) | {"printed": result.stdout}

    return start


def test_num_processes(start):
    run = start(sys.executable, "-m", "longctx", "train", num_processes=2)
    assert "data parallel 2" in run["printed"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_accelerate(start, port, engine):
    options = flags(config_file=RECIPES / f"accelerate/{engine}.yaml", num_processes=2, mixed_precision="no")
    run = start("accelerate", "launch", *options, "--main_process_port", port, "-m", "longctx", "train")
    assert run["engine"] == engine
    assert "data parallel 2" in run["printed"]


@pytest.mark.slow
def test_deepspeed(start, tmp_path, port):
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    options = ["--no_ssh_check", *flags(hostfile="hosts", master_addr="127.0.0.1", master_port=port)]
    run = start("deepspeed", *options, "--module", "longctx", "train", deepspeed=RECIPES / "deepspeed/zero2.json")
    assert run["engine"] == "zero2"
    assert "data parallel 2" in run["printed"]


@pytest.mark.slow
def test_the_slurm_example_starts_torchrun_on_two_machines(start, tmp_path, monkeypatch, port):
    srun = 'test "$2" = --cpus-per-task=64 || exit 9; shift 2; "$@" & "$@" && wait $!'
    stand_ins = {"scontrol": "echo 127.0.0.1", "srun": srun}
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"JOB_NODELIST": "a,b", "NNODES": "2", "GPUS_ON_NODE": "1", "JOB_ID": "7", "CPUS_PER_TASK": "64"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("MASTER_PORT", port)
    run = start("bash", RECIPES / "slurm/train.sbatch", engine="fsdp")
    assert "The check passed" in run["printed"]
    assert "data parallel 2" in run["printed"]
