"""Run the attention kernel, forward and backward, on several documents packed into one sequence.

    python examples/packed_attention.py [MODEL] [--lengths 40000 25536]

The inputs are random, and only the model's config is read, for its head counts and head dim. The default lengths are
small enough for a CPU. docs/attention.md describes `Spans` and `attention`.
"""

import argparse

import torch
from transformers import AutoConfig

from longctx_kernels import Spans, attention


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="a folder or a name on the Hub")
    parser.add_argument("--lengths", nargs="+", type=int, default=[1200, 700, 148], help="tokens in each document")
    parser.add_argument("--window", type=int, help="a sliding window, in tokens; it counts the query itself")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    config = AutoConfig.from_pretrained(args.model).get_text_config()
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", heads)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

    # There is no batch dimension and no padding: the documents lie end to end, as [tokens, heads, head_dim].
    q, k, v = (
        torch.randn(sum(args.lengths), count, head_dim, device=device, dtype=dtype, requires_grad=True)
        for count in (heads, kv_heads, kv_heads)
    )
    # A query sees the keys of its own document, up to itself. Build the spans once for a batch, not for each layer.
    spans = Spans.causal(args.lengths, window=args.window, device=device)
    out = attention(q, k, v, spans)
    out.float().square().sum().backward()

    for number, document in enumerate(out.split(args.lengths), 1):
        print(f"document {number}: output of shape {list(document.shape)}, norm {document.float().norm():.4f}")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        assert tensor.grad is not None
        print(f"gradient of {name}: norm {tensor.grad.float().norm():.4f}")


if __name__ == "__main__":
    main()
