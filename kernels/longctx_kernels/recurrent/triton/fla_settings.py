"""Launching fla-core's kernels with settled block sizes, in place of its autotuning.

Autotuning compiles and times over a hundred variants, which takes minutes, and may choose differently on each rank
and after each resume. Within `settled()`, each kernel takes that one of fla's own candidates which is nearest to the
fastest on an H100. Outside it, and in other threads, fla autotunes as ever.
"""

import contextlib
import contextvars
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import OutOfResources

_USUAL = {"num_warps": 4, "num_stages": 2}
FASTEST: dict[str, dict[str, int]] = {
    "chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": {"BK": 64, "num_stages": 2},
    "chunk_gated_delta_rule_fwd_kernel_inter_solve": {"BK": 64, "BV": 64, "num_warps": 2, "num_stages": 3},
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": {"BV": 32, "num_warps": 4, "num_stages": 3},
    "chunk_fwd_kernel_o": {"BK": 64, "BV": 64, "num_warps": 4},
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": {"BV": 32, "num_warps": 4, "num_stages": 3},
    "chunk_gated_delta_rule_bwd_kernel_wy_dqkg": {"BK": 64, "BV": 128, "num_warps": 4, "num_stages": 2},
    "chunk_kda_fwd_kernel_intra_token_parallel": {"BH": 4, "num_warps": 1},
    "chunk_gate_cumsum_bwd_vector_kernel": {"num_warps": 1},
    "chunk_kda_fwd_kernel_inter_solve": {"BK": 32, "num_warps": 2, "num_stages": 3},
    "chunk_kda_fwd_kernel_wy": {"BK": 64, "BV": 128, "num_warps": 4, "num_stages": 2},
    "chunk_kda_fwd_kernel_h_o": {"BV": 32, "num_warps": 4, "num_stages": 3},
    "chunk_kda_bwd_kernel_dhu_dv": {"BV": 32, "num_warps": 4, "num_stages": 3},
    "chunk_kda_bwd_kernel_wy_dqkg": {"BK": 64, "BV": 128, "num_warps": 4, "num_stages": 2},
    "chunk_kda_bwd_kernel_intra": {"num_warps": 2, "num_stages": 2},
}

_IS_SETTLED = contextvars.ContextVar("fla_is_settled", default=False)


@contextlib.contextmanager
def settled() -> Iterator[None]:
    """Make fla's kernels skip their autotuning while the context lasts."""
    _intercept_autotuners()
    token = _IS_SETTLED.set(True)
    try:
        yield
    finally:
        _IS_SETTLED.reset(token)


@functools.cache
def _intercept_autotuners() -> None:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("fla.ops.")]
    for kernel in (value for module in modules for value in vars(module).values()):
        while isinstance(kernel, Heuristics):
            kernel = kernel.fn
        if isinstance(kernel, Autotuner) and "run" not in vars(kernel):
            kernel.run = functools.partial(_run, kernel, {})


def _run(tuner: Autotuner, choices: dict[tuple[object, ...], list[triton.Config]], *args: Any, **kwargs: Any) -> Any:
    if not _IS_SETTLED.get():
        return type(tuner).run(tuner, *args, **kwargs)
    positional = dict(zip(tuner.arg_names, args, strict=False))
    key = tuple((positional | kwargs).get(name) for name in tuner.keys)
    if key not in choices:
        allowed = tuner.configs  # fla leaves out those that it knows to be miscompiled
        if tuner.early_config_prune:
            allowed = tuner.early_config_prune(allowed, positional, **kwargs)
        choices[key] = sorted(allowed, key=functools.partial(_distance, FASTEST.get(tuner.base_fn.__name__, _USUAL)))
    candidates = choices[key]
    while len(candidates) > 1:
        try:
            return tuner.fn.run(*args, **kwargs, **candidates[0].all_kwargs())
        except OutOfResources:  # this GPU has less shared memory, or the heads are wider
            del candidates[0]
    return tuner.fn.run(*args, **kwargs, **candidates[0].all_kwargs())


def _distance(wanted: dict[str, int], config: triton.Config) -> float:
    offered = config.all_kwargs()
    return sum(abs(math.log2(offered.get(name, value) / value)) for name, value in wanted.items())
