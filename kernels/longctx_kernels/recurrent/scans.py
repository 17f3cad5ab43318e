"""The gated delta rule, KDA and Mamba2's scan. Each returns its output, and the final states if asked for.

An output has the dtype of the values. States are float32, or float64 for such inputs. With `keep_chunk_states`, the
kernels save the state at the start of each chunk, which their backward would otherwise compute again.
"""

import functools
import importlib
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels.recurrent import twin
from longctx_kernels.recurrent.boundaries import Boundaries
from longctx_kernels.recurrent.trial import Scan, Tensors, why_untrusted
from longctx_kernels.runtime import say_once, wants_gradient, why_no_triton, widened

FLA_REQUIREMENT = "fla-core>=0.6.2,<0.7"
MAX_GDN_KEY_DIM, MAX_KDA_KEY_DIM, MAX_MAMBA2_STATE_DIM = 256, 128, 256

_FLA_SCANS = "longctx_kernels.recurrent.triton.fla_scans"  # which imports fla-core
_trials: dict[tuple[object, ...], str | None] = {}


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, boundaries: Boundaries, *, l2norm: bool = False,
    initial_state: Tensor | None = None, return_state: bool = False, keep_chunk_states: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run the gated delta rule on q, k [T, Hk, K] and v [T, H, V], with log-decays g and rates beta [T, H].

    States are [sequences, H, K, V].
    """
    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "initial_state": initial_state}
    _check_delta_rule(tensors, k, v, v.shape[:2], boundaries)

    def kernels() -> Scan | str:
        return _from_fla("gated_delta_rule", k, v, MAX_GDN_KEY_DIM, keep_chunk_states=keep_chunk_states)

    options = {"l2norm": l2norm, "return_state": return_state}
    return _run("the gated delta rule", kernels, _delta_rule_twin, tensors, boundaries, options)


def kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, boundaries: Boundaries, *, l2norm: bool = False,
    initial_state: Tensor | None = None, return_state: bool = False, forget_gate: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run Kimi delta attention: the gated delta rule with a log-decay for each channel of the keys, g [T, H, K].

    Given `forget_gate`, which is A_log [H] and dt_bias [H, K], the log-decay is `-exp(A_log) * softplus(g + dt_bias)`.
    """
    A_log, dt_bias = forget_gate or (None, None)
    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "initial_state": initial_state}
    tensors |= {"A_log": A_log, "dt_bias": dt_bias}
    _check_delta_rule(tensors, k, v, (*v.shape[:2], k.shape[-1]), boundaries)
    kernels = functools.partial(_from_fla, "kda", k, v, MAX_KDA_KEY_DIM)
    return _run("KDA", kernels, _delta_rule_twin, tensors, boundaries, {"l2norm": l2norm, "return_state": return_state})


def mamba2_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, boundaries: Boundaries, *, D: Tensor | None = None,
    dt_bias: Tensor | None = None, dt_softplus: bool = False, dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Tensor | None = None, return_state: bool = False, keep_chunk_states: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run Mamba2's scan on x [T, H, P], with steps dt [T, H], rates A [H], and B, C [T, groups, N].

    `D` [H] weighs the skip connection. States are [sequences, H, P, N].
    """
    (tokens, heads, dim), (groups, state_dim) = x.shape, B.shape[1:]
    dt = widened(dt) if dt_bias is None else widened(dt) + dt_bias
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    tensors = {"x": x, "dt": dt, "A": A, "B": B, "C": C, "D": D, "initial_state": initial_state}
    shared, state = (tokens, groups, state_dim), (len(boundaries.lengths), heads, dim, state_dim)
    _check(tensors, heads, groups, dt=(tokens, heads), A=(heads,), B=shared, C=shared, D=(heads,), initial_state=state)

    def kernels() -> Scan | str:
        if reason := _why_no_kernels(B, x, MAX_MAMBA2_STATE_DIM):
            return reason
        from longctx_kernels.recurrent.triton.mamba2 import scan

        return functools.partial(scan, keep_chunk_states=keep_chunk_states)

    return _run("Mamba2's scan", kernels, _mamba2_twin, tensors, boundaries, {"return_state": return_state})


def _run(
    name: str, load_kernels: Callable[[], Scan | str], twin_scan: Scan, tensors: Tensors, boundaries: Boundaries,
    options: dict[str, bool],
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run the kernels that `load_kernels` returns, or the twin if it returns a reason or they fail their trial."""
    given = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    boundaries = boundaries.beside(next(iter(given.values())))
    device, twin_scan = boundaries.cu_seqlens.device, functools.partial(twin_scan, **options)
    if device.type != "cuda":  # where nothing faster exists
        return twin_scan(**tensors, boundaries=boundaries)
    kernels = load_kernels()
    if not isinstance(kernels, str):
        kernels, gradients = functools.partial(kernels, **options), wants_gradient(*given.values())
        forms = ((key, t.shape[1:], t.dtype, gradients and t.requires_grad) for key, t in given.items())
        if (case := (name, device, *options.values(), *forms)) not in _trials:
            _trials[case] = why_untrusted(kernels, twin_scan, tensors, gradients)
        if _trials[case] is None:
            return kernels(**tensors, boundaries=boundaries)
        kernels = f"its kernels cannot be used: {_trials[case]}"
    say_once(f"{name} runs in plain PyTorch, which is exact but many times slower: {kernels}")
    return twin_scan(**tensors, boundaries=boundaries)


