import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from longctx.cli import main
from longctx.config import Source
from longctx.errors import RecipeError, UserError
from longctx.recipe_files import KEYS, load_recipe, save_recipe, shipped_recipes
from longctx.recipe_files.reference import generated_files

ROOT = Path(__file__).parents[2]
CLEAN = "model_name_or_path: m\ndataset: d\nlearning_rate: 2e-5\noutput_dir: off\npacking: off\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        (tmp_path / "r.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_recipe(str(tmp_path / "r.yaml"), flags)

    return read


def test_values_take_their_keys_types(read):
    recipe = read(CLEAN, max_length="4096", dataset="2024")
    assert (recipe.learning_rate, recipe.output_dir, recipe.packing) == (2e-5, "off", False)
    assert (recipe.max_length, recipe.dataset) == (4096, "2024")


@pytest.mark.parametrize(
    "content", [CLEAN.encode("utf-8-sig"), CLEAN.encode("utf-16"), CLEAN.replace("\n", "  \r\n\r\n"), "---\n" + CLEAN]
)
def test_as_editors_save_it(read, content):
    assert read(content) == read(CLEAN)


@pytest.mark.parametrize("name", ["2e5", "null", "a: b", "[x]", "é #1", "${HOME}"])
def test_a_saved_recipe_reads_back(read, tmp_path, name):
    recipe = read(CLEAN, output_dir=name, model_name_or_path=name, dataset=[name, "b"], rope_theta="1e6")
    save_recipe(recipe, tmp_path / "saved.yaml")
    assert load_recipe(str(tmp_path / "saved.yaml"), {}) == recipe
    assert (recipe.output_dir, recipe.dataset) == (name, [name, "b"])


def test_datasets_and_columns_read_alike_from_a_file_and_from_flags(read, tmp_path):
    listed = "dataset:\n  - a.txt\n  - path: 2024\n    weight: 2e-1\n    columns: {text: no}\ncolumns:\n  text: body"
    recipe = read(CLEAN.replace("dataset: d", listed))
    assert recipe.dataset == ["a.txt", Source(path="2024", weight=0.2, columns={"text": "no"})]
    flags = {"dataset": ["a.txt", "{path: 2024, weight: 2e-1, columns: {text: no}}"], "columns": "{text: body}"}
    assert read(CLEAN, **flags) == recipe
    save_recipe(recipe, tmp_path / "saved.yaml")
    assert load_recipe(str(tmp_path / "saved.yaml"), {}) == recipe


@pytest.mark.parametrize("template", ["{{ x }}", "{% if a %}\n{{ a: 1 }}{% endif %}\n"])
def test_a_chat_template_stays_text(read, template):
    assert read(CLEAN, chat_template=template).chat_template == template


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset": "{path: a, wieght: 2}"}, "no key 'wieght'"),
        ({"dataset": "{weight: 2}"}, "needs a path"),
        ({"dataset": "{path: a, weight: 0}"}, "above 0"),
        ({"dataset": "{path: a"}, "not a mapping"),
        ({"columns": "{body: text}"}, "from longctx's names to yours"),
        ({"columns": "body"}, "columns takes {name: value"),
        ({"streaming": True}, "needs max_steps"),
    ],
)
def test_mistakes_about_data_are_named(read, flags, message):
    with pytest.raises(UserError, match=message):
        read(CLEAN, **flags)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("dataset: e", "line 6: dataset is given twice"),
        ("max_lenght: 4", r"line 6: unknown key 'max_lenght' \(did you mean max_length"),
        ("lora:\n  r: 4", "line 6: .*flat"),
        ("seed:", "line 6: seed takes a whole number, not nothing"),
        ("seed:\u00a01\nmax_steps: 2", "no-break spaces"),
        ("seed: [1", "not valid YAML"),
        ("format_version: 2\nkey_of_the_future: 1", "upgrade longctx"),
    ],
)
def test_mistakes_are_named(read, extra, message):
    with pytest.raises(UserError, match=message):
        read(CLEAN + extra)


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_load_and_are_listed(name, capsys):
    assert load_recipe(name, {"dataset": "mine"}).model_name_or_path
    assert main(["recipes"]) == 0
    assert name in capsys.readouterr().out.split()


def test_help_lists_every_key_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "longctx", "train", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert all(f"--{key} " in result.stdout for key in KEYS)
    assert " torch" not in result.stderr


@pytest.mark.parametrize("tokens", ["[TOOL]", "1", "no", "a,b", ["<a>", "[B]"]])
def test_new_tokens_arrive_as_they_were_typed(tokens):
    assert load_recipe(None, {"model_name_or_path": "m", "add_tokens": tokens}).add_tokens == tokens


