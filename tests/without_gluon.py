"""A process in which Gluon cannot be imported, as after a Triton release that moves it."""

import contextlib
import importlib
import sys

import pytest

from longctx_kernels import experts, runtime
from longctx_kernels.attention import dispatch


@contextlib.contextmanager
def without_gluon():
    """Make Gluon's import fail, and afterwards forget that it did."""
    with pytest.MonkeyPatch.context() as patch:
        kernels = ("longctx_kernels.attention.hopper.", "longctx_kernels.experts.hopper")
        for name in [name for name in sys.modules if name.startswith(kernels)]:
            patch.delitem(sys.modules, name)
        patch.delattr(experts, "hopper", raising=False)
        patch.setitem(sys.modules, "triton.experimental.gluon.language.nvidia.hopper", None)
        patch.setattr(importlib.import_module("longctx_kernels.experts.triton.multiply"), "_hopper_failed", False)
        patch.setattr(dispatch, "_failed", set())
        patch.setattr(dispatch, "_first_errors", {})
        runtime.say_once.cache_clear()
        dispatch.load_backend.cache_clear()
        yield
