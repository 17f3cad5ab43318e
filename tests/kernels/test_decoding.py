import random

import pytest
import torch

from longctx_kernels import flash_attn_with_kvcache, runtime
from longctx_kernels.decoding.contract import Cache, Decoding
from longctx_kernels.decoding.dispatch import decode
from longctx_kernels.flash_attn import kvcache
from tests.kernels.flash_oracle import assert_near, of_sequence, reference
from tests.kernels.oracle import gpu, needs_interpreter, target
from tests.probes import largest_allocation, no_host_sync

ON_CPU, ON_GPU = target("torch", "cpu", torch.float32), target("triton", "cuda", torch.bfloat16, gpu)
PLACES = [ON_CPU, target("triton", "cpu", torch.float16, needs_interpreter), ON_GPU]
everywhere = pytest.mark.parametrize("place", PLACES, indirect=True)
on_a_gpu = pytest.mark.parametrize("place", [ON_GPU], indirect=True)


class Place:
    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype

    def __call__(self, *shape):
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@pytest.fixture
def place(request, monkeypatch):
    backend, device, dtype = getattr(request, "param", ON_CPU.values[0])
    if backend == "torch":
        monkeypatch.setattr(runtime, "INTERPRETED", False)
    return Place(device, dtype)


def turned(x, cos, sin, slots, interleaved):
    """Rotary embedding as a product of complex numbers."""
    pairs, exact = cos.shape[1], x.double()
    part = exact[..., : 2 * pairs]
    part = part.unflatten(-1, (pairs, 2)) if interleaved else part.unflatten(-1, (2, pairs)).mT
    part = torch.view_as_complex(part.contiguous()) * torch.complex(cos.double(), sin.double())[slots, None]
    part = torch.view_as_real(part)
    return torch.cat([(part if interleaved else part.mT).flatten(-2), exact[..., 2 * pairs :]], -1).to(x.dtype)


