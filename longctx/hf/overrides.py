"""Replacing one module's `forward` or `generate`, reversibly, without touching its class or any other model."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from longctx._compat.torch import has_hooks

Forward = Callable[..., Any]

_STATE = "_longctx_overrides"


@dataclass
class _Override:
    """One replaced method. It is kept on the module, not in a closure, so that a deep copy calls its own."""

    replacement: Forward | None
    earlier: Forward | None  # a method that another library had already set on the instance


def override(module: nn.Module, replacement: Forward, method: str = "forward") -> None:
    """Make one module's method call `replacement(module, the former method, ...)`."""
    overrides = vars(module).setdefault(_STATE, {})
    if method in overrides:
        overrides[method].replacement = replacement
    else:
        overrides[method] = _Override(replacement, vars(module).get(method))
        setattr(module, method, MethodType(_dispatcher(_class_of(module), method), module))


def restore(module: nn.Module) -> None:
    """Undo every `override` of a module."""
    overrides = vars(module).get(_STATE, {})
    for method, state in list(overrides.items()):
        state.replacement = None
        # If another library has wrapped our method since, it stays in their chain and only passes calls on.
        if getattr(getattr(module, method), "__func__", None) is _dispatcher(_class_of(module), method):
            del overrides[method], vars(module)[method]
            if state.earlier is not None:
                setattr(module, method, state.earlier)


def replacement_of(module: nn.Module) -> Forward | None:
    state = vars(module).get(_STATE, {}).get("forward")
    return state and state.replacement


def has_own_forward(module: nn.Module) -> bool:
    return "forward" in vars(module)


def sole_replacement(module: nn.Module) -> Forward | None:
    """Return our replacement of the forward, if calling `module` runs nothing else: no hook and no other wrapper."""
    if getattr(module.forward, "__func__", None) is not _dispatcher(_class_of(module), "forward") or has_hooks(module):
        return None
    state = vars(module)[_STATE]["forward"]
    return state.replacement if state.earlier is None else None


def is_plain_linear(module: nn.Module, kinds: tuple[type, ...] = (nn.Linear,)) -> bool:
    """Return whether calling `module` is no more than a product with its weight. Hooks may gather or move that."""
    plain = type(module) in kinds and type(module.weight) is nn.Parameter
    return plain and not has_own_forward(module) and not has_hooks(module)


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments, all as keywords."""
    if not args:
        return dict(kwargs)
    positional = inspect.signature(type(module).forward).bind_partial(module, *args).arguments
    return dict(**dict(list(positional.items())[1:]), **kwargs)


@functools.cache
def under_decorators(forward: Forward, replace: Callable[[FunctionType], Forward | None]) -> Forward | None:
    """Return a copy of a class's forward with `replace(function)` under the same decorators, or None if that is None.

    The decorators must stay: transformers renames arguments in them, and checkpoints a layer in one.
    """
    if not isinstance(forward, FunctionType):
        return None
    if (inner := getattr(forward, "__wrapped__", None)) is None:
        return replace(forward)
    if (replaced := under_decorators(inner, replace)) is None:
        return None
    cells = tuple(CellType(replaced) if cell == CellType(inner) else cell for cell in forward.__closure__ or ())
    return copy_function(forward, forward.__globals__, cells)


def copy_function(function: FunctionType, names: dict[str, Any], closure: tuple[CellType, ...] | None) -> Forward:
    """Return a copy of `function` with other globals or another closure."""
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _class_of(module: nn.Module) -> type:
    return module.__class__


@functools.cache
def _dispatcher(module_class: type, method: str) -> Forward:
    def dispatch(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = vars(self)[_STATE][method]
        former = state.earlier or MethodType(getattr(type(self), method), self)  # FSDP2 changes the class
        if state.replacement is None:
            return former(*args, **kwargs)
        return state.replacement(self, former, *args, **kwargs)

    # Trainer and generate() read the signature. With `__wrapped__` instead, accelerate would unwrap us away.
    dispatch.__signature__ = inspect.signature(getattr(module_class, method))  # type: ignore[attr-defined]
    dispatch.__name__ = method
    return dispatch
