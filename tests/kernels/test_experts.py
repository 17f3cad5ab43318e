"""The experts' kernels and their PyTorch twin, against merged weights in float64."""

import importlib
import random
from unittest import mock

import pytest
import torch

from longctx_kernels import runtime
from longctx_kernels.experts import Activation, Adapter, Experts, PackedWeight, Projection, apply_experts
from tests.without_gluon import without_gluon

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter gets bfloat16 wrong
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
ACTIVATIONS = {
    "swiglu": Activation(),
    "geglu": Activation("gelu_tanh"),
    "gpt_oss": Activation("swish", "interleaved", alpha=1.702, up_offset=1.0, limit=0.75),
    "clamped_after": Activation(limit=0.5, clamps_after=True),
    "relu2": Activation("relu2", "ungated"),
}


def case(
    dtype, *, tokens=37, count=4, top_k=2, hidden=24, inner=40, activation="swiglu", transposed=False, bias=False,
    ranks=(), routing="random",
):  # fmt: skip
    """Return leaves by name, the choices, and a function that builds the experts from such leaves."""
    function, leaves = ACTIVATIONS[activation], {"x": torch.randn(tokens, hidden), "weights": torch.rand(tokens, top_k)}
    widths = {"up": (hidden, inner * (1 if function.layout == "ungated" else 2)), "down": (inner, hidden)}
    for name, (into, out) in widths.items():
        leaves[name] = torch.randn(count, *((into, out) if transposed else (out, into))) / into**0.5
        leaves |= {f"{name}_bias": torch.randn(count, out) / 3} if bias else {}
        for i, rank in enumerate(ranks):
            leaves[f"{name}_a{i}"] = torch.randn(count, rank, into) / into**0.5
            leaves[f"{name}_b{i}"] = torch.randn(count, rank, out) / rank**0.5
    scores = torch.rand(tokens, count + (routing == "some to no expert"))
    scores[:, :top_k] += routing == "all to the same"
    leaves = {name: leaf.to(DEVICE, dtype).requires_grad_() for name, leaf in leaves.items()}

    def build(t):
        up, down = (
            Projection(t[n], transposed, t.get(f"{n}_bias"), [
                Adapter(t[f"{n}_a{i}"], t[f"{n}_b{i}"], 0.3) for i in range(len(ranks))
            ])
            for n in widths
        )  # fmt: skip
        return Experts(up, function, down)

    return leaves, scores.topk(top_k).indices.to(DEVICE), build


def merged(experts, x, chosen, weights):
    def project(projection, rows, e):
        weight = projection.weight[e] if projection.transposed else projection.weight[e].T
        weight = weight + sum(scale * a[e].T @ b[e] for a, b, scale, _ in projection.adapters)
        return rows @ weight + (0 if projection.bias is None else projection.bias[e])

    out = torch.zeros_like(x)
    for e in range(len(experts.up.weight)):
        tokens, slots = torch.where(chosen == e)
        rows = project(experts.down, experts.activation(project(experts.up, x[tokens], e)), e)
        rows = rows if experts.post_norm is None else experts.post_norm(rows, torch.full_like(tokens, e))
        out = out.index_add(0, tokens, rows * weights[tokens, slots, None])
    return out


def results(run, leaves, chosen, build, **options):
    out = run(build(leaves), leaves["x"], chosen, leaves["weights"], **options)
    trained = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return {"out": out, **dict(zip(trained, torch.autograd.grad(out, list(trained.values()), d_out), strict=True))}


def errors(leaves, chosen, build, **options):
    got = results(apply_experts, leaves, chosen, build, **options)
    wide = {name: leaf.detach().double().requires_grad_(leaf.requires_grad) for name, leaf in leaves.items()}
    want = results(merged, wide, chosen, build)
    return {name: ((got[name] - want[name]).norm() / (want[name].norm() + 1e-30)).item() for name in want}


def assert_exact(leaves, chosen, build, slack=1):
    found = errors(leaves, chosen, build)
    assert all(error <= slack * TOLERANCE[leaves["x"].dtype] for error in found.values()), found


