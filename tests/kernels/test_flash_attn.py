import inspect
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import longctx_kernels as flash
from longctx_kernels import runtime
from longctx_kernels.attention import dispatch, dropout
from tests.kernels.flash_oracle import assert_near, of_sequence, reference
from tests.kernels.oracle import gpu, needs_interpreter, target
from tests.probes import no_host_sync

ON_CPU, ON_GPU = target("torch", "cpu", torch.float32), target(None, "cuda", torch.bfloat16, gpu)
PLACES = [ON_CPU, target("triton", "cpu", torch.float16, needs_interpreter), ON_GPU]


@pytest.fixture
def place(request, monkeypatch):
    """Makes random tensors, on a device whose usual backend is the one under test."""
    backend, device, dtype = getattr(request, "param", ON_CPU.values[0])
    if backend:
        monkeypatch.setattr(dispatch.BACKENDS[backend], "is_default_on", lambda device: True)
        monkeypatch.setattr(runtime, "INTERPRETED", backend == "triton")
    return lambda *shape: torch.randn(*shape, 128 if device == "cuda" else 16, device=device, dtype=dtype)


def everywhere(test):
    return pytest.mark.parametrize("place", PLACES, indirect=True)(test)


def cumulative(lengths, like):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=like.device)


def assert_as_documented(results, qkv, sequences, options, dropout_p=0.0):
    """`sequences` indexes each one's queries and keys. The dropout mask is read off the returned weights."""
    out, lse, signed = results
    exact, d_out = [t.detach().double().requires_grad_() for t in qkv], torch.randn_like(out)
    want = torch.zeros_like(out, dtype=torch.float64)
    for number, (rows, keys) in enumerate(sequences):
        q, k, v = exact[0][rows], exact[1][keys], exact[2][keys]
        own = signed[number, :, : len(q), : len(k)] if dropout_p else None
        factors = ~own.signbit() / torch.tensor(1 - dropout_p).double() if dropout_p else 1
        want[rows], want_lse, weights = reference(q, k, v, factors=factors, **of_sequence(options, number))
        assert_near(lse[rows] if lse.ndim == 3 else lse[:, rows], want_lse, torch.float32)
        if dropout_p:
            assert_near(own.abs(), weights, out.dtype)
    got = out, *torch.autograd.grad(out, qkv, d_out)
    for a, b in zip(got, [want, *torch.autograd.grad(want, exact, d_out.double())], strict=True):
        assert_near(a, b, out.dtype)


def test_the_arguments_are_flash_attention_2s_in_its_order():
    shared = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    varlen = f"cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {shared}"
    for name, arguments in {
        "func": f"q k v {shared}",
        "kvpacked_func": f"q kv {shared}",
        "qkvpacked_func": f"qkv {shared}",
        "varlen_func": f"q k v {varlen} block_table",
        "varlen_kvpacked_func": f"q kv {varlen}",
        "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {shared}",
        "with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        "block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
        "return_softmax_lse",
    }.items():
        assert list(inspect.signature(getattr(flash, f"flash_attn_{name}")).parameters) == arguments.split()


@pytest.mark.parametrize("window_size", [(-1, -1), (0, 0), (3, -1), (-1, 2), (4, 1), (100, 100), (2**40, -5)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (2, 25), (13, 4)])
def test_masks_line_up_at_the_bottom_right(place, queries, keys, causal, window_size):
    qkv = [t.requires_grad_() for t in (place(2, queries, 4), place(2, keys, 2), place(2, keys, 2))]
    options = {"causal": causal, "window_size": window_size}
    results = flash.flash_attn_func(*qkv, return_attn_probs=True, **options)
    assert results[2].numel() == 0
    assert_as_documented(results, qkv, [(0, 0), (1, 1)], options)
    with torch.no_grad():  # where few queries take another kernel
        torch.testing.assert_close(flash.flash_attn_func(*qkv, **options), results[0])


@everywhere
@pytest.mark.parametrize(
    ("dropout_p", "alibi", "softcap"), [(0, None, 0), (0.3, None, 0), (0.1, (5, 4), 3), (0, (4,), 0)]
)
def test_varlen_with_empty_sequences_and_rows_past_the_last(place, dropout_p, alibi, softcap):
    qkv = [t.requires_grad_() for t in (place(190, 4), place(230, 2), place(230, 2))]
    cu_q, cu_k = cumulative([0, 140, 3, 30, 1], qkv[0]), cumulative([5, 170, 0, 20, 9], qkv[0])
    options = {"causal": not softcap, "window_size": (150, 40), "softcap": softcap, "softmax_scale": 0.11}
    options["alibi_slopes"] = alibi and 0.05 * torch.rand(alibi, device=cu_q.device)
    results = flash.flash_attn_varlen_func(*qkv, cu_q, cu_k, 140, 170, dropout_p, return_attn_probs=True, **options)
    assert results[1].shape == (4, 190)
    assert not results[0][174:].any()
    slices = ([slice(*ends) for ends in itertools.pairwise(cu.tolist())] for cu in (cu_q, cu_k))
    assert_as_documented(results, qkv, list(zip(*slices, strict=True)), options, dropout_p)


@everywhere
def test_nan_in_a_servers_spare_rows_reaches_nothing(place):
    qkv = place(40, 3, 2)
    cu = cumulative([1, 0, 20], qkv)
    want = flash.flash_attn_varlen_qkvpacked_func(qkv[:21], cu, 20, causal=True)
    qkv[21:] = torch.nan
    got = flash.flash_attn_varlen_qkvpacked_func(qkv, cu, 20, causal=True)
    torch.testing.assert_close(got[:21], want)
    assert not got[21:].any()


