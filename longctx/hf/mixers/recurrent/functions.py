"""longctx's versions of the functions that transformers' hybrid models share.

Each takes transformers' PyTorch version first, and then that version's arguments. It ignores the keywords by which
transformers describes packed documents, since the batch's `Recurrence` knows them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.activations import ACT2FN

from longctx.hf.batch.ordered.recurrence import Recurrence, Scan
from longctx.hf.implicit_state import current_batch
from longctx.hf.overrides import Forward
from longctx_kernels import recurrent
from longctx_kernels.recurrent import Boundaries


def convolution(
    _stock: Forward,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Convolve [batch, channels, tokens]. Models transpose it there and back, so neither side is copied."""
    x, silu = hidden_states.transpose(1, 2), activation in ("silu", "swish")
    if (recurrence := _recurrence()) is not None:
        out = recurrence.convolve(x.flatten(0, 1), weight, bias, silu, dilation)
    else:
        fused = "silu" if silu else None
        out = recurrent.causal_conv1d(x.flatten(0, 1), weight, bias, _rows_of(x), activation=fused, dilation=dilation)
    if activation is not None and not silu:
        out = ACT2FN[activation](out)
    return out.unflatten(0, x.shape[:2]).transpose(1, 2)


def _delta_rule(
    kernel: Scan,
    _stock: Forward,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    scan = functools.partial(kernel, l2norm=use_qk_l2norm_in_kernel)
    return _scan(scan, value.shape[2], (query, key, value, g, beta), (), initial_state, output_final_state)


gated_delta_rule = functools.partial(_delta_rule, recurrent.gated_delta_rule)
kda = functools.partial(_delta_rule, recurrent.kda)


def mamba2_scan(
    _stock: Forward,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Tensor | tuple[Tensor, Tensor | None]:
    def scan(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor, D: Tensor, dt_bias: Tensor, **others: Any) -> Any:
        others |= {"dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": tuple(dt_limit)}
        return recurrent.mamba2_scan(x, dt, A, B, C, D=D, **others)

    out, state = _scan(scan, len(A), (hidden_states, dt, B, C), (A, D, dt_bias), initial_states, return_final_states)
    return (out, state) if return_final_states else out


def selective_scan(
    stock: Forward,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    **options: Any,
) -> Any:
    """Run the first Mamba's scan, which stays transformers' own, on each document. Its channels serve as heads."""
    if (recurrence := _recurrence()) is None:
        return stock(hidden_states, dt, A, B, C, D=D, z=z, delta_bias=delta_bias, **options)
    rows = recurrence.rows_in_order

    def on_each_document(*tensors: Tensor) -> Tensor:
        *by_token, A, D, delta_bias = tensors
        outs = []
        for batch in zip(*(rows.split(tensor.flatten(1)) for tensor in by_token), strict=True):
            x, dt, B, C, *gate = (tensor.transpose(1, 2) for tensor in batch)
            out = stock(x, dt, A, B, C, D=D, z=next(iter(gate), None), delta_bias=delta_bias, **options)
            outs.append(out.transpose(1, 2))
        return rows.join(outs)

    x, dt, B, C, *gate = (t.transpose(1, 2).flatten(0, 1) for t in (hidden_states, dt, B, C, z) if t is not None)
    out = recurrence.segments.in_order(
        on_each_document, len(A), (x, dt, B[:, None], C[:, None], *gate), (A, D, delta_bias)
    )
    return out.unflatten(0, (len(hidden_states), -1)).transpose(1, 2)


def declined(_stock: Forward, *_args: Any, **_kwargs: Any) -> None:
    """Stand in for mamba_ssm's kernel for a whole mixer. Given None, the model goes on to run the parts."""


def _recurrence() -> Recurrence | None:
    """Return the batch's recurrence, or None if each row is one sequence, as in a call that has a cache."""
    batch = current_batch()
    return None if batch is None else batch.recurrence


def _rows_of(x: Tensor) -> Boundaries:
    return Boundaries.of_lengths([x.shape[1]] * len(x), x.device)


def _scan(
    scan: Callable[..., Any],
    heads: int,
    by_token: tuple[Tensor, ...],
    by_head: tuple[Tensor | None, ...],
    initial_state: Tensor | None,
    return_state: bool,
) -> tuple[Tensor, Tensor | None]:
    """Scan tensors of [batch, tokens, heads, ...]."""
    first, flat = by_token[0], [tensor.flatten(0, 1) for tensor in by_token]
    if (recurrence := _recurrence()) is not None:
        out, state = recurrence.scan(scan, heads, flat, by_head), None
    else:
        rows = _rows_of(first)
        out, state = scan(*flat, *by_head, boundaries=rows, initial_state=initial_state, return_state=return_state)
    return out.unflatten(0, first.shape[:2]), state
