"""The command line checks a recipe before it imports torch."""

import subprocess
import sys
from unittest import mock

import pytest

from longctx.cli import main


@pytest.mark.parametrize(
    ("arguments", "status"), [(["train", "--model_name_or_path", "m", "--max_length", "1"], 1), (["recipes"], 0)]
)
def test_a_bad_recipe_and_the_list_of_recipes_do_not_wait_for_torch(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "longctx", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status
    assert "longctx.recipe_files" in result.stderr
    assert " torch" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "missing"),
    [
        (["train", "--model_name_or_path", "./m", "--dataset", "a.jsonl", "b/*.txt", "--deepspeed", "z.json"], 4),
        (["data", "--model_name_or_path", "a/m", "--dataset", "a/rows", "--chat_template", "t.jinja"], 1),
        (["eval", "--resume_from_checkpoint", "runs/x/checkpoint-9"], 1),
        (["export", "checkpoint-9", "--output_dir", "out"], 1),
    ],
)
def test_missing_files_do_not_wait_for_torch(arguments, missing, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "longctx", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("does not exist")) == (1, missing)
    assert " torch" not in result.stderr


@pytest.mark.parametrize(
    ("verb", "shown", "hidden"),
    [
        ("plan", "gpu_memory_gib", "dataset"),
        ("data", "chat_template", "lora_r"),
        ("eval", "needle_keys", "learning_rate"),
        ("check", "ring_size", "push_to_hub"),
    ],
)
def test_each_command_shows_only_its_own_keys_in_groups(verb, shown, hidden, capsys):
    with pytest.raises(SystemExit):
        main([verb, "--help"])
    text = capsys.readouterr().out
    assert (f"--{shown} " in text, f"--{hidden} " in text, "\nModel:\n" in text) == (True, False, True)


def test_flags_as_trls_scripts_take_them(monkeypatch):
    monkeypatch.setattr("longctx.commands.plan.show_plan", show := mock.Mock())
    line = "--model-name-or-path=a/m --use_peft --lora_target_modules q_proj k_proj --no_packing --max_steps -1"
    assert main(["plan", *line.split(), "--gradient_checkpointing", "--max_seq_length", "99", "--local_rank=0"]) == 0
    (recipe,) = show.call_args.args
    assert (recipe.lora_r, recipe.lora_target_modules, recipe.max_length) == (16, ["q_proj", "k_proj"], 99)
    assert (recipe.packing, recipe.max_steps) == (False, None)
