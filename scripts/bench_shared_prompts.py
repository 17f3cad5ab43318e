"""Long prompts with several short answers, with LoRA on a slice of a model's shape. Needs a GPU. Prints JSON lines.

The slices, with random weights and tokens, are those of bench_models.py.
  answers  a forward and a backward of a patched model on several answers to one prompt, shared and unshared
  dpo      an optimizer step of TRL's DPOTrainer on one pair, with longctx.patch_trainer and stock on cuDNN attention

The default lengths are multiples of 128 and a pair's answers are equally long. So the stock trainer has no padding, and
needs no attention mask, which is its fastest case.
"""

import argparse
import gc
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from bench_models import ATTENTION_ORDER, SLICES, random_model, with_lora
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

import longctx

Measurement = dict[str, float]


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    def median_seconds(self) -> float:
        """Return the median time of a step, without the first, which also compiles."""
        return statistics.median(end - start for start, end in itertools.pairwise(self.ends))


def random_tokens(vocab: int, answers: int, args: argparse.Namespace, seed: int) -> tuple[Tensor, Tensor]:
    """Return a prompt and its answers."""
    generator = torch.Generator().manual_seed(seed)
    prompt = torch.randint(3, vocab, (args.prompt_tokens,), generator=generator)
    return prompt, torch.randint(3, vocab, (answers, args.answer_tokens), generator=generator)


def time_answers(args: argparse.Namespace, shares: bool) -> Measurement:
    model = with_lora(random_model(args.model, args.device, attn_implementation="eager"))
    longctx.patch(model, share_prefixes=shares, offload_activations=False).train()
    prompt, answers = random_tokens(model.config.vocab_size, args.answers, args, seed=0)
    tokens = torch.cat([prompt.expand(args.answers, -1), answers], 1).to(args.device)
    labels, timer = tokens.clone(), StepTimer()
    labels[:, : args.prompt_tokens] = -100
    for _ in range(args.steps + 1):
        model.zero_grad()
        loss = model(input_ids=tokens, labels=labels).loss
        loss.backward()
        timer.on_step_end()
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).float().norm()
    return {"seconds": timer.median_seconds(), "loss": loss.item(), "grad_norm": norm.item()}


def time_dpo(args: argparse.Namespace, patches: bool) -> Measurement:
    from trl import DPOConfig, DPOTrainer

    model, timer = random_model(args.model, args.device, attn_implementation="sdpa"), StepTimer()
    vocabulary = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2, "?": 3}, unk_token="?"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            folder, max_length=None, per_device_train_batch_size=1, max_steps=args.steps + 1, logging_steps=1,
            use_cpu=args.device == "cpu", save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        trainer = DPOTrainer(
            model,
            args=config,
            train_dataset=Dataset.from_list([{"prompt": "", "chosen": "", "rejected": ""}]),  # replaced by tokens below
            processing_class=tokenizer,
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[timer],
        )
        pairs = (random_tokens(model.config.vocab_size, 2, args, seed) for seed in range(args.steps + 1))
        trainer.train_dataset = Dataset.from_list(
            [{"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": other} for prompt, (chosen, other) in pairs]
        )
        trainer.remove_callback(PrinterCallback)
        for parameter in trainer.model.parameters():  # float32 adapters would slow the stock trainer
            parameter.data = parameter.data.bfloat16()
        if patches:
            longctx.patch_trainer(trainer, offload_activations=False)
        with sdpa_kernel(ATTENTION_ORDER, set_priority=True):
            trainer.train()
    first = trainer.state.log_history[0]
    return {"seconds": timer.median_seconds(), "logps_chosen": first["logps/chosen"], "grad_norm": first["grad_norm"]}


# For each case: its function, and the names of the stacks that it runs with True and with False.
CASES: dict[str, tuple[Callable[[argparse.Namespace, bool], Measurement], str, str]] = {
    "answers": (time_answers, "shared", "unshared"),
    "dpo": (time_dpo, "longctx", "stock"),
}


def run_case(case: str, args: argparse.Namespace) -> None:
    measure, *stacks = CASES[case]
    on_gpu, results = args.device == "cuda", []
    for is_ours in (True, False):
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        result = measure(args, is_ours)
        results.append(result | {"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if on_gpu else result)
    about = {"gpu": torch.cuda.get_device_name() if on_gpu else None, "case": case, "model": args.model}
    about |= {"prompt_tokens": args.prompt_tokens, "answer_tokens": args.answer_tokens, "timed_steps": args.steps}
    about |= {"answers": args.answers if case == "answers" else 2}
    for stack, result in zip(stacks, results, strict=True):
        result["speedup"] = results[1]["seconds"] / result["seconds"]
        print(json.dumps(about | {"stack": stack} | {name: round(x, 4) for name, x in result.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--model", choices=list(SLICES), default="llama-8b")
    parser.add_argument("--prompt_tokens", type=int, default=30 * 1024)
    parser.add_argument("--answer_tokens", type=int, default=1024)
    parser.add_argument("--answers", type=int, default=8, help="to one prompt, in the case `answers`")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the script out")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    for case in args.cases:
        run_case(case, args)


if __name__ == "__main__":
    main()
