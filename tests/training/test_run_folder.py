"""A run deletes, renames and overwrites only what longctx wrote, and knows the folders of the first release."""

import errno
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from longctx.cli import main
from longctx.training import loop
from tests.training.runs import flags, read_metrics

OTHER_TRAINERS_LOG = '{"step": 1, "loss": 2.5}\n'


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("stored"), tmp_path, dirs_exist_ok=True, copy_function=shutil.copy)
    monkeypatch.chdir(tmp_path)


def run(folder="run", **keys):
    return main(["train", "recipe.yaml", *flags(output_dir=folder, **keys)])


def put(*names, text="mine"):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return {Path(name): text.encode() for name in names}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def assert_refused(name, capsys, monkeypatch, folder="run", **keys):
    before = contents(folder)
    monkeypatch.setattr(loop, "engine_class", lambda *_: pytest.fail("the weights were loaded"))
    assert run(folder, **keys) == 1
    assert f"{Path(folder, name)} is in the way" in capsys.readouterr().err
    assert contents(folder) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "metrics.jsonl", "resolved_recipe.yaml", "UNFINISHED", ".lock", "final", "final/config.json",
        "adapter/adapter_config.json", "checkpoint-1/trainer_state.json", "checkpoint-3", "eval/step-3/results.json",
    ],
)  # fmt: skip
def test_a_name_that_the_run_needs_is_taken(capsys, monkeypatch, name, overwrite):
    put(f"run/{name}", text=OTHER_TRAINERS_LOG)
    taken = name.rpartition("/")[0] or name
    assert_refused(taken, capsys, monkeypatch, overwrite_output_dir=overwrite)


def test_names_that_the_run_does_not_need_are_left_alone():
    mine = put(
        "run/eval/final/results.json", "run/eval/step-9/results.json", "run/checkpoint-500/model.safetensors",
        "run/checkpoint-501/manifest.json", "run/.download.partial/file", "run/.final.partial/file",
        "run/final/config.json", "run/adapter/adapter_config.json",
    )  # fmt: skip
    for overwrite in (False, True):
        assert run(save_final=False, save_steps=1, save_total_limit=1, overwrite_output_dir=overwrite, seed=1) == 0
        assert mine.items() <= contents("run").items()
    assert Path("run/checkpoint-3/manifest.json").exists()


@pytest.mark.parametrize("name", ["final/notes.txt", "adapter/notes.txt", "checkpoint-2/notes.txt"])
@pytest.mark.parametrize("folder", ["run", "finished"])
def test_a_users_file_in_a_folder_that_would_be_replaced(capsys, monkeypatch, folder, name):
    assert folder == "finished" or run() == 0
    put(f"{folder}/{name}")
    assert_refused(name, capsys, monkeypatch, folder, overwrite_output_dir=True, seed=1)


@pytest.mark.parametrize("folder", ["run", "finished"])
def test_a_model_that_the_user_saved_over_ours(capsys, monkeypatch, folder):
    assert folder == "finished" or run() == 0
    AutoModelForCausalLM.from_pretrained("model").save_pretrained(f"{folder}/final")
    assert_refused("final", capsys, monkeypatch, folder, overwrite_output_dir=True)


def test_a_model_card_that_the_user_wrote(capsys, monkeypatch):
    put("finished/adapter/README.md")
    assert_refused("adapter/README.md", capsys, monkeypatch, "finished", overwrite_output_dir=True)


def test_an_old_checkpoint_goes_and_the_users_file_in_it_stays():
    mine = put("unfinished/checkpoint-2/notes.txt")
    assert run("unfinished", save_steps=1, save_total_limit=1) == 0
    assert contents("unfinished/checkpoint-2") == mine


def test_an_old_checkpoint_that_has_been_changed_is_not_deleted():
    keys = {"save_steps": 1, "max_runtime": 1e-3}
    assert (run(**keys), run(**keys)) == (0, 0)
    put("run/checkpoint-1/metrics.jsonl")
    assert run(**keys) == 0
    assert [path.read_text() for path in Path("run").glob("damaged-checkpoint-1-*/metrics.jsonl")] == ["mine"]


def test_the_first_releases_run_resumes():
    assert run("unfinished") == 0
    got, want = (read_metrics(Path(folder)) for folder in ("unfinished", "finished"))
    assert got[:2] == read_metrics(Path("unfinished/checkpoint-2"))
    assert [step["loss"] for step in got] == pytest.approx([step["loss"] for step in want], rel=1e-3)
    adapters = (load_file(f"{folder}/adapter/adapter_model.safetensors") for folder in ("unfinished", "finished"))
    torch.testing.assert_close(*adapters, atol=1e-3, rtol=0)


def test_the_first_releases_run_is_replaced_when_asked(capsys):
    before = contents("finished")
    assert (run("finished"), contents("finished")) == (1, before)
    assert "already holds a finished run" in capsys.readouterr().err
    keys = {"overwrite_output_dir": True, "seed": 1, "max_steps": 2}
    assert run("finished", max_runtime=1e-3, **keys) == 0  # a stop must not make its final/ a stranger's
    assert run("finished", **keys) == 0
    weights = Path("finished/final/model.safetensors")
    assert weights.read_bytes() != before[weights]
    assert [path.name for path in Path("finished/eval").iterdir()] == ["step-2"]


def test_a_run_can_replace_its_own_base():
    keys = {"model_name_or_path": "finished/final", "overwrite_output_dir": True}
    before = load_file("finished/final/model.safetensors")
    assert run("finished", **keys) == 0
    after = load_file("finished/final/model.safetensors")
    assert [name for name in before if not before[name].equal(after[name])] == [
        "model.layers.0.self_attn.v_proj.weight"
    ]


def test_going_back_sets_later_checkpoints_aside_and_they_still_resume():
    keys = {"save_steps": 1, "save_total_limit": "null", "max_steps": 4, "allow_recipe_change": True}
    assert run("whole", **keys) == 0
    for _ in range(3):
        assert run(max_runtime=1e-3, **keys) == 0
    third = {path.name: content for path, content in contents("run/checkpoint-3").items()}

    assert run(resume_from_checkpoint="run/checkpoint-1", learning_rate=0.5, max_runtime=1e-3, **keys) == 0
    (aside,) = Path("run").glob("superseded-checkpoint-3-*")
    assert {path.name: content for path, content in contents(aside).items()} == third

    assert run(resume_from_checkpoint=aside, **keys) == 0
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-4"]
    got, want = ([step["loss"] for step in read_metrics(Path(folder))] for folder in ("run", "whole"))
    assert got == pytest.approx(want, rel=1e-3)


def test_a_full_disk_names_the_log(capsys, monkeypatch):
    path_open = Path.open

    def failing(path, mode="r", *args, **kwargs):
        if mode == "a":
            raise OSError(errno.ENOSPC, "No space left on device")
        return path_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", failing)
    assert run() == 1
    assert f"cannot write {Path('run/metrics.jsonl')}: [Errno 28]" in capsys.readouterr().err
