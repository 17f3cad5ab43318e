"""What gets an adapter in each family, and that plain PEFT then loads the same model."""

import json
import random
import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer

from longctx.cli import main
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.models.building import stock_name
from longctx.models.export.adapter_files import as_json
from longctx.models.lora import make_trainable
from longctx.models.lora.targets import _shortest_names
from longctx.models.spec import ModelSpec
from tests.hf.families import tiny_family
from tests.hf.models import assert_same_gradients
from tests.models.published import assert_gives, load_published, save_wrapper, some_tokens, stored
from tests.parallel.ranks import on_ranks
from tests.training.runs import logits_after_training, one_large_batch, run_commands, save_model, train

SEVEN = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"
ATTENTION, EXPERTS = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"experts.gate_up_proj", "experts.down_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}
DELTA_RULE = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}


def adapted(family, **keys):
    stock = tiny_family(family)
    return make_trainable(stock, Recipe(**{"model_name_or_path": "tiny", "lora_r": 4} | keys), ModelSpec(stock.config))


def ranks(model):
    """Return each adapter's rank and scale, by what it adapts."""
    layers = ((path, layer) for path, layer in model.named_modules() if isinstance(layer, LoraLayer))
    return {
        (stock_name(path), getattr(layer, "parameter_name", None)): (layer.r["default"], layer.scaling["default"])
        for path, layer in layers
    }


def kinds(model):
    return {".".join(filter(None, (path.rpartition(".")[2], weight))) for path, weight in ranks(model)}


