"""Which files of a folder or a pattern are trained on."""

import json
from pathlib import Path

import pytest

from longctx.config import Recipe, Source
from longctx.data.report import summary
from longctx.data.sources import find_sources
from longctx.errors import UserError
from tests.data.loading import lines
from tests.training.runs import save_model, train

ROW = lines({"text": "a"})


@pytest.fixture
def taken(tmp_path, monkeypatch):
    """Writes files into the working folder, and returns those that a recipe would train on."""
    monkeypatch.chdir(tmp_path)

    def taken(files, dataset=".", **keys):
        for name in files:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(files[name] if isinstance(files, dict) else ROW if "json" in name else "a")
        found = find_sources(Recipe(model_name_or_path="m", dataset=dataset, **keys))
        return [file.as_posix() for one in found for file in one.formats]

    return taken


@pytest.mark.parametrize("dataset", ["d", "d/*.jsonl", "d/**", ["d/a.jsonl", "d/test.jsonl"]])
@pytest.mark.parametrize("held_out", ["d/test.jsonl", "d/../d/t*.jsonl", Source(path="d", split="test")])
def test_what_eval_dataset_names_is_not_trained_on(taken, dataset, held_out):
    assert taken(["d/a.jsonl", "d/test.jsonl"], dataset, eval_dataset=held_out) == ["d/a.jsonl"]


def test_a_link_to_a_held_out_file_is_held_out(taken):
    taken(["d/a.jsonl", "b.jsonl"])
    Path("d/link.jsonl").symlink_to("../b.jsonl")
    assert taken([], "d", eval_dataset="b.jsonl") == ["d/a.jsonl"]
    with pytest.raises(UserError, match="all of dataset's files are held out"):
        taken([], "d/a.jsonl", eval_dataset="d")


@pytest.mark.parametrize(
    "files",
    [
        ["train.jsonl", "test.jsonl"],
        ["training/a.txt", "validation/a.txt"],
        ["training/a.md", "testing/b.md"],
        ["chat.jsonl", "chat_val.jsonl"],
        ["trainData.json", "testData.json"],
        ["train-00000-of-00002.jsonl", "held-out.jsonl"],
        ["wiki.train.raw", "wiki.valid.raw"],
        ["corpus.txt", "test.txt"],
    ],
    ids=str,
)
@pytest.mark.parametrize("dataset", [".", "**/*.*", "*"])
def test_a_folder_or_a_pattern_with_several_splits_is_refused(taken, files, dataset):
    with pytest.raises(UserError, match=f"several splits, such as {files[1]}"):
        taken(files, dataset)


def test_a_pattern_that_the_shell_expanded_is_refused_too(taken):
    files = ["test.jsonl", "train.jsonl"]
    with pytest.raises(UserError, match="several splits"):
        taken(files, files)
    assert taken(files, [Source(path="test.jsonl", split="test"), "train.jsonl"]) == files


def test_a_split_may_be_named_by_a_synonym(taken):
    files = ["training/a.txt", "val/a.txt"]
    assert [taken(files, Source(path=".", split=split)) for split in ("train", "validation")] == [files[:1], files[1:]]


@pytest.mark.parametrize(
    "files",
    [["eval/loss.py", "tests/test_a.py", "train/loop.py"], ["chat.jsonl", "unit_test_writing.jsonl"], ["a_test.jsonl"]],
    ids=str,
)
def test_names_that_are_no_split(taken, files):
    assert taken(files) == files


@pytest.mark.parametrize(
    "other",
    ["a.jsonl.bak", "a.jsonl~", "#a.jsonl#", "~$a.csv", "a copy.jsonl", "a - Copy (2).jsonl", "a (1).jsonl",
     "a_old.jsonl", "backup/a.jsonl", "prepare.py", "run.sh", "make_jsonl.ipynb", "requirements.txt", "Thumbs.db",
     "nohup.out", "a.zip"],
)  # fmt: skip
def test_what_lies_beside_rows_is_skipped_and_named(load, other):
    said = summary(load({"a.jsonl": ROW, other: ROW}), 16)
    assert "1 documents" in said
    assert "took 1 file: a.jsonl\n  skipped 1 (" in said
    assert other.split("/")[0] in said


@pytest.mark.parametrize("translation", [{"ok": "OK"}, {"text": "Text", "messages": {"hello": "Hello"}}])
def test_one_json_file_does_not_make_source_code_a_folder_of_rows(taken, translation):
    files = {"README.md": "a", "a.py": "a", "locales/en.json": json.dumps(translation), "logo.png": "a"}
    assert taken(files) == ["README.md", "a.py"]


@pytest.mark.parametrize("rows", ['[{"body": "a"}]', '{"data": [{"body": "a"}]}', '[{"text": a'])
def test_rows_that_cannot_be_read_do_not_make_the_script_beside_them_the_data(taken, rows):
    assert taken({"a.json": rows, "prepare.py": "a" * 99}) == ["a.json"]


def test_a_few_rows_in_much_code_are_ambiguous(taken):
    with pytest.raises(UserError, match="far more code"):
        taken([*(f"{number}.py" for number in range(20)), "fixture.jsonl"])


@pytest.mark.parametrize(("dataset", "output_dir"), [(".", "runs/a"), (".", "."), ("**/*.jsonl", "runs/a")])
def test_a_run_resumes_from_a_folder_that_holds_its_own_output(taken, dataset, output_dir):
    taken({"a.jsonl": lines(*[{"input_ids": [5, 6, 7]}] * 3), "recipe.yaml": "dataset: ."})
    keys = {"model_name_or_path": save_model(Path("model")), "dataset": dataset, "max_length": 4, "max_steps": 2}
    assert len(train(Path(output_dir), **keys, max_runtime=1e-3)) == 1
    assert [step["step"] for step in train(Path(output_dir), **keys)] == [1, 2]
    assert taken([], dataset) == ["a.jsonl"]


def test_held_out_files_may_have_any_names(taken):
    assert taken(["a.jsonl", "held/b.jsonl", "held/test.jsonl"], eval_dataset="held") == ["a.jsonl"]


def test_one_object_a_file_beside_a_script_is_rows(taken):
    assert taken({"1.json": ROW, "2.json": ROW, "prepare.py": "a"}) == ["1.json", "2.json"]


def test_an_empty_file_among_others_is_counted(load):
    assert "files without a row: 1, first in" in summary(load({"a.jsonl": ROW, "b.jsonl": ""}), 16)
