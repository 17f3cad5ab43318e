"""QLoRA is LoRA on the model whose weights bitsandbytes has rounded, which each test builds by hand."""

import ctypes
import gc

import pytest
import torch

from longctx.cli import main
from longctx.config import Recipe
from longctx.models.loading import load_model
from longctx.models.spec import describe_model
from longctx.models.weights import nf4
from tests.hf.families import tiny_family
from tests.hf.models import assert_same_gradients, tiny_model
from tests.models.published import assert_same_files, load_published, save_wrapper, store, stored
from tests.parallel.ranks import in_processes, on_ranks
from tests.training.engines.test_loading import LARGE, M_MMAP_THRESHOLD, private_bytes_gained
from tests.training.runs import read_metrics, run_commands, train

bnb = pytest.importorskip("bitsandbytes")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # the run's, since each rounds a few weights its own way
STEPS = {"optim": "sgd", "learning_rate": 0.3, "packing": False, "lora_r": 2, "save_steps": 1}
NOT_ROUNDED = ("router", ".gate.", "shared_expert_gate", "conv1d", "bias", "visual", "x_proj", "dt_proj", "A_log")


def rounded(weight):
    codes = bnb.functional.quantize_4bit(weight.to(DEVICE), blocksize=64, compress_statistics=True, quant_type="nf4")
    return bnb.functional.dequantize_4bit(*codes).cpu()


def save_with_rounded_copy(folder, family):
    if family.endswith(("vl_moe", "5_moe")):
        save_wrapper(folder / "model", family)
    else:
        tiny_family(family).save_pretrained(folder / "model")
    model = load_published(folder / "model")
    for name, weight in model.named_parameters():
        if ".layers." in name and weight.ndim > 1 and not any(word in name for word in NOT_ROUNDED):
            weight.data = rounded(weight.data)
    model.save_pretrained(folder / "rounded")
    return folder / "model", folder / "rounded"


def assert_same_result(run, want, tolerance=1e-3):
    for key in ("loss", "grad_norm"):
        got, expected = ([step[key] for step in read_metrics(folder)] for folder in (run, want))
        assert got == pytest.approx(expected, rel=tolerance)
    assert_same_gradients(stored(run / "adapter"), stored(want / "adapter"), tolerance)
    assert_same_gradients(*(load_published(folder / "final").state_dict() for folder in (run, want)), tolerance)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_moe", {}),
        ("gpt_oss", {"lora_target_modules": "q_proj", "kept_layers": 1}),
        ("qwen3_vl_moe", {}),
        ("llama", {"use_dora": True, "mlp_tiles": 2}),
        *(pytest.param(f, {}, marks=pytest.mark.slow) for f in ("qwen3_5_moe", "gemma4_text", "nemotron_h", "jamba")),
    ],
    ids=str,
)
def test_it_trains_and_exports_as_lora_on_the_rounded_model(tmp_path, data, family, keys):
    base, plain = save_with_rounded_copy(tmp_path, family)
    train(tmp_path / "run", model_name_or_path=base, load_in_4bit=True, **data | STEPS | keys)
    train(tmp_path / "want", model_name_or_path=plain, **data | STEPS | keys)
    assert_same_result(tmp_path / "run", tmp_path / "want")


@pytest.mark.parametrize(
    ("ranks", "dtype", "gpu"),
    [(3, "float32", False), *(pytest.param(n, "bfloat16", True, marks=pytest.mark.gpu) for n in (1, 2))],
)
def test_under_fsdp_it_trains_resumes_and_exports_as_on_one_process(tmp_path, data, ranks, dtype, gpu):
    """Three ranks divide nothing evenly."""
    cases = {"llama": {"use_dora": not gpu, "mlp_tiles": 2}, "qwen3_moe": {}, "gpt_oss": {"offload_optimizer": True}}
    commands = []
    for family, own in cases.items():
        tiny_model(family, hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / family / "model")
        keys = data | STEPS | own | {"model_name_or_path": tmp_path / family / "model", "load_in_4bit": True}
        keys |= {"dtype": dtype}
        train(tmp_path / family / "want", **keys | {"gradient_accumulation_steps": ranks, "offload_optimizer": False})
        resumed = {"resume_from_checkpoint": tmp_path / family / "run/checkpoint-1"}
        for name, more in (("run", {}), ("resumed", resumed)):
            commands.append(("train", keys | more | {"engine": "fsdp", "output_dir": tmp_path / family / name}, None))
    on_ranks(ranks, run_commands, commands, gpu=gpu)
    for folder in (tmp_path / family for family in cases):
        for name in ("run", "resumed"):
            assert_same_result(folder / name, folder / "want", 0.03 if gpu else 1e-3)
        assert main(["export", str(folder / "run/checkpoint-2"), "--output_dir", str(folder / "out")]) == 0
        assert_same_files(folder / "out/final", folder / "run/final")