@pytest.mark.parametrize(
    ("family", "keys", "want"),
    [
        *((family, {}, ATTENTION | EXPERTS) for family in ("qwen3_moe", "mixtral", "gpt_oss", "phimoe", "granitemoe")),
        *((family, {}, ATTENTION | EXPERTS | MLP) for family in ("qwen2_moe", "glm4_moe")),
        ("qwen3_5_moe_text", {}, ATTENTION | EXPERTS | MLP | DELTA_RULE),
        (
            "gemma4_text",
            {},
            ATTENTION | EXPERTS | MLP | {"per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"},
        ),
        ("nemotron_h", {}, ATTENTION | {"in_proj", "up_proj", "down_proj", "experts.up_proj", "experts.down_proj"}),
        ("jamba", {}, ATTENTION | EXPERTS | MLP | {"in_proj"}),
        *((family, {}, ATTENTION | MLP | {"in_proj"}) for family in ("bamba", "falcon_h1")),
        *((family, {}, {"in_proj"}) for family in ("mamba", "mamba2", "falcon_mamba")),
        ("gpt2", {}, {"c_attn", "c_proj", "c_fc"}),
        *((family, {"lora_target_modules": SEVEN}, ATTENTION | EXPERTS) for family in ("qwen3_moe", "gpt_oss")),
        ("qwen3_5_moe_text", {"lora_target_modules": SEVEN}, ATTENTION | EXPERTS | MLP),
        (
            "nemotron_h",
            {"lora_target_modules": SEVEN},
            ATTENTION | {"up_proj", "down_proj", "experts.up_proj", "experts.down_proj"},
        ),
        ("mixtral", {"lora_target_modules": "w1,w2,w3"}, EXPERTS),
        ("qwen3_moe", {"lora_target_modules": "q_proj,gate"}, {"q_proj", "gate.weight"}),
        ("qwen2_moe", {"lora_target_modules": "up_proj"}, {"up_proj"}),
        ("qwen2_moe", {"lora_target_parameters": []}, ATTENTION | MLP),
        ("qwen2_moe", {"lora_target_modules": SEVEN, "lora_target_parameters": []}, ATTENTION | MLP),
        ("qwen2_moe", {"lora_modules_to_save": "experts"}, ATTENTION | MLP),
        ("gpt_oss", {"lora_target_parameters": ["1.mlp.experts.down_proj"]}, ATTENTION | {"experts.down_proj"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_adapted_here_and_by_peft_from_the_saved_settings(family, keys, want):
    model = adapted(family, **keys)
    assert kinds(model) == want
    assert set(ranks(model).values()) == {(4, 2.0)}
    settings = json.loads(json.dumps(as_json(model.active_peft_config)))
    assert ranks(get_peft_model(tiny_family(family), LoraConfig.from_peft_type(**settings))) == ranks(model)


@pytest.mark.parametrize("keys", [{}, {"lora_r": None}, {"lora_modules_to_save": "k_norm"}], ids=str)
def test_an_indexer_does_not_train(keys):
    trains = {name: weight.requires_grad for name, weight in adapted("deepseek_v32", **keys).named_parameters()}
    assert {trained for name, trained in trains.items() if ".indexer." in name} == {False}
    assert any(trains.values())


@pytest.mark.parametrize(("use_rslora", "scale"), [(False, 2), (True, 4)])
def test_experts_of_another_rank_have_the_same_scale(use_rslora, scale):
    for (_, weight), got in ranks(adapted("qwen2_moe", lora_expert_r=1, use_rslora=use_rslora)).items():
        assert got == pytest.approx((1 if weight else 4, scale))


@pytest.mark.parametrize("seed", range(20))
def test_the_shortest_names_select_exactly_what_is_wanted(seed):
    draw = random.Random(seed)
    paths = sorted({".".join(["model", *draw.choices("ab01", k=draw.randint(1, 4))]) for _ in range(30)})
    wanted = draw.sample(paths, draw.randint(1, len(paths)))
    names = _shortest_names(wanted, paths, draw.randint(1, 2))
    assert {path for path in paths for name in names if f".{path}".endswith(f".{name}")} == set(wanted)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("qwen3_moe", {"lora_target_modules": "q_proj,gate_proj"}, "name both"),
        ("phi3", {"lora_target_modules": "gate_proj,up_proj"}, "no module named 'gate_proj'"),
        ("qwen3_moe", {"lora_target_parameters": ["experts.w9"]}, "no weight named 'experts.w9'"),
        ("qwen3_moe", {"use_dora": True}, "use_dora cannot adapt experts"),
        ("qwen3_moe", {"lora_target_modules": "gate", "lora_dropout": 0.1}, "lora_dropout cannot apply to"),
        ("llama", {"use_dora": True, "engine": "zero3"}, "use_dora: engine zero3"),
        ("llama", {"lora_expert_r": 2}, "no experts get LoRA"),
        ("deepseek_v32", {"lora_target_modules": "wq_b"}, "wq_b selects attention's keys"),
        ("jamba", {"lora_target_modules": "dt_proj"}, "never run an adapter"),
        ("nemotron_h", {"lora_target_modules": "out_proj"}, "incompatible with Mamba"),
    ],
)
def test_what_cannot_be_adapted_is_refused(family, keys, message):
    with pytest.raises(UserError, match=message):
        adapted(family, **keys)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_moe", {"lora_target_modules": SEVEN, "lora_expert_r": 2, "use_rslora": True}),
        ("gpt_oss", {}),
        pytest.param("gemma4_text", {}, marks=pytest.mark.slow),
        ("qwen3_5_moe", {}),
        ("nemotron_h", {}),
        ("qwen2_moe", {"use_dora": True, "lora_target_parameters": []}),
    ],
    ids=str,
)
def test_a_step_is_pefts_own_and_so_is_the_export(tmp_path, data, rows, capsys, family, keys):
    base, tokens = tmp_path / "model", some_tokens()
    save_wrapper(base, family) if family == "qwen3_5_moe" else tiny_family(family).save_pretrained(base)
    sgd = {"optim": "sgd", "learning_rate": 0.3, "lr_scheduler_type": "constant", "max_grad_norm": 0, "packing": False}
    sgd |= {"gradient_accumulation_steps": 4, "save_steps": 1}
    metrics = train(tmp_path / "run", model_name_or_path=base, lora_r=4, **data | sgd, **keys)
    assert metrics[0]["loss"] == pytest.approx(one_large_batch(load_published(base), rows)[0], rel=1e-5)
    trained = sum(weight.numel() for weight in stored(tmp_path / "run/adapter").values())
    printed = capsys.readouterr().out
    assert f"RA trains {trained:,} parameters" in printed
    assert bool(re.search(r"rank \d: .*experts \(.*down_proj", printed)) != ("no adapters (experts)" in printed)

    # From the first step's adapter, whose matrices have all moved, plain PEFT takes the second step.
    assert main(["export", str(tmp_path / "run/checkpoint-1"), "--output_dir", str(tmp_path / "first")]) == 0
    stock = load_published(base, attn_implementation="eager")
    model = PeftModel.from_pretrained(stock, tmp_path / "first/adapter", is_trainable=True)
    assert metrics[1]["loss"] == pytest.approx(one_large_batch(model, rows)[0], rel=1e-5)
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3).step()
    model.save_pretrained(tmp_path / "stepped")
    assert_same_gradients(stored(tmp_path / "run/adapter"), stored(tmp_path / "stepped"), tolerance=2e-4)
    model = PeftModel.from_pretrained(load_published(base, attn_implementation="eager"), tmp_path / "run/adapter")
    logits = model(input_ids=tokens).logits.detach()
    assert_gives(load_published(tmp_path / "run/final", attn_implementation="eager"), tokens, logits, 1e-3)


