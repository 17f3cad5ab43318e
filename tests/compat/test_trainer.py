"""The private names in `longctx._compat.trainer` still do what longctx needs."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

from longctx._compat.trainer import TRACK_TOKENS, is_called_by_trainer, labels_kept_by_trainer
from tests.hf.models import tiny_model

TOKENS = torch.tensor([[3, 4, 5]])


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_model_can_see_its_trainer_and_the_labels_kept_from_it(tmp_path, smoothing):
    model, seen = tiny_model(), []
    model.register_forward_pre_hook(lambda *_: seen.append((is_called_by_trainer(), labels_kept_by_trainer())))
    trainer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True, label_smoothing_factor=smoothing))
    trainer.compute_loss(model, {"input_ids": TOKENS, "labels": TOKENS})
    model(TOKENS)
    assert seen == [(True, TOKENS if smoothing else None), (False, None)]


def test_tokens_are_counted_by_one_method(tmp_path):
    trainer = Trainer(tiny_model(), TrainingArguments(tmp_path, use_cpu=True, include_num_input_tokens_seen="all"))
    getattr(trainer, TRACK_TOKENS)({"input_ids": TOKENS})
    assert trainer.state.num_input_tokens_seen == 3