@pytest.fixture(autouse=True)
def _unwritten_memory_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills what `torch.empty` returns
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "swiglu", "ranks": (3,)},
        {"activation": "geglu", "routing": "all to the same", "tokens": 150},
        {"activation": "gpt_oss", "transposed": True, "bias": True, "ranks": (16, 2)},
        {"activation": "clamped_after", "bias": True, "routing": "some to no expert"},
        {"activation": "relu2", "tokens": 1, "top_k": 3},
    ],
    ids=lambda settings: settings["activation"],
)
def test_values_and_gradients(dtype, settings):
    assert_exact(*case(dtype, **settings))


@pytest.mark.parametrize("seed", range(40))
def test_any_case_in_float64(seed):
    draw = random.Random(seed)
    count = draw.randint(1, 7)
    leaves, chosen, build = case(
        torch.float64, tokens=draw.choice([0, 1, 5, 30]), count=count, top_k=draw.randint(1, count),
        hidden=draw.randint(1, 9), inner=draw.randint(1, 9), activation=draw.choice(list(ACTIVATIONS)),
        transposed=draw.random() < 0.5, bias=draw.random() < 0.5, ranks=draw.choice([(), (1,), (2, 5)]),
        routing=draw.choice(["random", "all to the same", "some to no expert"]),
    )  # fmt: skip
    for name in draw.sample(list(leaves), len(leaves) // 2):
        leaves[name].requires_grad_(False)
    assert_exact(leaves, chosen, build)


def test_in_16_bits_with_loras_gradients_summed_in_several_chunks(monkeypatch):
    monkeypatch.setattr("longctx_kernels.experts.triton.outer_products.CHUNK", 256)
    assert_exact(*case(HALF, count=3, ranks=(4,), tokens=260, routing="all to the same"))


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(("count", "k"), [(128, 8), (5, 5), (40, 3)])
def test_top_k_takes_the_first_of_equal_scores_as_a_stable_sort_does(dtype, count, k):
    from longctx_kernels.experts.triton.top_k import TopK

    scores = (torch.randint(-9, 9, (19, count)) + 0.5).to(DEVICE, dtype)
    scores[0], scores[1, 2], scores[2, 1] = -torch.inf, torch.nan, torch.inf
    got, want = TopK.apply(scores.requires_grad_(), k), [t[:, :k] for t in scores.sort(descending=True, stable=True)]
    d_values = torch.randn_like(want[0])
    got, want = ([*both, *torch.autograd.grad(both[0], scores, d_values)] for both in (got, want))
    torch.testing.assert_close(got, want, atol=0, rtol=0, equal_nan=True)
    if DEVICE == "cuda":  # whose own top-k breaks ties that way too, so the same experts are chosen
        assert torch.equal(got[1].sort().values, scores.topk(k).indices.sort().values)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {"hidden": 2048, "inner": 768, "count": 16, "top_k": 8, "ranks": (16,)},
        {"hidden": 2048, "inner": 768, "count": 16, "top_k": 8, "routing": "all to the same"},
        {"hidden": 2880, "inner": 2880, "activation": "gpt_oss", "transposed": True, "bias": True, "ranks": (16,)},
        {"hidden": 328, "inner": 200, "activation": "relu2", "ranks": (128,), "routing": "some to no expert"},
        {"hidden": 100, "inner": 70, "ranks": (2,)},  # which TMA cannot address
    ],
    ids=lambda settings: f"{settings['hidden']}x{settings['inner']}",
)
def test_at_real_widths_without_a_sync_and_the_same_each_time(settings):
    for tokens in (3001, 1):
        leaves, chosen, build = case(torch.bfloat16, tokens=tokens, **settings)
        assert_exact(leaves, chosen, build, slack=5 if "activation" in settings else 1)  # rounding moves the kinks
        first = results(apply_experts, leaves, chosen, build)
        assert all(map(torch.equal, first.values(), results(apply_experts, leaves, chosen, build).values()))
        torch.cuda.set_sync_debug_mode("error")
        try:
            apply_experts(build(leaves), leaves["x"], chosen, leaves["weights"]).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_an_activation_and_a_norm_with_weights_of_their_own(dtype):
    leaves, chosen, build = case(dtype, bias=True, ranks=(2,), routing="some to no expert")
    leaves |= {name: torch.rand(4, device=DEVICE, dtype=dtype).requires_grad_() for name in ("slope", "gain")}

    def with_both(t):
        return build(t)._replace(
            activation=lambda rows: torch.tanh(rows[:, :40] * t["slope"].sum()) * rows[:, 40:],
            post_norm=lambda rows, experts: torch.rms_norm(rows, [24], eps=1e-3) * t["gain"][experts, None],
        )

    assert_exact(leaves, chosen, with_both)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_dropout_acts_on_each_adapters_input_alone(dtype, monkeypatch):
    leaves, chosen, build = case(dtype, ranks=(2, 3), bias=True)
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p: x * (1 + p))

    def dropping(t):
        experts = build(t)
        up, down = (
            p._replace(adapters=[p.adapters[0], p.adapters[1]._replace(scale=0.2, dropout=0.5)])
            for p in (experts.up, experts.down)
        )
        return experts._replace(up=up, down=down)

    got, want = (results(apply_experts, leaves, chosen, builder) for builder in (dropping, build))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_a_packed_weight_is_unpacked_for_each_product_and_never_saved():
    leaves, chosen, build = case(torch.float64, ranks=(2,))
    weights, calls, saved = {name: leaves.pop(name).detach() for name in ("up", "down")}, [], []
    packed = {n: PackedWeight(w.shape, lambda n=n: calls.append(n) or weights[n].clone()) for n, w in weights.items()}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        got = results(apply_experts, leaves, chosen, lambda t: build(t | packed))
    torch.testing.assert_close(got, results(merged, leaves, chosen, lambda t: build(t | weights)))
    assert calls == ["up", "down", "down", "up"]
    assert not {w.shape for w in weights.values()} & set(saved)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("transposed", [False, True])
