"""Indexed attention at Qwen4's default shape, with random weights. Needs a GPU. Prints JSON lines.

speed      one layer's selection and attention, forward and backward, beside stock transformers and dense attention
memory     the peak of the same
agreement  the share of the keys selected in bfloat16 that float32 selects too

bench_recipes.py trains the whole shape.
"""

import argparse
import copy
import itertools
import json
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, PreTrainedModel, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import longctx
from longctx._compat.transformers import attention_implementation
from longctx.hf.batch.context import BATCH_KEYWORD
from longctx_kernels import Spans, attention

DEVICE = "cuda"
STOCK_FITS = 16384  # tokens
Result = dict[str, Any]


class _Reached(Exception):
    """Ends a forward at the attention module, with that module's arguments."""


def one_layer() -> PreTrainedModel:
    config = AutoConfig.for_model("qwen4_text", num_hidden_layers=1, layer_types=["indexed_attention"], vocab_size=8)
    with torch.device(DEVICE):
        return AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()


class Layer:
    """A model's attention module, with the arguments that it gets for one document."""

    def __init__(self, model: PreTrainedModel, tokens: int) -> None:
        def stop(_module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            raise _Reached(dict(zip(("hidden_states", "position_embeddings"), args, strict=True)) | kwargs)

        self.module, self.tokens = model.layers[0].self_attn, tokens
        with self.module.register_forward_pre_hook(stop, with_kwargs=True), torch.no_grad():
            try:
                model(input_ids=torch.zeros(1, tokens, dtype=torch.int64, device=DEVICE), use_cache=False)
            except _Reached as reached:
                (self.arguments,) = reached.args
        torch.manual_seed(0)
        hidden = torch.randn(1, tokens, model.config.hidden_size, device=DEVICE).bfloat16()
        self.arguments["hidden_states"] = hidden.to(model.dtype).requires_grad_()
        config = self.config = model.config
        heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        self.qkv = [hidden.new_empty(tokens, count, config.head_dim).normal_().requires_grad_() for count in heads]
        self.d_out, self.spans = torch.randn_like(self.qkv[0]), Spans.causal([tokens], device=DEVICE)

    def select(self) -> Tensor:
        return self.module.indexer(**self.arguments)

    def select_and_attend(self) -> None:
        """Run the indexer, its own projection included, and attention forward and backward."""
        indices, (q, k, v) = self.select(), (x[None].transpose(1, 2) for x in self.qkv)
        if BATCH_KEYWORD in self.arguments:
            mask, options = None, {"indices": indices, BATCH_KEYWORD: self.arguments[BATCH_KEYWORD]}
        else:
            mask, options = masking_utils.build_attention_mask_from_topk(self.config, indices, q, self.tokens), {}
        function = ALL_ATTENTION_FUNCTIONS[attention_implementation(self.config)]
        out, _ = function(self.module, q, k, v, mask, scaling=self.module.scaling, **options)
        torch.autograd.grad(out, self.qkv, self.d_out[None])

    def whole_module(self) -> None:
        """Run the same with attention's frozen projections, norms, RoPE and output gate."""
        hidden = self.arguments["hidden_states"]
        torch.autograd.grad(self.module(**self.arguments)[0], hidden, hidden.detach())

    def dense(self) -> None:
        q, k, v = self.qkv
        torch.autograd.grad(attention(q, k, v, self.spans), self.qkv, self.d_out)

    def selected_keys(self) -> Tensor:
        """Return [queries, keys] in bool."""
        indices = self.select()[0]
        if BATCH_KEYWORD not in self.arguments:
            return masking_utils.build_selection_mask(indices, self.tokens)
        size = self.config.index_group_size
        return masking_utils.build_selection_mask(indices, self.tokens // size).repeat_interleave(size, 1).tril()


def milliseconds(run: Callable[[], object], rounds: int) -> float:
    """Return the median time, after a run that warms up."""
    times = []
    for _ in range(rounds + 1):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return round(statistics.median(times[1:]), 2)


def speed(args: argparse.Namespace) -> Iterator[Result]:
    stock = one_layer().requires_grad_(False)
    patched = longctx.patch(copy.deepcopy(stock))
    for tokens in args.tokens or [8192, 131072, 32768]:
        ours = Layer(patched, tokens)
        runs = {"longctx": ours.select_and_attend, "selection_alone": ours.select, "dense": ours.dense}
        if tokens <= STOCK_FITS:
            theirs = Layer(stock, tokens)
            runs |= {
                "stock": theirs.select_and_attend,
                "module": ours.whole_module,
                "stock_module": theirs.whole_module,
            }
        rounds = 10 if tokens <= STOCK_FITS else 2
        yield {"tokens": tokens} | {f"{name}_ms": milliseconds(run, rounds) for name, run in runs.items()}


def memory(args: argparse.Namespace) -> Iterator[Result]:
    patched = longctx.patch(one_layer().requires_grad_(False))
    for tokens in args.tokens or [2**power for power in range(14, 19)]:
        before = torch.cuda.memory_allocated()
        layer = Layer(patched, tokens)
        torch.cuda.reset_peak_memory_stats()
        layer.select_and_attend()
        peak = torch.cuda.max_memory_allocated() - before
        del layer
        yield {"tokens": tokens, "peak_gib": round(peak / 2**30, 3), "kib_per_token": round(peak / tokens / 2**10, 1)}


@torch.no_grad()
def agreement(args: argparse.Namespace) -> Iterator[Result]:
    stock = one_layer()
    wide, patched = copy.deepcopy(stock).float(), longctx.patch(copy.deepcopy(stock))
    for tokens in args.tokens or [8192, 16384]:
        choosing = slice(stock.config.indexer_budget, None)  # earlier queries take every key
        exact, shares = Layer(wide, tokens).selected_keys()[choosing], {}
        for (name, model), autocast in itertools.product((("longctx", patched), ("stock", stock)), (False, True)):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                found = Layer(model, tokens).selected_keys()[choosing]
            shares[name + "_under_autocast" * autocast] = round(((found & exact).sum() / exact.sum()).item(), 5)
        yield {"tokens": tokens} | shares


CASES = {case.__name__: case for case in (speed, memory, agreement)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", type=int, nargs="+", help="each case has its own by default")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    for case in args.cases:
        for result in CASES[case](args):
            print(json.dumps({"gpu": torch.cuda.get_device_name(), "case": case} | result), flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