def _why_no_kernels(keys: Tensor, values: Tensor, max_key_dim: int) -> str | None:
    """Return the reason that no scan's kernels can take such keys and values, or None."""
    if keys.shape[2] > max_key_dim:
        return f"its kernels take keys of at most {max_key_dim} dims"
    if keys.shape[2] % 8 or values.shape[2] % 8:  # Triton has miscompiled ragged tiles into illegal accesses
        return "its kernels take head dims that are multiples of 8"
    return why_no_triton(values.device, values.dtype)


def _from_fla(function: str, k: Tensor, v: Tensor, max_key_dim: int, **options: bool) -> Scan | str:
    """Return that scan on fla-core's kernels, or the reason why they cannot run it."""
    if v.dtype == torch.float32:
        return "fla-core's kernels would round float32 to TF32; train in bfloat16"
    reason = _why_no_kernels(k, v, max_key_dim) or _why_no_fla()
    return reason or functools.partial(getattr(importlib.import_module(_FLA_SCANS), function), **options)


@functools.cache
def _why_no_fla() -> str | None:
    try:
        importlib.import_module(_FLA_SCANS)
    except ImportError as error:
        return f"fla-core is missing or of another release ({error}); run: pip install '{FLA_REQUIREMENT}'"
    return None


def _delta_rule_twin(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, boundaries: Boundaries,
    l2norm: bool, return_state: bool, A_log: Tensor | None = None, dt_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    if A_log is not None and dt_bias is not None:
        g = -widened(A_log).exp()[:, None] * functional.softplus(widened(g) + dt_bias)
    return twin.scan(
        q, k, v, g if g.ndim == 3 else g[..., None], beta, boundaries, scale=k.shape[-1] ** -0.5, l2norm=l2norm,
        initial_state=initial_state, return_state=return_state,
    )  # fmt: skip


def _mamba2_twin(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, initial_state: Tensor | None,
    boundaries: Boundaries, return_state: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    out, state = twin.scan(
        C, B, x * dt[..., None], (dt * A)[..., None], None, boundaries, scale=1.0, return_state=return_state,
        initial_state=None if initial_state is None else initial_state.mT,
    )  # fmt: skip
    out = out if D is None else out + x * D[:, None].to(out.dtype)
    return out.to(x.dtype), None if state is None else state.mT


def _check_delta_rule(tensors: Tensors, k: Tensor, v: Tensor, decays: tuple[int, ...], boundaries: Boundaries) -> None:
    (tokens, heads, value_dim), (key_heads, key_dim) = v.shape, k.shape[1:]
    keys, state = (tokens, key_heads, key_dim), (len(boundaries.lengths), heads, key_dim, value_dim)
    shapes = {"q": keys, "k": keys, "g": decays, "beta": (tokens, heads), "initial_state": state}
    _check(tensors, heads, key_heads, A_log=(heads,), dt_bias=(heads, key_dim), **shapes)


def _check(tensors: Tensors, heads: int, groups: int, **shapes: tuple[int, ...]) -> None:
    """Raise ValueError for a tensor of the wrong shape, which a kernel would read beyond."""
    if heads % groups:
        raise ValueError(f"{heads} heads cannot share {groups} groups of keys evenly")
    for name, shape in shapes.items():
        if (tensor := tensors.get(name)) is not None and tensor.shape != shape:
            raise ValueError(f"{name} must be {list(shape)}, but it is {list(tensor.shape)}")
