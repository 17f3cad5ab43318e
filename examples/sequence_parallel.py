"""Fine-tune a model in your own loop, with each sequence split across several ranks.

    torchrun --nproc-per-node 2 examples/sequence_parallel.py [MODEL] [--files a.txt b.txt ...]

Each rank takes one GPU, or runs on the CPU if there is none. Each file is one document, truncated to `--max_length`
tokens. With more ranks than `--sequence_parallel_size`, each group of that size trains on its own documents.
docs/parallelism.md describes `longctx.SequenceParallel`.
"""

import argparse
import os
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import longctx


def parse_arguments() -> argparse.Namespace:
    standard_library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="a folder or a name on the Hub")
    parser.add_argument("--files", nargs="+", type=Path, default=standard_library, help="default: Python's own source")
    parser.add_argument("--sequence_parallel_size", type=int, default=2, help="ranks that share a sequence")
    parser.add_argument("--max_length", type=int, default=1024, help="tokens in a document")
    parser.add_argument("--max_steps", type=int, default=10)
    parser.add_argument("--learning_rate", type=float, default=5e-5)
    parser.add_argument("--output_dir", default="runs/sequence_parallel")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
    if has_gpu:
        torch.cuda.set_device(device)  # or every rank's kernels and collectives would use the first GPU
    dist.init_process_group("nccl" if has_gpu else "gloo")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = longctx.patch(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)).train()
    parallel = longctx.SequenceParallel(args.sequence_parallel_size, model.config)
    wrapped = DistributedDataParallel(model)  # over all ranks, not over one group
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, weight_decay=0.0)

    for step in range(args.max_steps):
        # The ranks of a group must load the same batch, so the data is divided by group and not by rank.
        file = args.files[(step * parallel.data_size + parallel.data_rank) % len(args.files)]
        text = file.read_text(encoding="utf-8-sig")
        tokens = tokenizer(text, truncation=True, max_length=args.max_length, return_tensors="pt").input_ids.to(device)

        with torch.autocast(device.type, torch.bfloat16, enabled=has_gpu):
            loss = wrapped(**parallel.shard({"input_ids": tokens, "labels": tokens})).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        mean_loss = parallel.reduce_loss(loss).item()  # a collective, so every rank calls it
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {mean_loss:.4f}", flush=True)

    if dist.get_rank() == 0:
        model.save_pretrained(args.output_dir)
        tokenizer.save_pretrained(args.output_dir)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
