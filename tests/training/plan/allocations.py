"""The memory that a step on an H100 would take, from running its code on a CPU with the kernels left out."""

import contextlib
import os
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longctx.memory import offload

_PRODUCTS = {torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_}


class Allocations(TorchDispatchMode):
    """Counts the storages that are alive, but for the host's pages."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "longctx":  # so that what a kernel's launcher allocates counts too
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if func.overloadpacket is torch.ops.aten.addmm_ or (func.overloadpacket in _PRODUCTS and "out" in kwargs):
            return kwargs.get("out", args[0])
        if func.overloadpacket in _PRODUCTS:
            result = args[-1].new_zeros(len(args[-2]), args[-1].shape[1])
        elif func.overloadpacket is torch.ops.aten._grouped_mm:
            shape = func(*(t.to("meta") if isinstance(t, torch.Tensor) else t for t in args), **kwargs).shape
            result = args[0].new_zeros(shape)
        else:
            result = func(*args, **kwargs)
        self.add(tree_leaves(result))
        return result

    def add(self, tensors):
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes and storage.nbytes() != offload.PAGE_BYTES:
                    self.sizes[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self.sizes.values()))


@contextlib.contextmanager
def as_on_an_h100():
    from triton.runtime.jit import KernelInterface

    with (  # a Mock would keep the tensors that it is given alive
        mock.patch.object(KernelInterface, "__getitem__", lambda *_: lambda *args, **kwargs: None),  # noqa: PT008
        mock.patch("longctx_kernels.runtime.why_no_triton", return_value=None),
        mock.patch("longctx_kernels.attention.dispatch.choose_backend", lambda *_: "hopper"),  # noqa: PT008
        mock.patch.dict(os.environ, {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}),  # for Gluon
        mock.patch.object(offload, "PAGE_BYTES", 100003),
    ):
        offload.host_pool.cache_clear()
        yield
    offload.host_pool.cache_clear()
