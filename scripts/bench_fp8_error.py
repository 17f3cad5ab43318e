"""FP8 attention's error against float64, on random inputs with outliers and on a real model's. Prints JSON lines.

A GPU runs the kernels, and a CPU their emulation.
"""

import argparse
import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from longctx_kernels import Spans, attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RESULTS = ("out", "dq", "dk", "dv")


def plain(qkv: Sequence[Tensor], causal: bool = True) -> Tensor:
    q, k, v = (t.transpose(0, 1)[None] for t in qkv)
    return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)[0].transpose(0, 1)


def errors(q: Tensor, k: Tensor, v: Tensor, d_out: Tensor) -> list[float]:
    """Of the output and the three gradients, each relative to its norm."""
    q, k, v = leaves = [t.to(DEVICE).requires_grad_() for t in (q, k, v)]
    out = attention(q, k, v, Spans.causal([len(q)], device=DEVICE), fp8=True)
    got = out, *torch.autograd.grad(out, leaves, d_out.to(out))
    leaves = [t.detach().double().requires_grad_() for t in leaves]
    out = plain(leaves)
    exact = out, *torch.autograd.grad(out, leaves, d_out.to(out))
    return [((a - b).norm() / b.norm()).item() for a, b in zip(got, exact, strict=True)]


def captured(model_name: str, tokens: int) -> Iterator[list[Tensor]]:
    """Each layer's Q, K, V and dO in bfloat16, from a step on the source of Python's argparse."""
    import inspect

    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    layers = []

    def capture(module: Any, *qkv_and_mask: Tensor, **_: Any) -> tuple[Tensor, None]:
        qkv = [t[0].transpose(0, 1) for t in qkv_and_mask[:3]]
        out = plain(qkv)[None]
        layers.append(([t.detach().bfloat16() for t in qkv], out))
        return out, None

    AttentionInterface.register("capture", capture)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, attn_implementation="capture")
    ids = AutoTokenizer.from_pretrained(model_name)(inspect.getsource(argparse), return_tensors="pt", verbose=False)
    ids = ids.input_ids[:, :tokens].to(DEVICE)
    loss = model.to(DEVICE)(ids, labels=ids, use_cache=False).loss
    for (qkv, _), d_out in zip(layers, torch.autograd.grad(loss, [out for _, out in layers]), strict=True):
        yield [*qkv, d_out[0].bfloat16()]


def with_outliers(tokens: int) -> dict[str, float]:
    """The output's RMSE, beside that of FP8 with one scale a tensor. That keeps its weights unrounded."""
    torch.manual_seed(0)
    shape = 3, tokens, 4, 128
    qkv = (torch.randn(shape) + 10 * torch.randn(shape) * (torch.rand(shape) < 0.001)).to(DEVICE, torch.bfloat16)
    scales = qkv.abs().amax((1, 2, 3), keepdim=True).double() / 448
    rounded = (qkv / scales).to(torch.float8_e4m3fn).double() * scales
    exact, per_tensor = (plain(t.unbind(), causal=False) for t in (qkv.double(), rounded))
    ours = attention(qkv[0], qkv[1], qkv[2], Spans.full([tokens], device=DEVICE), fp8=True)
    outputs = {"rmse": ours, "per_tensor_rmse": per_tensor}
    return {name: round((out - exact).square().mean().sqrt().item(), 5) for name, out in outputs.items()}


def summary(layers: list[list[float]]) -> dict[str, Any]:
    return {
        kind.__name__: {name: round(kind(of), 4) for name, of in zip(RESULTS, zip(*layers, strict=True), strict=True)}
        for kind in (statistics.median, max)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()
    about = {"device": torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "tokens": args.tokens}
    print(json.dumps(about | {"inputs": "outliers"} | with_outliers(args.tokens)), flush=True)
    layers = [errors(*tensors) for tensors in captured(args.model, args.tokens)]
    print(json.dumps(about | {"inputs": args.model} | summary(layers)))


if __name__ == "__main__":
    main()
