"""The command line checks a recipe before it imports torch."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "status"), [(["train", "--model_name_or_path", "m", "--max_length", "1"], 1), (["recipes"], 0)]
)
def test_a_bad_recipe_and_the_list_of_recipes_do_not_wait_for_torch(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "longctx", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status
    assert "longctx.recipe_files" in result.stderr
    assert " torch" not in result.stderr
