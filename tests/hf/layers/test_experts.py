"""Fused experts in a patched model, against the stock model on each document alone."""

import copy
import gc
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.layer import ParamWrapper
from torch import nn
from torch.nn.utils import parametrize
from transformers.models.auto.configuration_auto import model_type_to_module_name

import longctx
from longctx.hf.layers.experts import is_experts, is_fused_experts
from longctx.hf.layers.experts.activation import recognised_activation
from longctx.hf.layers.fusion import fuse
from longctx.hf.patch import apply_patch
from longctx.hf.state import PatchOptions
from longctx.memory.layer_plan import LayerPlan
from longctx_kernels.experts import Activation
from longctx_kernels.experts import torch as twin
from tests.hf.families import ALL_FAMILIES, tiny_family
from tests.hf.models import assert_same_gradients, each_alone, gradients, packed, random_documents, tiny_model
from tests.kernels.oracle import needs_hopper
from tests.without_gluon import without_gluon

FAMILIES = {
    "qwen3_moe": {},
    "gpt_oss": {"swiglu_limit": 1.0},  # biases, transposed weights, interleaved and clamped
    "deepseek_v3": {"first_k_dense_replace": 0},  # a shared expert follows the routed ones
    "gemma4": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},  # a norm
    "llama4_text": {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 16},  # outside the interface
    "mixtral": {"num_local_experts": 40, "hidden_act": "gelu"},  # most get no token; no kernel has this activation
}
PLANS = {"recomputed": LayerPlan(), "kept": LayerPlan(kept=2), "tiled": LayerPlan(mlp_tiles=3, offloaded=1)}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def moe(family="qwen3_moe", lora=None, **changes):
    model = tiny_model(family, **FAMILIES[family] | changes)
    torch.manual_seed(2)
    for name, parameter in model.named_parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) if name.endswith("proj_bias") else 0
    if family != "llama4_text":
        model.set_experts_implementation("eager")
    return model if lora is None else with_lora(model, **lora)


def lora_config(**settings):
    usual = {"r": 3, "target_modules": r".*\.o_proj", "target_parameters": EXPERTS, "init_lora_weights": False}
    return LoraConfig(**usual | settings)


def with_lora(model, **settings):
    torch.manual_seed(3)
    return get_peft_model(model, lora_config(**settings))


def planned(model, plan):
    return apply_patch(model, PatchOptions(plan=PLANS[plan]))


def loss_of(model, documents):
    batch = packed(documents)
    return model.train()(**batch, labels=batch["input_ids"]).loss


def step(model, documents):
    return gradients(model, loss_of(model, documents))


@pytest.fixture
def never_merged(monkeypatch):
    """Call it to make PEFT's merging of the experts fail from then on."""
    return lambda: monkeypatch.setattr(ParamWrapper, "_activate_lora", None)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("lora", [None, {}], ids=["all weights", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_the_stock_models(family, lora, plan, never_merged):
    documents = random_documents(11, 1, 7)
    expected = each_alone(moe(family, lora), documents)[2]
    never_merged()
    model = planned(moe(family, lora), plan)
    assert sum(map(is_fused_experts, model.modules())) == 2
    assert_same_gradients(step(model, documents), expected)


@pytest.mark.parametrize(
    "lora",
    [
        {"use_rslora": True, "lora_alpha": 5},
        {"target_parameters": EXPERTS[1:]},
        {"rank_pattern": {"experts.gate_up_proj": 6}},
    ],
)
def test_lora_that_is_added_after_patch_is_never_merged(lora, never_merged):
    documents = random_documents(11, 7)
    logits, _, expected = each_alone(moe(lora=lora), documents)
    never_merged()
    model = with_lora(longctx.patch(moe()), **lora)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**packed(documents)).logits[0], logits, atol=1e-4, rtol=1e-4)
    assert_same_gradients(step(model, documents), expected)


