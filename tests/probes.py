"""Ways to watch what a computation does."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longctx_kernels.attention import dispatch


@contextlib.contextmanager
def attention_forwards():
    """Yields a list that gains the backend's name each time a forward kernel really runs."""
    names, load = [], dispatch.load_backend

    def counting(name):
        backend = load(name)
        return backend._replace(forward=lambda problem: names.append(name) or backend.forward(problem))

    with mock.patch.object(dispatch, "load_backend", counting):
        yield names


class largest_tensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))])
        return result


class largest_allocation(TorchDispatchMode):
    """Leaves out views, and what is written in place."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {t.untyped_storage().data_ptr() for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        made = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        self.elements = max([self.elements, *(t.numel() for t in made if t.untyped_storage().data_ptr() not in given)])
        return result


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
