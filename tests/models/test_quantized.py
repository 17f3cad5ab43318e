"""A quantized base trains as the plain model with the same values does, which each test builds by hand."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from longctx.cli import main
from longctx.config import Recipe
from longctx.models.loading import dry_run, load_model
from longctx.models.spec import describe_model
from longctx.training.plan.state import state_of
from tests.hf.models import assert_same_gradients
from tests.models.published import assert_gives, edit_json, some_tokens, store, stored
from tests.parallel.ranks import on_ranks
from tests.training.runs import (
    flags,
    logits_after_training,
    one_large_batch,
    read_metrics,
    run_commands,
    save_model,
    train,
)

SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 40}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FORMATS = ["fp8", "fp8 per tensor", "mxfp4", "nf4", "fp4"]


def fp8(weights, block):
    codes, plain = {}, {}
    for key, weight in weights.items():
        if not key.endswith("proj.weight"):
            continue
        height, width = block or weight.shape
        scales = torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width)) / 100 + 0.002
        each = scales[torch.arange(len(weight)) // height][:, torch.arange(weight.shape[1]) // width]
        codes[key] = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        codes[f"{key}_scale_inv"], plain[key] = scales if block else scales[0, 0], codes[key].float() * each
        if not block:
            codes[key.replace("weight", "activation_scale")] = torch.tensor(0.1)
    return weights | codes, weights | plain, {"quant_method": "fp8", "weight_block_size": block}


def mxfp4(weights):
    codes, plain = {}, {}
    for key, weight in weights.items():
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes[key] = plain[key] = weight
            continue
        experts, inputs, outputs = weight.shape
        nibbles = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, nibbles.shape[:3])
        codes[f"{key}_blocks"] = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte()
        codes[f"{key}_scales"] = (exponents + 127).byte()
        plain[key] = (FP4[nibbles] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    return codes, plain, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def save_pair(tmp_path, kind):
    """Return the folders of a quantized model, and of the plain one that it stands for."""
    family = {"fp8": "qwen3_moe", "mxfp4": "gpt_oss"}.get(kind, "llama")
    quantized, plain = (save_model(tmp_path / name, family, **SIZES) for name in ("quantized", "plain"))
    weights = stored(plain)
    if kind in ("nf4", "fp4"):
        bnb = pytest.importorskip("bitsandbytes")
        settings = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": kind == "nf4"}
        skipped = ["lm_head", "model.layers.1.mlp"]  # as in Unsloth's dynamic copies
        settings = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped, **settings)
        model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings, device_map="cpu")
        model.save_pretrained(quantized)
        held = {name: p for name, p in model.named_parameters() if hasattr(p, "quant_state")}
        store(
            plain, weights | {name: bnb.functional.dequantize_4bit(p.data, p.quant_state) for name, p in held.items()}
        )
    else:
        codes, values, settings = (
            mxfp4(weights) if kind == "mxfp4" else fp8(weights, [32, 32] if kind == "fp8" else None)
        )
        store(quantized, codes, quantization_config=settings)
        store(plain, values)
    return quantized, plain


def steps(data, lora):
    keys = {"optim": "sgd", "learning_rate": 0.5, "gradient_accumulation_steps": 4, "packing": False}
    return data | keys | ({"lora_r": 4} if lora else {})


def assert_same_run(run, plain_run, plain, rows):
    first = one_large_batch(AutoModelForCausalLM.from_pretrained(plain), rows)[0]
    assert read_metrics(run)[0]["loss"] == pytest.approx(first, rel=1e-4)
    for got, want in zip(read_metrics(run), read_metrics(plain_run), strict=True):
        assert (got["loss"], got["grad_norm"]) == pytest.approx((want["loss"], want["grad_norm"]), rel=1e-3)
    assert "quantization_config" not in (run / "final/config.json").read_text()
    assert_same_gradients(stored(run / "final"), stored(plain_run / "final"), tolerance=1e-3)
    _, report = AutoModelForCausalLM.from_pretrained(run / "final", output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantized_base_trains_as_its_values_do(tmp_path, data, rows, kind, lora):
    """On a GPU too, where transformers would keep FP8's codes."""
    quantized, plain = save_pair(tmp_path, kind)
    for base in (quantized, plain):
        train(tmp_path / f"from {base.name}", model_name_or_path=base, **steps(data, lora))
    assert_same_run(tmp_path / "from quantized", tmp_path / "from plain", plain, rows)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "engine", ["fsdp", "zero3", *(pytest.param(e, marks=pytest.mark.slow) for e in ("zero1", "zero2"))]
)
def test_on_sharding_engines(tmp_path, data, rows, engine, gpu):
    if engine != "fsdp":
        pytest.importorskip("deepspeed")
    commands, cases = [], [(kind, lora) for kind in ("fp8", "mxfp4", "nf4") for lora in (False, True)]
    for kind, lora in cases:
        folder = tmp_path / f"{kind} {lora}"
        quantized, plain = save_pair(folder, kind)
        train(folder / "from plain", model_name_or_path=plain, **steps(data, lora))
        own = {"model_name_or_path": quantized, "engine": engine, "output_dir": folder / "run"}
        commands.append(("train", steps(data, lora) | own | ({} if gpu else {"gradient_accumulation_steps": 2}), None))
    on_ranks(1 if gpu else 2, run_commands, commands, gpu=gpu)
    for folder in (tmp_path / f"{kind} {lora}" for kind, lora in cases):
        assert_same_run(folder / "run", folder / "from plain", folder / "plain", rows)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "nf4"])
