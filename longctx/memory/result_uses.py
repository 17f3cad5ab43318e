"""Finding the results that a layer's recompute can do without.

A recompute only has to produce the tensors that the backward has saved. Checkpointing stops it after the last of them,
but runs all that comes earlier: the routed experts' output, say, though it is only added to a shared expert's.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node

from longctx._compat.autograd import creation_order, current_saved_tensors_hooks


class ResultUses:
    """Notes, in one layer's forward, whether any saved tensor descends from the result of each part that is `run`."""

    def __init__(self) -> None:
        self._needed: list[bool] = []
        self._unused: dict[Node, int] = {}  # the results that nothing saved descends from so far, and their numbers
        self._replays: Iterator[bool] | None = None

    def run(self, part: Callable[[bool], Tensor]) -> Tensor:
        """Return `part(needs_result)`. Told False, a part must still save what it saved in the forward."""
        if self._replays is not None:
            return part(next(self._replays))
        result = part(True)
        if result.grad_fn is not None:
            self._unused[result.grad_fn] = len(self._needed)
        self._needed.append(result.grad_fn is None)
        return result

    @contextlib.contextmanager
    def watching(self, recomputing: bool) -> Iterator[None]:
        """Enter the layer's forward or a recompute, inside the checkpoint."""
        if recomputing:
            self._replays = iter(self._needed)
        if recomputing or (hooks := current_saved_tensors_hooks()) is None:
            yield
            return
        pack, unpack = hooks
        try:
            with torch.autograd.graph.saved_tensors_hooks(lambda tensor: pack(self._note_saved(tensor)), unpack):
                yield
        finally:
            self._unused.clear()  # the graph holds this object, which must not hold the graph

    def _note_saved(self, tensor: Tensor) -> Tensor:
        if not self._unused:
            return tensor
        if not tensor.is_floating_point():  # the graph does not show which result a mask or an index comes from
            self._needed = [True] * len(self._needed)
            self._unused.clear()
            return tensor
        earliest, nodes, seen = min(map(creation_order, self._unused)), [tensor.grad_fn], set[Node]()
        while nodes:
            node = nodes.pop()
            if node is None or node in seen or creation_order(node) < earliest:
                continue
            seen.add(node)
            if node in self._unused:
                self._needed[self._unused.pop(node)] = True
            nodes += [parent for parent, _ in node.next_functions]
        return tensor
