"""Load a LoRA adapter that longctx exported, and continue a prompt with it.

    longctx train quickstart --lora_r 16 --output_dir runs/lora
    python examples/generate_with_adapter.py [ADAPTER] [--prompt TEXT]

docs/export.md says what an adapter's folder holds.
"""

import argparse

import torch
from transformers import AutoTokenizer

import longctx


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("adapter", nargs="?", default="runs/lora/adapter", help="a folder or a name on the Hub")
    parser.add_argument("--prompt", default="def wrap(text, width=70")
    parser.add_argument("--max_new_tokens", type=int, default=40)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

    # This loads the base model too, with the RoPE scaling, new tokens and stop tokens of the training run.
    model = longctx.load_adapter(args.adapter, dtype=dtype, device_map=device)
    tokenizer = AutoTokenizer.from_pretrained(args.adapter)  # the adapter's, since training may have added tokens

    inputs = tokenizer(args.prompt, return_tensors="pt").to(device)
    (tokens,) = model.generate(**inputs, max_new_tokens=args.max_new_tokens, do_sample=False)
    print(tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main()