@everywhere
def test_query_lengths_0_1_0_1(place):
    qkv = [t.requires_grad_() for t in (place(2, 4), place(70, 2), place(70, 2))]
    cu_q, cu_k = cumulative([0, 1, 0, 1], qkv[0]), cumulative([10, 20, 5, 35], qkv[0])
    results = flash.flash_attn_varlen_func(*qkv, cu_q, cu_k, 1, 35, causal=True, return_attn_probs=True)
    assert_as_documented(results, qkv, [(slice(0, 1), slice(10, 30)), (slice(1, 2), slice(35, 70))], {"causal": True})


def test_packed_forms_hand_on_every_option(place):
    qkv = place(2, 11, 3, 2).requires_grad_()
    q, k, v = qkv.unbind(2)
    flat, cu = qkv.flatten(0, 1), cumulative([11, 11], qkv)
    options = 0.2, 0.3, False, (3, 1), 2.0, torch.rand(2), True, True
    results = []
    for name, inputs in {
        "func": (q, k, v),
        "kvpacked_func": (q, qkv[:, :, 1:]),
        "qkvpacked_func": (qkv,),
        "varlen_func": (*flat.unbind(1), cu, cu, 11, 11),
        "varlen_kvpacked_func": (flat[:, 0], flat[:, 1:], cu, cu, 11, 11),
        "varlen_qkvpacked_func": (flat, cu, 11),
    }.items():
        torch.manual_seed(1)
        out, _, weights = getattr(flash, f"flash_attn_{name}")(*inputs, *options)
        results.append([out.flatten(), weights, *torch.autograd.grad(out.square().sum(), qkv)])
    torch.testing.assert_close(results[1:], results[:1] * 5)


@pytest.mark.parametrize("place", [ON_CPU, ON_GPU], indirect=True)
def test_varlen_over_pages(place):
    q, k, v = place(7, 4), place(6, 16, 2), place(6, 16, 2)
    pages = torch.tensor([[4, 1, 3], [9, 9, 9], [2, -1, -1]], dtype=torch.int32, device=q.device)
    k[0] = v[0] = k[3, 5:] = v[3, 5:] = torch.nan
    cu_q, cu_k = cumulative([5, 1, 1], q), cumulative([37, 0, 16], q)
    got = flash.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 5, 37, causal=True, block_table=pages)
    first = reference(q[:5], *(t[[4, 1, 3]].flatten(0, 1)[:37] for t in (k, v)), causal=True)[0]
    assert_near(got, torch.cat([first, 0 * first[:1], reference(q[6:], k[2], v[2])[0]]), q.dtype)


@pytest.mark.parametrize("probability", [0.02, 0.5])
def test_dropouts_mask_has_its_rate_and_no_pattern(probability):
    numbers, seed = torch.arange(512, dtype=torch.int32), dropout.draw_seed("cpu")
    mask, of_next_part = (dropout.kept(seed + n, probability, 4, numbers, numbers).double() for n in (0, 1))
    z, other = ((m - 1 + probability) / (probability * (1 - probability)) ** 0.5 for m in (mask, of_next_part))
    squares = z * z.roll(1, 1) * z.roll(1, 2) * z.roll((1, 1), (1, 2))
    pairs = (z * z.roll(shift, axis) for axis in range(3) for shift in (1, 2, 65))
    for centred in (z, z * other, (z * z.mT).triu(1), squares, *pairs):
        assert centred.sum().abs() < 4.5 * centred.norm()
    for axis in (1, 2):
        assert z.sum(axis).square().mean() / 512 == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("place", [ON_CPU, ON_GPU], indirect=True)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_dropout(place, reentrant):
    def layer(qkv):
        return flash.flash_attn_qkvpacked_func(qkv, 0.5, causal=True).square()

    qkv, gradients = place(2, 30, 3, 2).requires_grad_(), []
    for function in (layer, lambda qkv: checkpoint(layer, qkv, use_reentrant=reentrant)):
        torch.manual_seed(1)
        qkv.grad = None
        function(qkv).sum().backward()
        gradients.append(qkv.grad)
    assert torch.equal(*gradients)
    assert not torch.equal(layer(qkv), layer(qkv))


def test_compiles_as_one_graph(place):
    def layer(qkv, cu, slopes):
        return flash.flash_attn_varlen_qkvpacked_func(qkv, cu, 9, 0.2, causal=True, alibi_slopes=slopes)

    qkv, slopes, results = place(12, 3, 2).requires_grad_(), torch.rand(2), []
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        out = function(qkv, cumulative([3, 9], qkv), slopes)
        results.append([out, *torch.autograd.grad(out.square().sum(), qkv)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("place", [ON_GPU], indirect=True)
def test_never_waits_for_the_gpu(place):
    qkv, slopes = place(300, 3, 2).requires_grad_(), torch.rand(2, device="cuda")
    cu = cumulative([100, 200], qkv)
    with no_host_sync():
        out = flash.flash_attn_varlen_qkvpacked_func(qkv, cu, 200, 0.1, alibi_slopes=slopes)
        (out + flash.flash_attn_qkvpacked_func(qkv[None], causal=True)[0]).sum().backward()
    assert qkv.grad.isfinite().all()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dropout_p": 1.0}, "dropout"),
        ({"softmax_scale": 0.0}, "scale"),
        ({"window_size": (1,)}, "window_size"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, "alibi_slopes get no gradient"),
        ({"q": torch.ones(5, 2, 16)}, r"q must be \[batch"),
        ({"q": torch.ones(2, 5, 2, 16)}, "equally many"),
    ],
)
def test_bad_arguments_are_named(place, options, named):
    with pytest.raises((ValueError, NotImplementedError), match=named):
        flash.flash_attn_func(**dict.fromkeys("qkv", place(1, 5, 2)) | options)
