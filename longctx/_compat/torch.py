"""What longctx uses of PyTorch beyond its public interface. Each can go once PyTorch has a public name for it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

T = TypeVar("T")
Module = TypeVar("Module", bound=nn.Module)


def child_slots(module: nn.Module) -> dict[str, Any]:
    """Return the dict that holds a module's children, empty and repeated ones too. Writing to it runs no hook."""
    return module._modules


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """Return the dict of a module's own parameters, as `child_slots` does its children."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    """Return the dict of a module's own buffers, as `child_slots` does its children."""
    return module._buffers


def shallow_copy(
    module: Module,
    *,
    children: dict[str, Any] | None = None,
    parameters: dict[str, Tensor] | None = None,
    buffers: dict[str, Tensor] | None = None,
) -> Module:
    """Return a copy of `module` that shares its attributes, but has these children, parameters or buffers."""
    slots = {"_modules": children, "_parameters": parameters, "_buffers": buffers}
    copy = object.__new__(type(module))
    vars(copy).update(vars(module) | {name: value for name, value in slots.items() if value is not None})
    return copy


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks))


def persistent_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the buffers that `state_dict` holds, without running the hooks by which it gathers sharded weights."""
    for name, buffer in model.named_buffers():
        owner, _, own_name = name.rpartition(".")
        if own_name not in model.get_submodule(owner)._non_persistent_buffers_set:
            yield name, buffer


def map_tensors(function: Callable[[Tensor], Tensor], nested: T) -> T:
    """Return `nested` with `function` applied to each tensor in its tuples, lists, dicts and model outputs."""
    return tree_map_only(Tensor, function, nested)


def map_together(function: Callable[..., object], alike: Sequence[T]) -> T:
    """Return the first of some like structures, with each tensor replaced by `function` of all those in its place."""
    return tree_map(lambda *leaves: function(*leaves) if isinstance(leaves[0], Tensor) else leaves[0], *alike)


def is_in_backward() -> bool:
    """Return whether autograd is running this code, as it does a checkpoint's recompute."""
    return torch._C._current_graph_task_id() != -1


def as_plain_tensors() -> contextlib.AbstractContextManager[object]:
    """Return a context in which a tensor subclass's `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def compile_for_any_length(function: Callable[..., Tensor], max_graphs: int) -> Callable[..., Tensor]:
    """Compile `function` once for each shape of its arguments, apart from the length of the first."""
    compiled = torch.compile(function, fullgraph=True, dynamic=False)

    @torch._dynamo.config.patch(recompile_limit=max_graphs)
    def call(rows: Tensor, *others: Tensor | None) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(rows, 0)
        return compiled(rows, *others)

    return call
