"""Each of TRL's keys is honoured, ignored aloud, or refused."""

import dataclasses
import enum

import pytest
import trl
import yaml
from trl.scripts.utils import DatasetMixtureConfig

from longctx.config import Source
from longctx.errors import RecipeError
from longctx.recipe_files import KEYS, load_recipe
from longctx.recipe_files.foreign import TRL_KEYS, axolotl, trl_table

SCRIPT = (trl.ModelConfig, trl.ScriptArguments, DatasetMixtureConfig)
CONFIGS = {"sft": trl.SFTConfig, "dpo": trl.DPOConfig}
TRL, OURS = {"model_name_or_path": "a/m", "dataset_name": "a/d"}, {"model_name_or_path": "a/m", "dataset": "a/d"}


def defaults(*classes):
    keys = [key for each in classes for key in dataclasses.fields(each) if key.init]
    values = {key.name: key.default_factory() if key.default is dataclasses.MISSING else key.default for key in keys}
    return {name: value.value if isinstance(value, enum.Enum) else value for name, value in values.items()}


@pytest.fixture
def read(tmp_path):
    def read(keys, **flags):
        (tmp_path / "r.yaml").write_text(yaml.safe_dump(keys))
        read.notes = []
        return load_recipe(str(tmp_path / "r.yaml"), flags, tell=read.notes.append)

    return read


def test_every_key_of_trl_and_transformers_is_in_exactly_one_table():
    known = [*KEYS, *TRL_KEYS]
    assert defaults(*SCRIPT, *CONFIGS.values()).keys() - set(known) == set()
    assert len(known) == len(set(known))
    assert not [name for name in known if name in axolotl.RENAMED or axolotl.NO_EFFECT.fullmatch(name)]


@pytest.mark.parametrize("objective", CONFIGS)
@pytest.mark.parametrize("use_peft", [False, True])
def test_leaving_keys_out_is_like_writing_all_of_trls_defaults(read, objective, use_peft):
    keys = TRL | {"use_peft": use_peft}
    spelled_out = read(defaults(*SCRIPT, CONFIGS[objective]) | keys)
    # Reporting, and the precision, which longctx chooses by the device.
    others = {"report_to": None, "project": None, "eval_strategy": None, "save_strategy": None, "dtype": None}
    others |= {"optim": "adamw_torch_fused"}
    assert dataclasses.replace(spelled_out, **others) == read(keys, objective=objective)
    assert spelled_out.objective == objective
    assert "takes TRL's defaults: max_length 1024" in read.notes[-1]


def test_keys_that_change_nothing_are_listed_in_one_line(read):
    recipe = read(OURS | dict.fromkeys(set(trl_table.NO_EFFECT) - set(trl_table.DPO_KEYS), "1"))
    ignored, left_out = read.notes
    assert recipe == read(OURS)
    assert all(name in ignored for name in ("gradient_checkpointing", "use_liger_kernel", "attn_implementation"))
    assert "longctx's defaults, not TRL's: max_length, packing" in left_out


@pytest.mark.parametrize("name", trl_table.REFUSED)
def test_a_key_that_would_change_the_result_is_refused_without_its_value(read, name):
    value = False if True in trl_table.REFUSED[name].harmless else "hf_secret"
    with pytest.raises(RecipeError, match=f"line \\d+: {name} is not supported: .") as error:
        read(OURS | {name: value, "lora_r": 4, "load_in_4bit": True})
    assert "hf_secret" not in str(error.value)