def test_in_bfloat16_on_a_gpu(tmp_path, data, kind):
    keys = steps(data, lora=True) | {"dtype": "bfloat16"}
    got, want = (train(base / "run", model_name_or_path=base, **keys) for base in save_pair(tmp_path, kind))
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in got] == pytest.approx([step[name] for step in want], rel=0.03)


@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "nf4"])
def test_qlora_on_a_quantized_base_exports_the_model_that_it_trained(tmp_path, data, monkeypatch, kind):
    quantized, _ = save_pair(tmp_path, kind)
    trained = logits_after_training(monkeypatch, tokens := some_tokens())
    train(tmp_path / "run", model_name_or_path=quantized, lora_r=4, load_in_4bit=True, **data)
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "run/final"), tokens, trained[0], 1e-3)


@pytest.mark.parametrize(("kind", "qlora"), [*((kind, False) for kind in FORMATS), ("fp8", True), ("mxfp4", True)])
def test_the_plan_counts_what_is_held(tmp_path, kind, qlora):
    keys = {"lora_r": 2, "load_in_4bit": qlora, "engine": "ddp", "dtype": "bfloat16", "max_length": 64}
    recipe, spec = describe_model(Recipe(model_name_or_path=str(save_pair(tmp_path, kind)[0]), **keys))
    model = load_model(recipe, spec, torch.device("cpu"))
    sources = [source for module in model.modules() for source in getattr(module, "weight_sources", {}).values()]
    held = sum(weight.nbytes for weight in model.parameters())
    held += sum(state.absmax.nbytes for source in sources for state in source.form.states)
    assert state_of(recipe, dry_run(recipe, spec), 1).gpu.weights == pytest.approx(held, rel=0.002)


@pytest.mark.parametrize("command", ["train", "plan", "eval"])
@pytest.mark.parametrize(
    ("key", "settings", "name"),
    [
        ("quantization_config", {"quant_method": "gptq", "bits": 4}, "gptq"),
        ("quantization_config", {"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ("quantization_config", {"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes 8-bit"),
        ("quantization_config", {"quant_method": "fp8", "expert_dtype": "fp4"}, "FP4"),
        ("quantization", {"group_size": 64, "bits": 4}, "MLX"),
    ],
)
def test_any_other_quantization_is_refused_before_the_weights_load(
    tmp_path, data, llama, capsys, command, key, settings, name
):
    edit_json(llama / "config.json", **{key: settings})
    (llama / "model.safetensors").unlink()
    assert main([command, *flags(model_name_or_path=llama, max_length=64, output_dir=tmp_path / "run", **data)]) == 1
    assert name in capsys.readouterr().err


def test_codes_without_their_scales_or_settings_are_refused(tmp_path, data, capsys):
    quantized, _ = save_pair(tmp_path, "fp8")
    config = json.loads((quantized / "config.json").read_text())
    del config["quantization_config"]
    (quantized / "config.json").write_text(json.dumps(config))
    assert (
        main(["train", *flags(model_name_or_path=quantized, max_length=64, output_dir=tmp_path / "run", **data)]) == 1
    )
    assert "float8_e4m3fn" in capsys.readouterr().err
