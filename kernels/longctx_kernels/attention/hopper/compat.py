"""The Gluon names that differ between Triton releases."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language import core

aggregate = gluon.aggregate if hasattr(gluon, "aggregate") else core._aggregate
warpgroup_barrier = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier
_descriptor = gl.shared_memory_descriptor
reinterpret = _descriptor.reinterpret if hasattr(_descriptor, "reinterpret") else _descriptor._reinterpret

if hasattr(tma, "async_load"):  # Triton 3.8 and later
    tma_load, tma_store, tma_add = tma.async_load, tma.async_store, tma.async_atomic_add
else:
    from triton._C.libtriton import ir
    from triton.experimental.gluon.language._core import builtin

    def _tma_add(descriptor: Any, at: Any, source: Any, _semantic: Any = None) -> None:
        at = _semantic._convert_to_ir_values(at, require_i64=False)
        _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, at, source.handle)

    tma_load, tma_store, tma_add = tma.async_copy_global_to_shared, tma.async_copy_shared_to_global, builtin(_tma_add)
