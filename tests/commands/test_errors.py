"""A mistake gives one clear line, before any weight loads and before anything is written."""

import pytest

from longctx.cli import main
from longctx.training import loop
from tests.training.runs import flags, labelled_rows, save_model, write_rows


@pytest.fixture
def error(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", labelled_rows(20, 30))
    defaults = {"model_name_or_path": "model", "dataset": "rows.jsonl", "max_length": 64, "output_dir": "run"}

    def error(loads=False, **keys):
        if not loads:
            monkeypatch.setattr(loop, "engine_class", lambda *_: pytest.fail("the weights were loaded"))
        capsys.readouterr()
        assert main(["train", *flags(**defaults | keys)]) == 1
        assert not (tmp_path / "run").exists()
        last = capsys.readouterr().err.splitlines()[-1]
        assert last.startswith("longctx: error: ")
        return last

    return error


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learning_rat": 1}, "did you mean learning_rate?"),
        ({"max_length": "32K"}, "max_length takes a whole number, not '32K'"),
        ({"max_length": 1}, "at least 2"),
        ({"learning_rate": ".nan"}, "finite"),
        ({"lr_scheduler_type": "cos"}, "linear, cosine"),
        ({"lora_alpha": 8}, "lora_r is not"),
        ({"dataset": "nowhere.txt"}, "'nowhere.txt' does not exist"),
        ({"model_name_or_path": "./nowhere"}, "./nowhere does not exist"),
        ({"model_name_or_path": "."}, "config.json"),
        ({"output_dir": "rows.jsonl/run"}, "not a folder"),
        ({"max_length": 1024}, "set rope_type yarn and rope_factor 4,"),
        ({"max_length": 1024, "rope_type": "yarn", "rope_factor": 2}, "raise rope_factor"),
        ({"sequence_parallel_size": 2}, "must divide the number of processes, which is 1"),
        ({"rope_factor": 2}, "needs a rope_type"),
        ({"max_length": 25}, "rows.jsonl, line 2: 30 tokens"),
        ({"lora_r": 2, "lora_target_modules": "q_proj,kproj"}, "no module named 'kproj'"),
    ],
)
def test_bad_settings(error, keys, message):
    assert message in error(**keys)


def test_a_number_of_processes_that_contradicts_the_launcher(error, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "the launcher started 4" in error(num_processes=2)


def test_copies_that_srun_started_do_not_each_train_alone(error, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert "each would train alone" in error()


def test_an_earlier_run_is_not_overwritten(error, tmp_path):
    (tmp_path / "earlier" / "final").mkdir(parents=True)
    assert "--overwrite_output_dir" in error(output_dir="earlier")


def test_rope_settings_that_the_model_could_not_be_saved_with(error, tmp_path):
    assert "rope_theta alone" in error(model_name_or_path=save_model(tmp_path / "m", "phi3"), rope_type="yarn")


def test_a_repeated_list_flag_adds_to_the_list(error, capsys):
    assert main(["train", "--model_name_or_path", "model", "--dataset", "first.txt", "--dataset", "rows.jsonl"]) == 1
    assert "first.txt" in capsys.readouterr().err


def test_text_without_a_tokenizer(error, tmp_path):
    (tmp_path / "a.txt").write_text("some text")
    assert "no tokenizer" in error(model_name_or_path=save_model(tmp_path / "bare", tokenizer=False), dataset="a.txt")


def test_remote_code_does_not_run_unasked(error, tmp_path):
    (tmp_path / "model/config.json").write_text('{"model_type": "new", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "model/own.py").write_text("open('ran', 'w')")
    assert "trust_remote_code" in error()
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_not_replaced_by_random_ones(error, tmp_path):
    config = tmp_path / "model/config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3'))
    assert "lacks 9 of its weights" in error(loads=True)