@pytest.mark.parametrize("shape", [(5, 6, 32), (7, 40, 10), (1, 64, 64), (3, 6), (33, 96)])
def test_a_weight_is_quantized_a_few_experts_at_a_time(monkeypatch, shape):
    monkeypatch.setattr(nf4, "_VALUES_AT_ONCE", 800)
    weight, form = torch.randn(shape), nf4.FourBitFormat(torch.Size(shape), torch.float32)
    codes = form.quantize(weight, torch.device(DEVICE))
    assert weight.numel() / 2 <= codes.nbytes < weight.numel() / 2 + 4
    pieces = weight.split(max(800 // weight[0].numel(), 1)) if weight.ndim == 3 else [weight]
    assert torch.equal(form.dequantize(codes).cpu(), torch.cat([rounded(piece) for piece in pieces]))
    assert (form.dequantize(codes).cpu() - weight).norm() < 0.15 * weight.norm()


def loads_within_a_share(_, small, large):
    def load(folder):
        keys = {"lora_r": 1, "load_in_4bit": True, "engine": "ddp", "dtype": "float32", "max_length": 64}
        return load_model(*describe_model(Recipe(model_name_or_path=str(folder), **keys)), torch.device("cpu"))

    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # or malloc would keep what has been freed
    load(small)  # imports cost memory too
    gc.collect()
    with private_bytes_gained() as gained:
        load(large)
    assert 0.1 < max(gained) / (2 * (large / "model.safetensors").stat().st_size) < 0.5


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_the_whole_model_is_never_in_memory_unquantized(tmp_path, family):
    sizes = LARGE | {"intermediate_size": 512, "moe_intermediate_size": 512, "num_hidden_layers": 16}
    sizes |= {"layer_types": ["full_attention"] * 16}
    tiny_model(family, **sizes).bfloat16().save_pretrained(tmp_path / "large")
    tiny_model(family).save_pretrained(tmp_path / "small")
    in_processes(1, loads_within_a_share, tmp_path / "small", tmp_path / "large")


@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_a_moe_that_is_published_with_each_expert_in_four_bits(tmp_path, data, capsys, load_in_4bit):
    """Quantized again, in blocks that line up with the published ones, the experts change very little."""
    for name in ("quantized", "plain"):
        tiny_model("qwen3_moe", hidden_size=64, moe_intermediate_size=64).save_pretrained(tmp_path / name)
    codes, values = stored(tmp_path / "plain"), stored(tmp_path / "plain")
    for key in [key for key in values if key.endswith("proj.weight")]:
        codes[key], state = bnb.functional.quantize_4bit(values[key], compress_statistics=True, quant_type="nf4")
        codes |= {f"{key}.{part}": tensor.clone() for part, tensor in state.as_dict(packed=True).items()}
        values[key] = bnb.functional.dequantize_4bit(codes[key], state)
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    store(tmp_path / "quantized", codes, quantization_config=settings)
    store(tmp_path / "plain", values)
    train(tmp_path / "run", model_name_or_path=tmp_path / "quantized", load_in_4bit=load_in_4bit, **data | STEPS)
    assert ("its experts are in float32" in capsys.readouterr().out) != load_in_4bit
    train(tmp_path / "want", model_name_or_path=tmp_path / "plain", **data | STEPS)
    assert_same_result(tmp_path / "run", tmp_path / "want", 0.05 if load_in_4bit else 1e-3)
