"""`patch(attention_backend=)` insists on a backend."""

import pytest

import longctx
from longctx_kernels import runtime
from longctx_kernels.attention import dispatch
from tests.hf.models import assert_same_gradients, each_alone, gradients, packed, random_documents, tiny_model
from tests.probes import attention_forwards


def batch_of(documents, model, sharded):
    batch = packed(documents)
    batch["labels"] = batch["input_ids"]
    return longctx.SequenceParallel(1, model.config).shard(batch) if sharded else batch


@pytest.mark.parametrize("sharded", [False, True])
def test_every_call_runs_on_it(monkeypatch, sharded):
    monkeypatch.setitem(dispatch.BACKENDS, "cudnn", dispatch.BACKENDS["torch"])
    monkeypatch.setattr(dispatch, "load_backend", lambda name: dispatch.BACKENDS[name].load())
    monkeypatch.setitem(dispatch.BACKENDS, "hopper", dispatch.BACKENDS["torch"])  # which would otherwise be chosen
    documents, model = random_documents(9, 4), longctx.patch(tiny_model(), attention_backend="cudnn").train()
    with attention_forwards() as forwards:
        got = gradients(model, model(**batch_of(documents, model, sharded)).loss)
    assert forwards == ["cudnn"] * 2
    assert_same_gradients(got, each_alone(tiny_model(), documents)[2])


@pytest.mark.parametrize("sharded", [False, True])
def test_one_that_cannot_run_the_model_raises_with_the_reason(monkeypatch, sharded):
    monkeypatch.setattr(runtime, "HAS_TRITON", False)
    model = longctx.patch(tiny_model(), attention_backend="triton")
    with pytest.raises(NotImplementedError, match=r"triton backend cannot run.*Triton is not installed"):
        model(**batch_of(random_documents(9), model, sharded))


def test_an_unknown_name_is_refused_before_the_model_changes():
    model = tiny_model()
    with pytest.raises(ValueError, match="hopper, cudnn, triton, torch, not 'flash'"):
        longctx.patch(model, attention_backend="flash")
    assert model.config._attn_implementation == "eager"
