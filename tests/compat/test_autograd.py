"""The private names in `longctx._compat.autograd` still do what longctx needs."""

import torch

from longctx._compat.autograd import creation_order, current_saved_tensors_hooks


def test_the_innermost_hooks_are_found():
    outer, inner = ((lambda tensor: tensor, lambda tensor: tensor) for _ in "ab")
    assert current_saved_tensors_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(*outer), torch.autograd.graph.saved_tensors_hooks(*inner):
        assert current_saved_tensors_hooks() == inner


def test_a_later_node_has_a_larger_number():
    first = torch.ones(1, requires_grad=True).exp()
    assert creation_order(first.grad_fn) < creation_order(first.sin().grad_fn)
