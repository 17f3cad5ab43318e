"""What a run shows and sends: its closing lines, its picture, a notebook's bar, and trackers."""

import shlex
import sys
from unittest import mock

import pytest
import transformers
from accelerate import tracking

from longctx.api import train
from longctx.cli import main
from longctx.errors import UserError
from longctx.training.reporting import progress, summary, trackers


def test_a_run_ends_with_its_loss_and_with_commands_that_work(keys, capsys):
    result = train(**keys, eval_dataset=keys["dataset"], eval_tasks=["loss"])
    *lines, load, _, evaluate = capsys.readouterr().out.splitlines()
    assert any("loss in steps 1 to 2" in line for line in lines)
    assert (result.output_dir / "loss.png").read_bytes().startswith(b"\x89PNG")
    exec(load.strip(), names := {"transformers": transformers})
    assert names["model"].name_or_path == str(result.output_dir / "final")
    assert main(shlex.split(evaluate)[1:]) == 0
    assert f"eval_loss {result.metrics[-1]['eval_loss']:.4f}" in capsys.readouterr().out


def test_only_its_own_picture_is_replaced(keys):
    picture = train(**keys).output_dir / "loss.png"
    first = picture.read_bytes()
    train(**keys | {"max_steps": 1}, overwrite_output_dir=True)
    assert picture.read_bytes() != first
    picture.write_bytes(b"mine")
    assert train(**keys, overwrite_output_dir=True).finished
    assert picture.read_bytes() == b"mine"


@pytest.mark.parametrize("steps", [1, 7, 60, 5000])
def test_the_chart_falls_with_the_loss_and_fits_a_terminal(steps):
    *rows, _ = lines = summary.loss_chart([{"loss": 3 - step / steps} for step in range(steps)])
    assert max(map(len, lines)) <= 80
    assert "".join(rows).count("*") == min(steps, 60)
    starts = [row.index("*") for row in rows if "*" in row]
    assert starts == sorted(starts)


def test_a_notebook_gets_one_bar_that_is_updated_and_then_the_picture(keys, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "IPython.display", ipython := mock.Mock())
    for module in (progress, summary):
        monkeypatch.setattr(module, "in_notebook", lambda: True)
    train(**keys)
    bar, picture = (call.args[0] for call in ipython.display.call_args_list)
    updates = [call.args[0] for call in ipython.display().update.call_args_list]
    assert [output["text/plain"][:3] for output in (bar, *updates)] == ["0/2", "1/2", "2/2"]
    assert picture["image/png"].startswith(b"\x89PNG")
    assert "tokens/s" not in capsys.readouterr().out


@pytest.fixture
def calls(monkeypatch):
    """Replace each of accelerate's trackers by one that checks its signatures and records its calls, by its name."""
    classes = {name: mock.create_autospec(real) for name, real in tracking.LOGGER_TYPE_TO_CLASS.items()}
    for name, fake in classes.items():
        fake.requires_logging_directory = tracking.LOGGER_TYPE_TO_CLASS[name].requires_logging_directory
        fake.return_value.tracker = mock.Mock()
    monkeypatch.setattr(trackers, "LOGGER_TYPE_TO_CLASS", classes)
    monkeypatch.setattr(trackers, "get_available_trackers", lambda: list(classes))
    return classes


def test_every_tracker_of_accelerate_gets_the_runs_name_and_each_step(keys, calls):
    result = train(**keys, report_to="all", run_name="first try")
    for name, fake in calls.items():
        logged = [(call.kwargs["step"], call.args[0]["loss"]) for call in fake.return_value.log.call_args_list]
        assert logged == [(step["step"], step["loss"]) for step in result.metrics]
        fake.return_value.finish.assert_called_once()
        named = [*fake.call_args.args, *fake.call_args.kwargs.values()]
        named += [call.args[0] for call in fake.return_value.tracker.set_name.call_args_list]
        assert name == "tensorboard" or "first try" in named


def test_a_tracker_that_is_unknown_or_not_installed_is_refused(keys, monkeypatch):
    monkeypatch.setattr(trackers, "get_available_trackers", list)
    for name, message in (("mlflow", "pip install mlflow"), ("wand", "report_to takes .*wandb")):
        with pytest.raises(UserError, match=message):
            train(**keys, report_to=name)