def test_names_to_ignore_or_allow_need_no_brackets():
    keys = {"dataset": "{path: a, ignore_columns: label}", "ignore_columns": "a,b", "allow_left_out": "reasoning"}
    recipe = load_recipe(None, {"model_name_or_path": "m", **keys})
    assert (recipe.dataset.ignore_columns, recipe.ignore_columns) == (["label"], ["a", "b"])
    assert recipe.allow_left_out == ["reasoning"]


@pytest.mark.parametrize("value", ["[" * 2000 + "]" * 2000, "9" * 400, "9" * 5000], ids=["deep", "large", "huge"])
def test_an_absurd_value_gets_one_line(tmp_path, value):
    (tmp_path / "a.yaml").write_text(f"model_name_or_path: m\nmax_steps: {value}\n")
    with pytest.raises(UserError, match=r"nested too deeply|max_steps"):
        load_recipe(str(tmp_path / "a.yaml"), {})


def test_an_adapter_brings_its_own_rank(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert load_recipe(None, {"model_name_or_path": str(tmp_path), "load_in_4bit": True}).lora_r is None


def problems_of(read, content, **flags):
    with pytest.raises(RecipeError) as error:
        read(content, **flags)
    return error.value.problems


def test_all_problems_are_reported_together_in_the_order_of_their_lines(read):
    extra = "seed: x\nmax_lenght: 4\nfp16: true\nweight_decay: -1\nlora_alpha: 8\n"
    problems = problems_of(read, CLEAN + extra, optim="lion", colour="red")
    expected = ["6: seed", "7: unknown key", "8: fp16", "9: weight_decay", "optim takes", "'colour'", "lora_r is not"]
    assert all(words in problem for words, problem in zip(expected, problems, strict=True))


def test_a_wrong_value_causes_no_further_problem(read):
    assert len(problems_of(read, CLEAN, lora_r="big", lora_alpha="8", load_in_4bit=True)) == 1


@pytest.mark.parametrize(
    ("key", "suggestion"),
    [
        ("Learning-Rate", "learning_rate"), ("sede", "seed"), ("warmup_ration", "warmup_ratio"),
        ("lr", "learning_rate"),
        ("gradient_checkpointng", "gradient_checkpointing"), ("cutoff_len", "max_length"), ("min_length", None),
        ("attention_dropout", None), ("eval_metric", None), ("lora_bias", None), ("dataset_type", None),
    ],
)  # fmt: skip
def test_a_suggestion_is_made_only_when_it_is_likely_right(read, key, suggestion):
    (problem,) = problems_of(read, CLEAN, **{key: "1"})
    assert f"did you mean {suggestion}?" in problem if suggestion else "did you mean" not in problem


def test_aliases_cannot_make_a_short_file_huge(read):
    lines = ["a0: &a0 x", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 200)}]" for n in range(1, 5))]
    assert any("more than 100,000 parts" in problem for problem in problems_of(read, CLEAN + "\n".join(lines)))


def test_python_values_give_the_recipe_that_text_gives(read):
    values = {"output_dir": Path("a/b"), "dataset": (Path("x"), {"path": "y", "weight": 2}), "dtype": torch.float32}
    values |= {"max_length": np.int64(64), "learning_rate": np.float64(1e-5), "packing": np.True_, "max_steps": None}
    text = {"output_dir": "a/b", "dataset": ["x", "{path: y, weight: 2}"], "dtype": "float32", "max_length": "64"}
    assert read(CLEAN, **values) == read(CLEAN, **text, learning_rate="1e-5", packing="true")
    assert "no value of type object" in problems_of(read, CLEAN, seed=object())[0]


def test_the_recipe_that_a_run_saves_reads_back_with_nothing_to_say(read, tmp_path):
    keys = {"beta": 0.2, "save_strategy": "epoch", "eval_steps": 0.5, "warmup_ratio": 0.1, "test_split_size": 10}
    keys |= {"lr_scheduler_type": "warmup_stable_decay", "lora_r": 4, "lora_target_parameters": []}
    recipe = read(CLEAN, **keys, lr_scheduler_kwargs="{num_decay_steps: 5, min_lr_ratio: 1e-1, decay_type: 1-sqrt}")
    assert recipe.lr_scheduler_kwargs == {"num_decay_steps": 5, "min_lr_ratio": 0.1, "decay_type": "1-sqrt"}
    save_recipe(recipe, tmp_path / "saved.yaml")
    assert load_recipe(str(tmp_path / "saved.yaml"), {}, tell=pytest.fail) == recipe


def test_the_generated_files_are_current():
    for path, text in generated_files().items():
        assert (ROOT / path).read_text(encoding="utf-8") == text, "run python -m longctx.recipe_files.reference"
