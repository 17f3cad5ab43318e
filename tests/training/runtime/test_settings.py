"""A recipe, a launcher and a DeepSpeed file either agree, or the run does not start."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
from accelerate.commands import launch
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.training.runtime.settings import deepspeed_settings, resolve_recipe

RECIPES = Path(__file__).parents[3] / "recipes"


def resolve(**keys):
    return resolve_recipe(Recipe(model_name_or_path="m", **keys))


def launched_with(name, *options):
    """The environment that accelerate itself makes of a shipped configuration."""
    arguments = ["--config_file", str(RECIPES / f"accelerate/{name}.yaml"), "--main_process_port", "0", *options, "x"]
    parsed, *_ = launch._validate_launch_command(launch.launch_command_parser().parse_args(arguments))
    if not parsed.use_deepspeed:
        return mock.patch.dict(os.environ, prepare_multi_gpu_env(parsed))
    parsed.deepspeed_fields_from_accelerate_config = ""
    return mock.patch.dict(os.environ, prepare_deepspeed_cmd_env(parsed)[1])


@pytest.fixture
def file(tmp_path):
    def file(content, encoding="utf-8"):
        (tmp_path / "ds.json").write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return str(tmp_path / "ds.json")

    return file


@pytest.mark.parametrize("name", [path.stem for path in sorted(RECIPES.glob("accelerate/*"))])
def test_a_shipped_accelerate_configuration_sets_the_engine(name):
    with launched_with(name):
        recipe = resolve(gradient_accumulation_steps=8, max_grad_norm=0.5)
    assert (recipe.engine, recipe.dtype, recipe.gradient_accumulation_steps) == (name, "bfloat16", 8)


@pytest.mark.parametrize(
    ("launcher", "keys", "message"),
    [
        (["fsdp"], {"engine": "zero3"}, "engine is zero3, but the launcher asks for fsdp"),
        (["zero2"], {"engine": "zero3"}, "the launcher asks for zero2"),
        (["ddp"], {"dtype": "float32"}, "the launcher asks for bfloat16"),
        (["ddp", "--mixed_precision", "fp16"], {}, "float16"),
        (["zero3", "--gradient_clipping", "0.3"], {}, "max_grad_norm is 1.0"),
        (["zero3", "--offload_param_device", "cpu"], {"offload_parameters": False}, "offload_parameters is False"),
    ],
)
def test_what_contradicts_the_launcher(launcher, keys, message):
    with launched_with(*launcher), pytest.raises(UserError, match=message):
        resolve(**keys)


@pytest.mark.parametrize("path", sorted(RECIPES.glob("deepspeed/*")), ids=lambda path: path.stem)
def test_a_shipped_deepspeed_file_takes_the_batch_from_the_recipe(path):
    recipe = resolve(deepspeed=str(path), gradient_accumulation_steps=3, max_grad_norm=0.0)
    settings = deepspeed_settings(recipe, 4)
    assert (recipe.engine, bool(recipe.offload_parameters)) == (path.stem[:5], "offload" in path.stem)
    assert (settings["train_batch_size"], settings["gradient_clipping"]) == (12, 0)
    assert settings["zero_optimization"] == json.loads(path.read_text())["zero_optimization"]


def test_a_file_written_for_trainer_and_saved_on_windows(file):
    content = {
        "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto", "offload_optimizer": {"device": "none"}},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "fp16": {"enabled": "auto"},
        "train_batch_size": "auto",
    }
    recipe = resolve(deepspeed=file(json.dumps(content, indent=2).replace("\n", "\r\n"), "utf-8-sig"))
    assert (recipe.engine, recipe.offload_optimizer) == ("zero2", False)
    assert "auto" not in json.dumps(deepspeed_settings(recipe, 2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"zero_optimization": {"stage": 0}}, "ZeRO stage 0"),
        ({"zero_optimization": True}, "must be a JSON object"),
        ({"fp16": {"enabled": True}}, "float16"),
        ({"gradient_accumulation_steps": 4}, "gradient_accumulation_steps is 1"),
        ({"gradient_clipping": 0.5}, "max_grad_norm is 1.0"),
        ({"train_batch_size": 7}, "not the recipe's 2"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}, "come from the recipe"),
        ({"scheduler": {"type": "WarmupLR"}}, "come from the recipe"),
        ({"sequence_parallel_size": 2}, "remove sequence_parallel_size"),
        ('{"stage": 2,}', "not valid JSON"),
    ],
)
def test_what_a_deepspeed_file_cannot_ask_for(file, content, message):
    path = file(content if isinstance(content, str) else {"zero_optimization": {"stage": 2}} | content)
    with pytest.raises(UserError, match=message):
        deepspeed_settings(resolve(deepspeed=path), 2)


@pytest.mark.parametrize("keys", [{"offload_optimizer": True}, {"offload_parameters": True, "engine": "zero2"}])
def test_offload_that_the_engine_lacks(keys):
    with pytest.raises(UserError, match="needs engine"):
        resolve(**keys)