def check(place, lengths, queries=1, new=0, heads=(4, 2), dim=32, page=None, rows=None, leftpad=None, **options):
    """One call on a cache that is NaN wherever no sequence lies. `rotary` is (pairs, interleaved)."""
    batch, rotary, splits = len(lengths), options.pop("rotary", None), options.pop("num_splits", 0)
    size = page or max(lengths) + new + 7
    per_sequence = (max(lengths) + new) // size + 1
    table = torch.randperm(batch * per_sequence + 2)[: batch * per_sequence].view(batch, -1)
    table = table if page else torch.tensor(rows or range(batch))[:, None]
    cache = torch.nan * place(2, batch * per_sequence + 2, heads[1], size, dim).transpose(2, 3)
    q, fresh = place(batch, queries, heads[0], dim), place(2, batch, new, heads[1], dim)
    angles = 6 * torch.rand(size * per_sequence + queries, rotary[0] if rotary else 0, device=place.device)
    cos, sin = angles.cos().to(place.dtype), angles.sin().to(place.dtype)

    addresses = []
    for number, length in enumerate(lengths):
        slots = torch.arange(leftpad[number] if leftpad else 0, length + new)
        stored, within = table[number, slots // size], slots % size
        cache[:, stored[slots < length], within[slots < length]] = place(2, len(slots) - new, heads[1], dim)
        addresses.append((stored, within))
        if page:
            table[number, -(-(length + new) // size) :] = -1
    want_cache = cache.clone()

    arguments = {"cache_seqlens": place.ints(lengths), "num_splits": splits, "return_softmax_lse": True}
    for name, value in {
        "cache_batch_idx": rows,
        "cache_leftpad": leftpad,
        "block_table": page and table.tolist(),
    }.items():
        arguments[name] = value and place.ints(value)
    if rotary:
        arguments |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": rotary[1]}
    out, lse = flash_attn_with_kvcache(q, *cache, *(fresh if new else ()), **arguments, **options)

    advance = options.get("causal", False) or options.get("window_size", (-1, -1)) != (-1, -1)
    for number, (length, (stored, within)) in enumerate(zip(lengths, addresses, strict=True)):
        own_q, (k, v) = q[number], fresh[:, number]
        if rotary:
            k = turned(k, cos, sin, length + torch.arange(new), rotary[1])
            own_q = turned(own_q, cos, sin, length + torch.arange(queries) * advance, rotary[1])
        want_cache[:, stored[len(stored) - new :], within[len(stored) - new :]] = torch.stack([k, v])
        want, want_lse, _ = reference(own_q, *want_cache[:, stored, within], **of_sequence(options, number))
        assert_near(out[number], want, place.dtype)
        assert_near(lse[number], want_lse, place.dtype if rotary else torch.float32)
    torch.testing.assert_close(cache, want_cache, equal_nan=True)
    assert arguments["cache_seqlens"].tolist() == lengths


@everywhere
@pytest.mark.parametrize("splits", [0, 1, 3, 70])
def test_any_number_of_splits_and_a_sequence_with_no_keys(place, splits):
    check(place, [0, 600] if splits > 3 else [1, 0, 600, 129], heads=(2, 1), num_splits=splits)


@everywhere
@pytest.mark.parametrize(("heads", "dim"), [((7, 1), 96), ((3, 3), 128), ((20, 1), 256), ((4, 2), 40)])
def test_heads_and_dims(place, heads, dim):
    check(place, [150, 3], queries=2, new=2, heads=heads, dim=dim, causal=True, num_splits=2)


@everywhere
@pytest.mark.parametrize("page", [16, 48, 256])
def test_pages(place, page):
    check(place, [300, 0, page - 1], queries=3, new=3, page=page, causal=True, rotary=(16, False), num_splits=2)


@everywhere
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window_size": (20, -1)}], ids=str)
def test_rotary_with_rows_and_left_padding(place, interleaved, mask):
    check(place, [70, 9], queries=3, new=2, rows=[3, 0], leftpad=[33, 9], rotary=(8, interleaved), **mask)


@everywhere
def test_a_long_chunk_of_queries_with_every_option(place):
    options = {"softcap": 2.0, "softmax_scale": 0.3, "alibi_slopes": torch.rand(2, 4, device=place.device) / 9}
    check(place, [140, 0], queries=35, new=9, window_size=(50, 4), num_splits=2, **options)


def test_random_calls(place):
    for rng in map(random.Random, range(60)):
        lengths = [rng.choice([0, 1, 15, 16, 200, 1100]) for _ in range(rng.randint(1, 3))]
        options = {"queries": rng.choice([1, 5, 130]), "new": rng.choice([0, 1, 20]), "causal": rng.random() < 0.5}
        options |= {"window_size": (rng.choice([-1, 0, 30]), rng.choice([-1, 0, 3])), "page": rng.choice([None, 16])}
        options |= {"alibi_slopes": rng.choice([None, torch.rand(4) / 99]), "num_splits": rng.choice([0, 1, 5])}
        check(place, lengths, leftpad=rng.choice([None, [rng.randint(0, n) for n in lengths]]), **options)


@everywhere
def test_lengths_as_one_number_or_left_out(place):
    q, (k, v) = place(2, 1, 4, 32), place(2, 3, 50, 2, 32)
    for length in (None, 20, 0):
        want = torch.stack([reference(q[n], k[n, :length], v[n, :length])[0] for n in range(2)])
        assert_near(flash_attn_with_kvcache(q, k, v, cache_seqlens=length), want, place.dtype)
    assert flash_attn_with_kvcache(q[:, :0], k, v).shape == (2, 0, 4, 32)


@everywhere
def test_first_slots_for_each_query_and_padding_inside_a_row(place):
    q, k, v = place(2, 2, 4, 32), place(2, 300, 2, 32), place(2, 300, 2, 16)
    real, starts = torch.rand(2, 300, device=place.device) < 0.7, [[5, 200], [300, 0]]
    cache = Cache(k, v, None, None, None, 290)
    out, _ = decode(Decoding(q, cache, 300, 0, 32**-0.5, None, place.ints(starts), real, splits=2))
    for row, query in ((0, 0), (0, 1), (1, 0), (1, 1)):
        seen = [slot for slot in real[row].nonzero()[:, 0].tolist() if starts[row][query] <= slot < 289 + query]
        assert_near(out[row, query], reference(q[row, query, None], k[row, seen], v[row, seen])[0][0], place.dtype)


@everywhere
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(
    ("lengths", "table"),
    [
        ([31, 5], {}),
        ([-9, 5], {}),
        ([5, 5], {"cache_batch_idx": [2, 1]}),
        ([5, 5], {"cache_batch_idx": [-1, 1]}),
        ([63, 5], {"block_table": [[0, 0], [1, 1]]}),
        ([31, 5], {"block_table": [[0, 2], [1, 1]]}),
    ],
)
def test_what_lies_outside_the_cache_is_never_touched(place, monkeypatch, lengths, table, splits):
    memory, q, new = place(2, 4, 40, 2, 32), place(2, 1, 4, 32), place(2, 2, 3, 2, 32)
    before, (k, v) = memory.clone(), memory[:, 1:3, 4:36]
    options = {name: place.ints(value) for name, value in (table | {"cache_seqlens": lengths}).items()}
    if place.device == "cpu":
        with pytest.raises(ValueError, match=r"must be from 0"):
            flash_attn_with_kvcache(q, k, v, *new, **options)
        assert torch.equal(memory, before)
        monkeypatch.setattr(kvcache, "_check_contents", lambda *_: None)  # as on a GPU
    out = flash_attn_with_kvcache(q, k, v, *new, num_splits=splits, **options)
    assert out[0].isnan().all()
    assert_near(out[1], reference(q[1], k[1, :8], v[1, :8])[0], place.dtype)
    before[:, 1, 35], before[:, 2, 9:12] = memory[:, 1, 35], new[:, 1]
    assert torch.equal(memory, before)


@pytest.mark.parametrize("place", PLACES[1:], indirect=True)
def test_merging_scores_far_below_zero_and_parts_that_saw_nothing(place):
    from longctx_kernels.attention.triton.merge import merge_of_splits

    outs, lses = place(70, 3, 2, 24).float(), place(70, 2, 3).float() - 60000
    lses[:65, 0], lses[:, :, 1] = -torch.inf, -torch.inf
    out, lse = place(3, 2, 24), place(2, 3).float()
    merge_of_splits(70, 3, 2, 24, early=False)(outs, lses, None, out, lse)
    assert_near(out, (outs * lses.double().softmax(0).nan_to_num().mT[..., None]).sum(0), place.dtype)
    assert_near(lse, lses.double().logsumexp(0), torch.float32)


@pytest.mark.parametrize("place", PLACES[1:], indirect=True)
def test_a_prepared_step_serves_only_calls_of_its_kind(place, monkeypatch):
    monkeypatch.setattr(kvcache, "_checks_ignore_contents", lambda q: True)
    monkeypatch.setattr(kvcache, "_steps", {})
    kinds = [
        {},
        {"softmax_scale": 0.3},
        {"window_size": (5, 0)},
        {"rows": [1, 0]},
        {"page": 16, "num_splits": 2},
        {"leftpad": [3, 1], "new": 1, "rotary": (8, True)},
        {"leftpad": [3, 1], "new": 1, "rotary": (8, False)},
        {"leftpad": [3, 1], "queries": 2},  # which needs a copy of an argument, and so has no step
    ]
    for lengths in ([20, 9], [4, 20]):
        for options in kinds:
            check(place, lengths, heads=(2, 1), **options)
        assert len(kvcache._steps) == len(kinds) - 1
    q, (k, v) = place(1, 1, 2, 32), place(2, 1, 20, 1, 32)
    for length in (7, 8, *torch.tensor([9, 10]).numpy()):
        got = flash_attn_with_kvcache(q, k, v, cache_seqlens=length)
        assert_near(got[0], reference(q[0], k[0, :length], v[0, :length])[0], place.dtype)
    with pytest.raises(RuntimeError, match="backward through"):
        flash_attn_with_kvcache(q.requires_grad_(), k, v, cache_seqlens=8).sum().backward()


def test_the_cache_is_not_copied(place):
    q, (k, v) = place(2, 1, 4, 16), place(2, 2, 2, 20000, 16).transpose(2, 3)
    with largest_allocation() as largest:
        decode(Decoding(q, Cache(k, v, None, None, None, 20000), 20000, 0, 1.0))
    assert largest.elements < k.numel() / 20


def test_compiles_as_one_graph_and_appends_in_place(place):
    q, new, angles, cache = place(2, 1, 4, 32), place(2, 2, 1, 2, 32), place(2, 20, 8), place(2, 2, 20, 2, 32)
    results = []
    for function in (
        flash_attn_with_kvcache,
        torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager"),
    ):
        k, v = (t.clone() for t in cache)
        results.append([function(q, k, v, *new, *angles, place.ints([3, 19])), k, v])
    torch.testing.assert_close(*results)
    assert not torch.equal(k, cache[0])


def test_a_backward_raises(place):
    q, new, cache = place(1, 1, 2, 32), place(2, 1, 1, 2, 32).requires_grad_(), place(2, 1, 9, 2, 32)
    out = flash_attn_with_kvcache(q, *cache, *new, cache_seqlens=3)
    with pytest.raises(RuntimeError, match=r"backward through longctx\.decode"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"k": torch.ones(1, 1, 2, 16), "cache_seqlens": 0}, "give k, v and cache_seqlens"),
        (dict.fromkeys("kv", torch.ones(1, 1, 2, 16)), "give k, v and cache_seqlens"),
        (dict.fromkeys("kv", torch.ones(1, 1, 1, 16)) | {"cache_seqlens": 0}, "the cache's heads"),
        (dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(9, 8)), "new k and v"),
        ({"cache_seqlens": 10}, "9 slots"),
        ({"cache_seqlens": torch.ones(1)}, "cache_seqlens must be an int32"),
        ({"cache_leftpad": torch.ones(2).int()}, r"cache_leftpad must be \[1\]"),
        ({"cache_batch_idx": torch.zeros(1).int(), "block_table": torch.zeros(1, 1).int()}, "cannot both"),
        ({"num_splits": -1}, "num_splits"),
        ({"q": torch.ones(2, 1, 2, 16)}, "2 sequences"),
        ({"v_cache": torch.ones(1, 9, 16, 2).mT}, "contiguous"),
    ],
)
def test_bad_arguments_are_named(place, options, named):
    tensors = {"q": place(1, 1, 2, 16), "k_cache": place(1, 9, 2, 16), "v_cache": place(1, 9, 2, 16)}
    with pytest.raises(ValueError, match=named):
        flash_attn_with_kvcache(**tensors | options)