def test_several_disabled_and_merged_adapters():
    documents, models = random_documents(11), [moe(lora={}), moe(lora={})]
    for model in models:
        torch.manual_seed(4)
        model.add_adapter("other", lora_config(r=2))
    longctx.patch(models[0])

    def assert_same_logits():
        torch.testing.assert_close(*(m(documents[0][None]).logits for m in models), atol=1e-4, rtol=1e-4)

    for active in (["other"], ["default", "other"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_same_gradients(step(models[0], documents), each_alone(models[1], documents)[2])
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_same_logits()
    models[0].merge_adapter()
    assert_same_logits()
    models[0].unmerge_adapter()
    longctx.unpatch(models[0])
    assert_same_logits()


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama_4_runs_only_the_chosen_experts(top_k):
    documents, stock, rows = random_documents(9), moe("llama4_text", num_experts_per_tok=top_k), []
    model = longctx.patch(copy.deepcopy(stock))
    experts, stock_experts = (m.model.layers[0].feed_forward.experts for m in (model, stock))
    x = torch.randn(4 * 3, 32)
    torch.testing.assert_close(experts(x), stock_experts(x))
    experts.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    assert_same_gradients(step(model, documents), each_alone(stock, documents)[2])
    assert set(rows) == {9 * top_k}


def with_dropout(model):
    for module in model.modules():
        if hasattr(module, "lora_dropout"):
            module.lora_dropout["default"] = nn.Dropout(0.4)
    return model


@pytest.mark.parametrize("plan", PLANS)
def test_with_dropout_the_gradient_is_that_of_the_loss_that_was_drawn(plan):
    lora = {"target_modules": r".*shared_experts\..*_proj"}  # which draws after the experts have
    documents, model = random_documents(17), planned(with_dropout(moe("deepseek_v3", lora).double()), plan)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    directions = [torch.randn_like(parameter) for parameter in trained]

    def loss(seed=0):
        torch.manual_seed(seed)
        return model.train()(documents[0][None]).logits.square().mean()

    def moved_by(distance):
        for parameter, direction in zip(trained, directions, strict=True):
            parameter.data += distance * direction
        return loss().item()

    assert loss(0) != loss(1)
    slope = sum((g * d).sum() for g, d in zip(torch.autograd.grad(loss(), trained), directions, strict=True))
    assert (moved_by(1e-4) - moved_by(-2e-4)) / 2e-4 == pytest.approx(slope.item(), rel=2e-3)


def test_dropout_is_on_the_experts_only_in_training_and_is_refused_where_peft_would_ignore_it():
    tokens, lora = random_documents(9)[0][None], {"target_modules": []}
    model = longctx.patch(with_dropout(moe(lora=lora)))
    assert not torch.equal(model.train()(tokens).logits, model(tokens).logits)
    torch.testing.assert_close(model.eval()(tokens).logits, moe(lora=lora)(tokens).logits, atol=1e-4, rtol=1e-4)
    model = longctx.patch(with_dropout(moe(lora=lora | {"target_parameters": ["gate.weight"]})))
    with pytest.raises(NotImplementedError, match="lora_dropout cannot run on Qwen3MoeTopKRouter"):
        model.train()(tokens)


@pytest.mark.parametrize("plan", ["recomputed", "tiled"])
@pytest.mark.parametrize(("family", "recomputes_down"), [("qwen3_moe", 0), ("deepseek_v3", 0), ("gemma4", 1)])
def test_no_product_runs_that_the_backward_does_not_need(family, recomputes_down, plan, monkeypatch):
    documents, model, multiply, flops = random_documents(12), planned(moe(family, {}), plan), twin.multiply, []
    loss = loss_of(model, documents)

    def counted(routing, x, weight, *others):
        flops.append(len(routing.tokens) * weight[0].numel() * (min(weight.shape[1:]) >= 16))
        return multiply(routing, x, weight, *others)

    monkeypatch.setattr(twin, "multiply", counted)
    monkeypatch.setattr(twin, "sum_outer_products", _only_thin(twin.sum_outer_products))
    loss.backward()
    down = 2 * 12 * 2 * 32 * 16  # layers, tokens, choices, and the weight's shape
    up, again = 2 * down, recomputes_down * (down + 2 * down * (plan == "tiled"))
    assert sum(flops) == up + (up + down) + again  # the recompute, and the inputs' gradients


def _only_thin(sum_outer_products):
    def checked(routing, left, *others):
        assert left.shape[1] < 16, "a frozen weight gets a gradient"
        return sum_outer_products(routing, left, *others)

    return checked


@pytest.mark.parametrize("penalty", [torch.square, lambda out: out.where(out > 0, 0)], ids=["itself", "a mask of it"])
def test_a_hook_that_saves_the_experts_output_gets_it_in_the_recompute(penalty):
    documents, found = random_documents(9), []
    for model in (longctx.patch(moe("deepseek_v3")), moe("deepseek_v3")):
        penalties, experts = [], model.model.layers[0].mlp.experts
        experts.register_forward_hook(lambda _, inputs, out, found=penalties: found.append(penalty(out).sum()))
        found.append(gradients(model, loss_of(model, documents) + penalties[0]))
    assert_same_gradients(*found)


@pytest.mark.parametrize("plan", PLANS)
def test_experts_in_4_bits_are_not_kept_for_the_backward(plan):
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    documents, model, stock, unpacked = random_documents(11), moe(lora={}), moe(lora={}), []
    for experts, plain in zip(*(filter(is_experts, m.modules()) for m in (model, stock)), strict=True):
        for name in ("gate_up_proj", "down_proj"):
            replace_parameter_4bit(experts, name)
            getattr(plain, name).data = getattr(experts, name)
            experts.parametrizations[name].register_forward_hook(lambda _, __, out: unpacked.append(weakref.ref(out)))
    loss = loss_of(planned(model, plan), documents)
    gc.collect()
    assert unpacked
    assert not any(reference() is not None for reference in unpacked)
    assert_same_gradients(gradients(model, loss), each_alone(stock, documents)[2])
    assert all(len(m.parametrizations.down_proj) == 1 for m in model.modules() if parametrize.is_parametrized(m))


def test_under_autocast_float32_experts_multiply_in_bfloat16(monkeypatch):
    documents, multiply, dtypes = random_documents(11), twin.multiply, set()
    monkeypatch.setattr(
        twin, "multiply", lambda r, x, w, *o: dtypes.update([x.dtype, w.dtype]) or multiply(r, x, w, *o)
    )
    model = longctx.patch(moe(num_experts_per_tok=4))  # every expert, so that rounding changes no choice
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model, documents)
    assert_same_gradients(gradients(model, loss), each_alone(moe(num_experts_per_tok=4), documents)[2], 0.1)
    assert dtypes == {torch.bfloat16}


def test_fp8_linear_rounds_the_experts_but_not_in_generate():
    model, x = longctx.patch(moe(), fp8_linear=True).eval(), []
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_hook(lambda _, inputs, out: x.append((inputs, out)))
    tokens = random_documents(9)[0][None]
    model(tokens)
    model.generate(tokens, max_new_tokens=1)
    stock = moe().model.layers[0].mlp.experts
    rounded, exact = ((out - stock(*inputs)).norm() / out.norm() for inputs, out in x)
    assert 0.01 < rounded < 0.1
    assert exact < 1e-6


@pytest.mark.parametrize(("lora", "runs_fused"), [(None, False), ({}, True)], ids=["plain", "lora"])
def test_decoding_runs_transformers_own_experts_unless_they_have_adapters(lora, runs_fused, monkeypatch):
    calls, route, tokens = [], twin.route, random_documents(12)[0][None]
    monkeypatch.setattr("longctx.hf.layers.experts.forward._is_decoding", lambda batch, _: batch.form.has_cache)
    monkeypatch.setattr(twin, "route", lambda *args: calls.append(1) or route(*args))
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = (m.eval().generate(tokens, **options).logits for m in (longctx.patch(moe(lora=lora)), moe(lora=lora)))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert bool(calls) == runs_fused


def test_a_deep_copy_runs_its_own_experts_and_takes_keywords():
    model = longctx.patch(moe("gpt_oss"))
    experts, stock = (m.model.layers[0].mlp.experts for m in (copy.deepcopy(model), moe("gpt_oss")))
    model.model.layers[0].mlp.experts.down_proj.data.zero_()
    x, (weights, chosen) = torch.randn(5, 32), torch.rand(5, 4).topk(2)
    torch.testing.assert_close(experts(x, routing_weights=weights, router_indices=chosen), stock(x, chosen, weights))


def test_the_activations_of_real_configs_are_recognised():
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearExperts
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

    with torch.device("meta"):
        expected = {
            GptOssExperts(transformers.GptOssConfig()): Activation("swish", "interleaved", 1.702, 1.0, 7.0),
            NemotronHExperts(transformers.NemotronHConfig()): Activation("relu2", "ungated"),
            KimiLinearExperts(transformers.KimiLinearConfig()): Activation(),
        }
    assert {experts: recognised_activation(experts) for experts in expected} == expected


def _families_with_experts():
    files = Path(transformers.models.__file__).parent.glob("*/modeling_*.py")
    folders = {path.parent.name for path in files if "@use_experts_implementation" in path.read_text()}
    return [family for family in ALL_FAMILIES if model_type_to_module_name(family) in folders]


@pytest.mark.slow
def test_the_experts_of_every_family_are_fused_and_exact():
    checked, unrecognised = set(), set()
    for family in _families_with_experts():
        try:
            model = tiny_family(family)
        except Exception:
            continue
        model.set_experts_implementation("eager")
        for stock in (m for m in model.modules() if hasattr(m, "has_gate") and type(m) not in checked):
            checked.add(type(stock))
            fused = copy.deepcopy(stock)
            fuse(fused)
            assert is_fused_experts(fused), family
            if recognised_activation(stock) is None:
                unrecognised.add(type(stock).__name__)
            count, *widths = stock.down_proj.shape
            x = 30 * torch.randn(9, widths[stock.is_transposed])  # large enough for any clamp
            weights, chosen = torch.rand(9, count).topk(min(2, count))
            got, want = (gradients(m, m(x, chosen, weights).square().sum()) for m in (fused, stock))
            assert_same_gradients(got, want, 1e-4)
    assert len(checked) > 40
    assert unrecognised <= {"Inkling2Experts", "Inkling2LoopExperts"}  # which softcap their gate


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_router_on_the_top_k_kernel_is_the_stock_router(family, monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))  # read when a kernel's module is imported
    from longctx_kernels.experts.triton.top_k import TopK

    calls, apply = [], TopK.apply
    monkeypatch.setattr(TopK, "apply", lambda *args: calls.append(1) or apply(*args))
    monkeypatch.setattr("longctx.hf.layers.experts.router.fuses", lambda _: True)
    blocks = [model.model.layers[0].mlp.to(device) for model in (longctx.patch(moe(family)), moe(family))]
    x = torch.randn(1, 9, 32, device=device)
    assert_same_gradients(*(gradients(block, block(x).square().sum()) for block in blocks))
    assert calls


