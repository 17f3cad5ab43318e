"""Ctrl-C and a hang-up, sent as a terminal sends them: to the command's whole process group."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.parallel.ranks import in_processes
from tests.training.resuming import assert_same_run, checkpoints, run, unbroken
from tests.training.runs import flags, labelled_rows, read_metrics, save_model, write_rows

# Every Python process of the command imports it. From step 2 on, a step waits for as long as the file `hold` exists.
HOLDING = """
import os, sys, time
if "RANK" in os.environ or os.environ.get("ALONE"):
    from longctx.training.engines import Engine
    train_step = Engine.train_step
    def holding(engine, step, objective, learning_rate):
        while step.number > 1 and os.path.exists("hold"):
            open(f"held-{engine.distributed.rank}", "w").close()
            time.sleep(0.05)
        return train_step(engine, step, objective, learning_rate)
    Engine.train_step = holding
"""


@pytest.fixture
def keys(tmp_path):
    return {
        "model_name_or_path": save_model(tmp_path / "model"), "output_dir": tmp_path / "run", "max_steps": 4,
        "dataset": write_rows(tmp_path / "d.jsonl", labelled_rows(20, 23, 31, 15)), "max_length": 32,
        "dtype": "float32",
    }  # fmt: skip


def test_ctrl_c_and_a_hang_up_save_and_say_so(keys, capsys):
    former = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        assert (run(keys, 1, signal.SIGINT), checkpoints(keys)) == (130, [1])
        assert (run(keys, 2, signal.SIGHUP), checkpoints(keys)) == (129, [1, 2])
        printed = capsys.readouterr()
        assert "SIGINT: saving a checkpoint at the end of this step" in printed.err
        assert f"Saved {keys['output_dir'] / 'checkpoint-2'}" in printed.out
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert run(keys, 3, signal.SIGHUP) == 0
    finally:
        signal.signal(signal.SIGHUP, former)
    assert_same_run(keys["output_dir"], unbroken(keys))


def twice_while_no_handler_can_run(_):
    import ctypes
    import threading

    from longctx.commands.signals import SignalCatcher

    def press():
        for _ in range(2):
            time.sleep(0.3)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    with SignalCatcher() as signals:
        signals.catch_terminating(announce=False)
        threading.Thread(target=press).start()
        ctypes.CDLL(None).sleep(60)  # as in a long backward pass


def test_a_second_ctrl_c_does_not_wait_for_the_backward_pass():
    with pytest.raises(Exception, match="exit code 130"):
        in_processes(1, twice_while_no_handler_can_run)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.05)


@contextlib.contextmanager
def held_in_step_2(launcher, keys, folder, **streams):
    (folder / "sitecustomize.py").write_text(HOLDING)
    (folder / "hold").touch()
    python_path = os.pathsep.join([str(folder), *sys.path])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": python_path, "ALONE": "1" * (not launcher)}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "--"]
    command = [sys.executable, *(torchrun if launcher == "torchrun" else ["-m"]), "longctx", "train"]
    command += flags(**keys, num_processes=2 if launcher else 1)
    with subprocess.Popen(
        command, cwd=folder, env=environment, start_new_session=True, text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL), **streams,
    ) as process:  # fmt: skip
        try:
            wait_for((folder / "held-0").exists, process)
            descendants = psutil.Process(process.pid).children(recursive=True)
            yield process
        finally:
            (folder / "hold").unlink(missing_ok=True)
    _, left = psutil.wait_procs(descendants, timeout=10)
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in left)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [None, "num_processes", "torchrun"])
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c(keys, tmp_path, launcher, presses):
    log = tmp_path / "log"
    with log.open("w") as errors, held_in_step_2(launcher, keys, tmp_path, stderr=errors) as process:
        os.killpg(process.pid, signal.SIGINT)
        wait_for(lambda: "Ctrl-C again" in log.read_text(), process)
        time.sleep(1.5)
        if presses == 2:
            os.killpg(process.pid, signal.SIGINT)
            process.wait(20)
    assert checkpoints(keys) == ([2] if presses == 1 else [])
    if launcher != "torchrun":
        assert process.returncode == 130
        assert "Traceback" not in log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [None, "num_processes"])
@pytest.mark.parametrize(("output", "number"), [(pty.openpty, signal.SIGHUP), (os.pipe, signal.SIGINT)])
def test_the_checkpoint_is_saved_though_the_terminal_or_tee_has_gone(keys, tmp_path, launcher, output, number):
    reader, writer = output()
    with held_in_step_2(launcher, keys, tmp_path, stdout=writer, stderr=writer) as process:
        os.close(reader)
        os.close(writer)
        os.killpg(process.pid, number)
        time.sleep(1.5)
    assert (process.returncode, checkpoints(keys)) == (128 + number, [2])
    assert len(read_metrics(keys["output_dir"])) == 2