@pytest.mark.parametrize(
    ("keys", "flags", "expected"),
    [
        ({"max_seq_length": 99}, {}, {"max_length": 99, "overlong": "truncate"}),
        ({"max_seq_length": 99}, {"max_length": 7}, {"max_length": 7}),
        ({"max_length": 99}, {"max_seq_length": 7}, {"max_length": 7}),
        ({"max_steps": -1, "model_revision": "main"}, {}, {"max_steps": None, "model_revision": None}),
        ({"bf16": True, "torch_dtype": None}, {}, {"dtype": "bfloat16"}),
        ({"bf16": True, "dtype": "float32"}, {}, {"dtype": "bfloat16"}),
        ({"bf16": True, "torch_dtype": "bfloat16"}, {"dtype": "float32"}, {"dtype": "float32"}),
        ({"bf16": True, "torch_dtype": "bfloat16"}, {"bf16": False}, {"dtype": "float32"}),
        ({"bf16": False, "fp16": False}, {}, {"dtype": "float32"}),
        ({"model_init_kwargs": {"revision": "v1", "dtype": "auto"}}, {}, {"model_revision": "v1", "dtype": None}),
        ({"use_peft": True}, {}, {"lora_r": 16}),
        ({"use_peft": False, "lora_r": 8, "use_dora": True}, {}, {"lora_r": None, "use_dora": False}),
        ({"use_peft": False}, {"lora_r": 8}, {"lora_r": 8}),
        ({"use_peft": True, "lora_r": 8}, {"use_peft": False}, {"lora_r": None}),
        ({"warmup_ratio": 0.1, "warmup_steps": 5}, {}, {"warmup_ratio": 0, "warmup_steps": 5}),
        ({"warmup_ratio": 0.1, "warmup_steps": 0}, {}, {"warmup_ratio": 0.1}),
        ({"warmup_ratio": 0.1}, {"warmup_steps": 0}, {"warmup_ratio": 0}),
        ({"warmup_steps": 5}, {"warmup_ratio": 0.1}, {"warmup_ratio": 0.1, "warmup_steps": 0}),
        ({"warmup_ratio": 0.1, "lr_scheduler_type": "constant"}, {}, {"warmup_ratio": 0}),
        ({"save_strategy": False, "save_steps": 5}, {}, {"save_strategy": "no", "save_steps": None}),
        ({"save_strategy": "no"}, {"save_steps": 5}, {"save_strategy": None, "save_steps": 5}),
        ({"evaluation_strategy": "steps", "logging_steps": 7}, {}, {"eval_steps": 7}),
        ({"optim": "paged_adamw_32bit"}, {}, {"optim": "adamw_torch_fused"}),
        ({"fsdp": "full_shard auto_wrap offload"}, {}, {"engine": "fsdp", "offload_parameters": True}),
        ({"fsdp": ""}, {}, {"engine": None}),
        ({"dataset_text_field": "body"}, {}, {"columns": {"text": "body"}}),
        ({"loss_type": "nll"}, {}, {"objective": "sft"}),
        ({"loss_type": "ipo"}, {}, {"objective": "dpo", "loss_type": ["ipo"]}),
        ({"rpo_alpha": 0.5}, {}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        ({"disable_dropout": True, "lora_r": 2, "lora_dropout": 0.1}, {}, {"lora_dropout": 0}),
        ({"packing": False, "packing_strategy": "wrapped", "bnb_4bit_quant_type": "fp4"}, {}, {"packing": False}),
        ({"test_split_size": 0.1}, {"eval_dataset": "e"}, {"test_split_size": None}),
    ],
)
def test_keys_keep_their_meaning_and_flags_override_them(read, keys, flags, expected):
    recipe = read(OURS | keys, **flags)
    assert {name: getattr(recipe, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_seq_length": 9, "max_length": 8}, "max_seq_length and max_length disagree"),
        ({"dataset": "b"}, "both name the data"),
        ({"max_length": None}, "needs a number"),
        ({"optim": "adamw_bnb_8bit"}, "write optim: adamw_torch_8bit"),
        ({"torch_dtype": "float16"}, "loss scaling"),
        ({"loss_type": "dft"}, "plain cross-entropy"),
        ({"loss_type": "apo_zero"}, "loss_type takes"),
        ({"bf16": "perhaps"}, "bf16 takes true or false"),
        ({"truncation_mode": "keep_end"}, "only be keep_start"),
        ({"model_init_kwargs": {"attention_dropout": 0.1}}, "can hold only"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"datasets": [{"path": "a/d", "fraction": 0.5}]}, "fraction"),
        ({"datasets": [{"path": "a/d", "data_files": "x.json"}]}, "local rows"),
        ({"dataset_mixture": {"datasets": [{"name": "a/d"}]}}, "no key 'name'"),
        ({"dataset_mixture": "a/d"}, "takes mappings"),
    ],
)
def test_what_cannot_be_honoured_gets_one_line(read, keys, message):
    with pytest.raises(RecipeError, match=message) as error:
        read(TRL | keys)
    assert len(error.value.problems) == 1


def test_a_dataset_on_the_hub_is_evaluated_on_its_test_split(read):
    keys = TRL | {"dataset_config": "en", "dataset_train_split": "train_sft", "dataset_test_split": "test_sft"}
    assert read(keys).eval_dataset is None
    recipe = read(keys, eval_strategy="epoch")
    assert recipe.dataset == Source(path="a/d", subset="en", split="train_sft")
    assert (recipe.eval_dataset, recipe.eval_tasks) == (Source(path="a/d", subset="en", split="test_sft"), ["loss"])
    assert (read(keys, dataset="mine").dataset, read(keys, dataset="mine").packing) == ("mine", False)


def test_local_files_have_only_the_splits_that_their_names_say(read, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "latest.jsonl").touch()
    keys = TRL | {"dataset_name": str(folder), "dataset_config": "default", "eval_strategy": "epoch"}
    assert (read(keys).dataset, read(keys).eval_dataset) == (Source(path=str(folder)), None)
    (folder / "train.jsonl").touch()
    (folder / "test.jsonl").touch()
    assert (read(keys).dataset.split, read(keys).eval_dataset.split) == ("train", "test")


def test_lists_and_mixtures_of_datasets(read):
    model = {"model_name_or_path": "a/m"}
    listed = [{"path": "a/d", "name": "en", "columns": ["text"]}, {"path": "json", "data_files": ["x.jsonl"]}]
    expected = [Source(path="a/d", subset="en", split="train", select_columns=["text"]), Source(path="x.jsonl")]
    assert read(model | {"datasets": listed}).dataset == expected

    entries = [{"id": "a/d", "split": "one", "weight": 1.0}, {"id": "a/d", "split": "two", "weight": 0.25}]
    recipe = read(model | {"dataset_mixture": {"datasets": entries, "test_split_size": 100, "seed": 3}})
    assert recipe.dataset == [Source(path="a/d", split="one"), Source(path="a/d", split="two", row_share=0.25)]
    assert (recipe.test_split_size, recipe.split_seed) == (100, 3)

    without = read(model | {"dataset_mixture": {"datasets": entries, "test_split_size": 100}}, test_split_size="null")
    assert without.test_split_size is None

    recipe = read(model | {"dataset_mixer": {"a/d": 0.5}, "dataset_splits": ["train_x", "test_x"], "eval_steps": 5})
    assert recipe.dataset == [Source(path="a/d", split="train_x", row_share=0.5)]
    assert recipe.eval_dataset == [Source(path="a/d", split="test_x")]


def test_one_flag_does_not_give_a_shipped_recipe_trls_defaults():
    recipe = load_recipe("llama-3.1-8b-lora-128k", {"dataset_name": "a/d"})
    assert (recipe.packing, recipe.per_device_train_batch_size) == (True, 1)
