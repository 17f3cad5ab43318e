"""A user's mistake is one line unless they ask for its traceback. A bug of longctx's always has one."""

import json
import subprocess
import sys

import pytest

from longctx import atomic
from longctx.cli import main
from longctx.errors import UserError, as_user_error
from tests.training.runs import flags, labelled_rows, save_model, write_rows


@pytest.mark.parametrize(
    ("before", "after", "variable", "shown"),
    [
        ([], [], "", False),
        ([], [], "0", False),
        ([], [], "1", True),
        ([], ["--traceback"], "", True),
        (["--traceback"], [], "", True),
    ],
)
def test_the_traceback_is_shown_only_when_asked_for(tmp_path, monkeypatch, capsys, before, after, variable, shown):
    monkeypatch.setenv("LONGCTX_TRACEBACK", variable)
    (tmp_path / "r.yaml").write_text("seed: [1")
    assert main([*before, "train", str(tmp_path / "r.yaml"), *after]) == 1
    *earlier, last = capsys.readouterr().err.splitlines()
    assert last.startswith("longctx: error: ")
    assert "not valid YAML" in last
    assert bool(earlier) == shown
    assert any("ParserError" in line for line in earlier) == shown  # which `from None` hides


def test_export_takes_the_flag_too(tmp_path, capsys):
    assert main(["export", str(tmp_path), "--output_dir", str(tmp_path), "--traceback"]) == 1
    assert "in open_checkpoint" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("how", ["flag", "variable"])
def test_it_reaches_launched_ranks(tmp_path, monkeypatch, how):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("LONGCTX_TRACEBACK", "1" * (how == "variable"))
    keys = flags(model_name_or_path=tmp_path, dataset=tmp_path / "no.txt", output_dir=tmp_path / "run", num_processes=2)
    command = [sys.executable, "-m", "longctx", "train", *keys, *["--traceback"] * (how == "flag")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "in find_data" in result.stderr  # which only a rank calls


def test_another_librarys_rejection_becomes_a_user_error():
    with pytest.raises(UserError, match="cannot read it: Expecting") as raised, as_user_error("cannot read it"):
        json.loads("{")
    assert isinstance(raised.value.__cause__, json.JSONDecodeError)


def test_a_bug_of_ours_within_as_user_error_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr("longctx.models.loading.build_model", lambda *_: atomic.partial(None))
    keys = {"model_name_or_path": save_model(tmp_path / "m"), "output_dir": tmp_path / "run", "max_length": 32}
    with pytest.raises(AttributeError) as raised:
        main(["train", *flags(**keys, dataset=write_rows(tmp_path / "d.jsonl", labelled_rows(9)), random_init=True)])
    assert raised.traceback[-1].name == "partial"
    assert "load_weights" in [entry.name for entry in raised.traceback]