@pytest.mark.parametrize("place", [target("triton", "cuda", torch.float32, gpu)], indirect=True)
def test_float32_stays_float32(place):
    check(place, [700, 2], queries=9, new=1, causal=True)


@on_a_gpu
def test_a_cuda_graph_follows_the_lengths(place):
    q, new, cache = place(2, 1, 8, 128), place(2, 2, 1, 2, 128), place(2, 2, 4096, 2, 128)
    lengths, graph = place.ints([0, 0]), torch.cuda.CUDAGraph()
    with no_host_sync():
        flash_attn_with_kvcache(q, *cache, *new, cache_seqlens=lengths)
    with torch.cuda.graph(graph):
        out = flash_attn_with_kvcache(q, *cache, *new, cache_seqlens=lengths)
    for now in ([5, 4095], [3000, 64]):
        lengths.copy_(place.ints(now))
        graph.replay()
        for row, length in enumerate(now):
            assert torch.equal(cache[:, row, length], new[:, row, 0])
            assert_near(out[row], reference(q[row], *cache[:, row, : length + 1])[0], place.dtype)


@on_a_gpu
def test_offsets_past_2_to_the_31(place):
    cache = torch.empty(9, 2**18, 8, 128, device="cuda", dtype=place.dtype)
    q, new = place(1, 1, 32, 128), place(1, 1, 8, 128)
    cache[8, -600:] = place(600, 8, 128)
    where = {"cache_batch_idx": place.ints([8]), "cache_leftpad": place.ints([2**18 - 600])}
    out = flash_attn_with_kvcache(q, cache, cache, new, new, cache_seqlens=2**18 - 1, **where)
    assert torch.equal(cache[8, -1], new[0, 0])
    assert_near(out[0], reference(q[0], cache[8, -600:], cache[8, -600:])[0], place.dtype)
