"""Running a copy of a mixer's forward, which finds other functions among its globals, in place of the class's own."""

import functools
from types import MethodType
from typing import Any

from torch import nn

from longctx._compat.transformers import DISPATCHED_FORWARD, is_dispatched
from longctx.hf.implicit_state import swapped
from longctx.hf.overrides import Forward


def in_place_of(stock: Forward, copy: Forward, module: nn.Module) -> Forward | None:
    """Return what runs `copy` where `stock` would run the class's forward, under the hook of any `device_map`.

    Returns None if another library has wrapped the forward, since the copy would bypass that.
    """
    if is_unwrapped(stock, module):
        return MethodType(copy, module)
    return functools.partial(_under_hook, stock, MethodType(copy, module), module) if is_dispatched(module) else None


def is_unwrapped(stock: Forward, module: nn.Module) -> bool:
    return getattr(stock, "__func__", None) is type(module).forward


def _under_hook(stock: Forward, copy: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with swapped(vars(module), DISPATCHED_FORWARD, copy):
        return stock(*args, **kwargs)
