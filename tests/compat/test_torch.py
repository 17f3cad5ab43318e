"""What longctx/_compat/torch.py relies on. A failure here means that PyTorch has changed."""

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from longctx._compat import torch as compat


def test_slots_are_the_modules_own_dicts():
    module = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2, bias=False))
    compat.child_slots(module)["1"] = other = nn.Identity()
    assert module[1] is other
    assert list(compat.parameter_slots(nn.Linear(2, 2, bias=False))) == ["weight", "bias"]
    assert compat.buffer_slots(module[0])["running_mean"] is module[0].running_mean


def test_a_shallow_copy_runs_with_other_weights_and_leaves_the_original():
    linear = nn.Linear(2, 2)
    copy = compat.shallow_copy(linear, parameters={"weight": torch.eye(2), "bias": torch.zeros(2)})
    assert copy(torch.tensor([3.0, 4.0])).tolist() == [3, 4]
    assert not torch.equal(linear.weight, torch.eye(2))


def test_every_kind_of_hook_is_seen():
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        module = nn.Identity()
        assert not compat.has_hooks(module)
        getattr(module, f"register_{kind}_hook")(lambda *_: None)
        assert compat.has_hooks(module), kind


def test_persistent_buffers_are_those_of_the_state_dict():
    module = nn.Sequential(nn.BatchNorm1d(2, affine=False))
    module[0].register_buffer("scratch", torch.ones(1), persistent=False)
    assert dict(compat.persistent_buffers(module)).keys() == module.state_dict().keys()


def test_tensors_are_mapped_inside_a_models_output():
    output = compat.map_tensors(torch.neg, BaseModelOutput(torch.ones(()), (torch.ones(()),)))
    assert (output.last_hidden_state, output.hidden_states[0]) == (-1, -1)


def test_a_subclass_can_be_bypassed():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise AssertionError

    tensor = torch.ones(2).as_subclass(Refusing)
    with compat.as_plain_tensors():
        assert tensor.numel() == 2


def test_one_graph_serves_every_length(monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    product = compat.compile_for_any_length(lambda rows, weight: rows @ weight, max_graphs=4)
    for length in (5, 9):
        assert product(torch.ones(length, 3), torch.ones(3, 2)).shape == (length, 2)
    assert len(graphs) == 1