def assert_exact_in_bfloat16_on_a_gpu(family, plan):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
    sizes |= {"initializer_range": 0.03, "num_experts_per_tok": 4}  # every expert, so that rounding changes no choice
    sizes |= {"swiglu_limit": 7.0} if family == "gpt_oss" else {}
    documents, model = random_documents(200, 1, 130), planned(moe(family, {}, **sizes).to("cuda", torch.bfloat16), plan)
    got = step(model, [document.cuda() for document in documents])
    expected = each_alone(moe(family, {}, **sizes), documents)[2]
    assert_same_gradients({name: gradient.float().cpu() for name, gradient in got.items()}, expected, 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_in_bfloat16_on_a_gpu(family, plan):
    assert_exact_in_bfloat16_on_a_gpu(family, plan)


@pytest.mark.gpu
@needs_hopper
def test_training_goes_on_without_gluon(caplog):
    with without_gluon():
        assert_exact_in_bfloat16_on_a_gpu("qwen3_moe", "recomputed")
    assert sum("failed to load or compile" in message for message in caplog.messages) == 2  # attention, and experts


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, {}], ids=["all weights", "lora"])
def test_generate_on_a_gpu(lora):
    tokens, (model, stock) = random_documents(12)[0][None].cuda(), (moe(lora=lora).cuda().eval() for _ in "ab")
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = (m.generate(tokens, **options).logits for m in (longctx.patch(model), stock))
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)