def test_fp8_is_rounded_and_the_kernels_round_as_the_twin_does(device, transposed, monkeypatch):
    if device != DEVICE:
        pytest.skip("the GPU's case runs the twin too")
    monkeypatch.setattr(runtime, "INTERPRETED", False)  # whose casts to FP8 are wrong
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    leaves, chosen, build = case(dtype, tokens=300, hidden=320, inner=144, ranks=(4,), bias=True, transposed=transposed)
    assert 0.01 < max(errors(leaves, chosen, build, fp8=True).values()) < 0.1
    if device == "cuda":
        got = results(apply_experts, leaves, chosen, build, fp8=True)
        on_cpu = {name: leaf.detach().cpu().float().requires_grad_() for name, leaf in leaves.items()}
        for name, want in results(apply_experts, on_cpu, chosen.cpu(), build, fp8=True).items():
            assert (got[name].cpu() - want).norm() < 0.025 * want.norm(), name


@pytest.fixture
def gluon_kernel(monkeypatch):
    """Makes this device an H100 whose Gluon kernel cannot be imported. Returns a function that puts one in place."""
    module = importlib.import_module("longctx_kernels.experts.triton.multiply")
    monkeypatch.setattr(module, "INTERPRETED", False)
    monkeypatch.setattr(module, "is_hopper", lambda device: True)
    with without_gluon(), pytest.MonkeyPatch.context() as patch:
        yield lambda kernel: patch.setattr("longctx_kernels.experts.hopper", mock.Mock(multiply=kernel), raising=False)


@pytest.mark.parametrize("stage", ["import", "compile"])
def test_without_gluon_the_triton_kernel_takes_over_and_says_so_once(gluon_kernel, stage, caplog):
    kernel = mock.Mock(side_effect=RuntimeError("at 3:4:\n    tma.load()\nPassManager::run failed"))
    if stage == "compile":
        gluon_kernel(kernel)
    assert_exact(*case(HALF, hidden=72, inner=72, ranks=(4,)))
    (message,) = caplog.messages
    assert "slower Triton kernel" in message
    assert {"import": "ModuleNotFoundError", "compile": "RuntimeError: PassManager::run failed"}[stage] in message
    assert kernel.call_count == (stage == "compile")


def test_running_out_of_memory_is_no_reason_to_give_gluon_up(gluon_kernel, caplog):
    gluon_kernel(mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            results(apply_experts, *case(HALF))
    assert not caplog.messages
