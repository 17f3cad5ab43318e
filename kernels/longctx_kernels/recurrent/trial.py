"""Trying a scan's kernels once against its twin, before they are trusted with real inputs.

Triton has miscompiled these kernels for particular head sizes, GPUs and releases, with wrong gradients and no error.
No list of such cases can be complete, so each combination is tried on the machine where it is about to run.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from longctx_kernels.recurrent.boundaries import Boundaries

Scan = Callable[..., tuple[Tensor, Tensor | None]]
Tensors = Mapping[str, Tensor | None]

LENGTHS = (1, 150, 70)
TOLERANCE = 0.05  # relative; rounding to bfloat16 gives under 0.01, and a miscompiled kernel several tenths

_OF_HEADS = ("A", "A_log", "D", "dt_bias")  # these have no dim of tokens
# From normal numbers to what a model would give. Decays are slow, so that states matter from chunk to chunk.
_DRAWS: dict[str, Callable[[Tensor], Tensor]] = {
    "k": lambda x: x / x.norm(dim=-1, keepdim=True),
    "g": lambda x: -0.02 * x.abs(),
    "beta": torch.sigmoid,
    "A_log": lambda x: 0.3 * x - 4,
    "dt": torch.sigmoid,
    "A": lambda x: -0.02 * x.abs(),
}


def why_untrusted(kernels: Scan, twin: Scan, like: Tensors, gradients: bool) -> str | None:
    """Return how `kernels` fail on a few tokens shaped `like` those given, or None if they agree with `twin`."""
    from triton.runtime.errors import OutOfResources

    # This may run inside a checkpoint, which must not count what the trial saves.
    own_graph = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    device = next(tensor.device for tensor in like.values() if tensor is not None)
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), own_graph:
        generator, boundaries = torch.Generator(device).manual_seed(0), Boundaries.of_lengths(LENGTHS, device)
        inputs = {name: None if x is None else _draw(name, x, generator) for name, x in like.items()}
        try:
            results = _results(kernels, inputs, boundaries)
        except OutOfResources as shortage:
            return f"they do not fit this GPU ({shortage})"
        for name, expected in _results(twin, inputs, boundaries).items():
            error = float((results[name] - expected).norm() / expected.norm())
            if not error <= TOLERANCE:
                return f"on a trial their {name} is off by {error:.0%}, so Triton miscompiles them; try a newer Triton"
    return None


def _draw(name: str, like: Tensor, generator: torch.Generator) -> Tensor:
    rows = len(like) if name in _OF_HEADS else len(LENGTHS) if name == "initial_state" else sum(LENGTHS)
    normal = torch.randn(rows, *like.shape[1:], generator=generator, device=like.device, dtype=torch.float32)
    return _DRAWS.get(name, lambda x: x)(normal).to(like.dtype).requires_grad_(like.requires_grad)


def _results(scan: Scan, inputs: Tensors, boundaries: Boundaries) -> dict[str, Tensor]:
    """Return the scan's outputs and, if they have any, its inputs' gradients."""
    returned = zip(("output", "state"), scan(**inputs, boundaries=boundaries), strict=True)
    results = {name: x for name, x in returned if x is not None}
    if outputs := [x for x in results.values() if x.requires_grad]:
        trained = {f"gradient of {name}": x for name, x in inputs.items() if x is not None and x.requires_grad}
        generator = torch.Generator(outputs[0].device).manual_seed(1)
        seeds = [torch.randn(x.shape, generator=generator, device=x.device).to(x.dtype) for x in outputs]
        results |= zip(trained, torch.autograd.grad(outputs, list(trained.values()), seeds), strict=True)
    return {name: x.detach().float() for name, x in results.items()}
