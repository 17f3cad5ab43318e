"""The private names in `longctx._compat.trl` still do what longctx needs."""

from unittest import mock

import pytest
import torch

pytest.importorskip("trl")

from trl.trainer.utils import add_fused_lm_head

from longctx._compat import trl as compat
from tests.hf.models import tiny_model
from tests.hf.trainers.runs import Case, build, fresh_accelerate, save_base

TOKENS = torch.tensor([[3, 4, 5]])


@pytest.fixture
def trainer_of(tmp_path):
    with fresh_accelerate():
        yield lambda name: build(Case(name), save_base(Case(name), tmp_path), tmp_path, max_steps=1)


def test_the_decoder_can_see_the_labels_of_the_fused_head():
    model, seen = tiny_model(), []
    add_fused_lm_head(model)
    model.model.register_forward_pre_hook(lambda *_: seen.append(compat.labels_of_fused_head()))
    fused = {compat.FUSED_HEAD_KEYWORD: True}
    assert model(TOKENS, labels=TOKENS, **fused).log_probs.shape == (1, 2)
    assert model(TOKENS, shift_labels=TOKENS, **fused).log_probs.shape == (1, 3)
    model(TOKENS, labels=TOKENS)
    assert seen == [(TOKENS, None), (None, TOKENS), (None, None)]


def test_grpo_generates_gathers_and_logs_where_longctx_expects(trainer_of):
    trainer = trainer_of("GRPO")
    trainer.args.generation_batch_size = 3
    compat.resize_grpo_completion_logs(trainer)
    gather, gather_object = (mock.Mock(side_effect=lambda value: value) for _ in range(2))
    with (
        mock.patch.object(trainer, compat.GRPO_GENERATE, wraps=getattr(trainer, compat.GRPO_GENERATE)) as generate,
        compat.grpo_gathering_with(gather, gather_object),
    ):
        trainer.model.train()
        batch = getattr(trainer, compat.GRPO_NEXT_BATCH)([{"prompt": "a"}] * 4)
    assert len(batch["completion_ids"]) == 2
    generate.assert_called_once_with(["a"] * 4)
    assert gather.call_args.args[0].shape == (4, 1)  # the rewards
    gather_object.assert_any_call(["a"] * 4)
    assert len(trainer._logs["prompt"]) == len(trainer._logs["rewards"]["letters_reward"]) == 3


def test_kto_pairs_each_row_with_the_one_before_it_in_its_batch(trainer_of):
    trainer = trainer_of("KTO")
    rows = trainer.train_dataset[:2]
    assert rows[compat.KTO_MISMATCHED_COMPLETION] == rows[compat.KTO_COMPLETION][::-1]
    assert callable(getattr(trainer, compat.KTO_PREPARE_DATASET))
    batch = next(iter(trainer.get_train_dataloader()))
    assert getattr(trainer, compat.KTO_SCORE_MISMATCHED)(trainer.model, batch).shape == (2,)