def test_dropout_reaches_the_experts_and_peft_loads_the_adapter(tmp_path, data, monkeypatch):
    base, trained = (
        save_model(tmp_path / "model", "qwen3_moe"),
        logits_after_training(monkeypatch, tokens := some_tokens()),
    )
    keys = data | {"model_name_or_path": base, "lora_r": 4, "lora_target_modules": "gate_proj,up_proj,down_proj"}
    plain, dropped = (train(tmp_path / str(p), lora_dropout=p, save_steps=1, **keys) for p in (0, 0.5))
    assert plain[0]["loss"] == pytest.approx(dropped[0]["loss"])  # since adapters start at zero
    assert plain[0]["grad_norm"] != pytest.approx(dropped[0]["grad_norm"], rel=1e-3)
    resumed = train(
        tmp_path / "resumed", lora_dropout=0.5, resume_from_checkpoint=tmp_path / "0.5/checkpoint-1", **keys
    )
    assert resumed[1]["grad_norm"] == pytest.approx(dropped[1]["grad_norm"], rel=1e-5)
    assert_gives(PeftModel.from_pretrained(load_published(base), tmp_path / "0.5/adapter"), tokens, trained[1])


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("zero2", marks=pytest.mark.slow)])
def test_dora_starts_as_the_base_and_resumes_on_another_engine(tmp_path, data, rows, llama, engine):
    keys = data | {"model_name_or_path": llama, "lora_r": 2, "use_dora": True, "packing": False, "save_steps": 1}
    keys |= {"optim": "sgd", "learning_rate": 0.3}
    want = train(tmp_path / "ddp", gradient_accumulation_steps=4, **keys)
    assert want[0]["loss"] == pytest.approx(one_large_batch(load_published(llama), rows)[0], rel=1e-5)
    runs = {"sharded": {}, "resumed": {"resume_from_checkpoint": tmp_path / "ddp/checkpoint-1"}}
    keys |= {"engine": engine, "gradient_accumulation_steps": 2}
    on_ranks(2, run_commands, [("train", keys | own | {"output_dir": tmp_path / n}, None) for n, own in runs.items()])
    for name in runs:
        assert_same_gradients(stored(tmp_path / name / "adapter"), stored(tmp_path / "ddp/adapter"), tolerance=1e-4)
