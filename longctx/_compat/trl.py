"""What longctx uses of TRL beyond its public interface. TRL is optional, and nothing here imports it."""

import contextlib
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from transformers import Trainer

from longctx._compat.trainer import callers_in

# TRL's trainers wrap a model's forward. With this keyword, the wrapper calls the decoder and scores the tokens itself.
FUSED_HEAD_KEYWORD = "fused_lm_head"

# GRPOTrainer's methods that sample completions for a list of prompts, and that return the next micro-batch.
GRPO_GENERATE, GRPO_NEXT_BATCH = "_generate", "_prepare_inputs"

# KTOTrainer's methods that tokenize a dataset, and that score each prompt with another row's completion.
KTO_PREPARE_DATASET, KTO_SCORE_MISMATCHED = "_prepare_dataset", "_compute_kl_logps"
# The columns of a tokenized KTO dataset that hold a row's own completion, and that other row's.
KTO_COMPLETION, KTO_MISMATCHED_COMPLETION = "completion_ids", "KL_completion_ids"


def labels_of_fused_head() -> tuple[Tensor | None, Tensor | None]:
    """Return the `labels` and `shift_labels` that TRL's head is about to score, if that head is calling the decoder.

    No hook sees them: PEFT calls the wrapped forward directly. Remove this when TRL hands them on to the decoder.
    """
    for frame in callers_in("trl.trainer.utils"):
        if (names := frame.f_locals).get(FUSED_HEAD_KEYWORD):
            return names["labels"], names.get("shift_labels")
    return None, None


@contextlib.contextmanager
def grpo_gathering_with(gather: Callable[[Any], Any], gather_object: Callable[[Any], Any]) -> Iterator[None]:
    """Make GRPOTrainer gather its rewards and its completions with these functions, in place of accelerate's.

    Remove this when it gathers them through its `accelerator`, as it does all else.
    """
    names = vars(sys.modules["trl.trainer.grpo_trainer"])
    stock = {name: names[name] for name in ("gather", "gather_object")}
    names.update(gather=gather, gather_object=gather_object)
    try:
        yield
    finally:
        names.update(stock)


def resize_grpo_completion_logs(trainer: Trainer) -> None:
    """Make GRPOTrainer's table of completions hold one generation batch again, after that size has changed."""

    def column() -> deque[Any]:
        return deque(maxlen=trainer.args.generation_batch_size)

    trainer._logs = {
        name: defaultdict(column) if isinstance(log, dict) else column() for name, log in trainer._logs.items()
    }
