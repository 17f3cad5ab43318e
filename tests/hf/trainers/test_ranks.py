"""A patched trainer on several ranks gives the weights and the logs of the stock trainer in one process."""

import functools
import pickle
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import Trainer

pytest.importorskip("trl")

import longctx
from tests.hf.trainers.engines import engine_settings
from tests.hf.trainers.runs import (
    Case,
    assert_same_run,
    build,
    fixed_rollouts,
    fresh_accelerate,
    patch_and_scramble,
    run,
    run_stock,
    save_base,
)
from tests.parallel.ranks import on_ranks
from tests.probes import largest_tensor

TRAINERS = ("Trainer", "SFT", "DPO", "KTO", "GRPO")
COUNTING = {"include_num_input_tokens_seen": "non_padding", "num_train_epochs": 2}
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
# Sampling depends on the process, and so does the shuffle by which GRPO fills the micro-batches that these two average.
GRPO_IN_GROUPS = {"keywords": {"rollout_func": fixed_rollouts}, "unlike_logs": ("entropy", "kl"), "evaluation_rows": 4}


def checksum(prediction):
    """A metric that changes if a row is lost, repeated or out of place."""
    logits, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    by_row = (logits.max(-1) * (labels != -100)).sum(1)
    return {"checksum": float(by_row @ np.arange(1, len(by_row) + 1)), "rows": len(by_row)}


def same_rows(rows):
    """A collator with which a router's loss does not depend on how a batch is divided."""
    tokens = torch.arange(3, 20).repeat(len(rows), 1)
    return {"input_ids": tokens, "labels": tokens}


class TrainerWithOwnLoss(Trainer):
    """A loss from the logits, normalized over all processes by hand."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]
        outputs = model(**inputs)
        total = (outputs.logits[:, :-1].logsumexp(-1).square() * (labels != -100)).sum()
        loss = total / num_items_in_batch * self.accelerator.num_processes / 10
        return (loss, outputs) if return_outputs else loss


def on_every_rank(size, folder, more):
    for number, (case, want) in enumerate(pickle.loads((folder / "wanted").read_bytes())):
        try:
            prepare = functools.partial(patched_on_engine, case, size)
            assert_same_run(run(case, folder / f"base{number}", folder / f"run{number}", prepare), want)
        except Exception as error:
            raise AssertionError(f"{case} on rank {dist.get_rank()}") from error
    for function in more:
        with fresh_accelerate(), engine_settings("ddp") as settings:
            function(functools.partial(build, base=folder / "base0", output=folder / "more", **settings))


def patched_on_engine(case, size, trainer):
    assert (trainer.is_deepspeed_enabled, trainer.is_fsdp_enabled) == ("zero" in case.engine, case.engine == "fsdp")
    return patch_and_scramble(trainer, size)


def check(cases, ranks, size, folder, more=(), gpu=False):
    """Starting ranks takes longer than a case does, so one start serves many."""
    wanted = [
        (case, run_stock(case, save_base(case, folder / f"base{number}"), folder / f"stock{number}", ranks // size))
        for number, case in enumerate(cases)
    ]
    (folder / "wanted").write_bytes(pickle.dumps(wanted))  # as an argument, each tensor would take a file descriptor
    on_ranks(ranks, on_every_rank, size, folder, more, gpu=gpu)


def each_rank_holds_half_the_tokens_and_no_logits(build):
    def with_large_vocabulary(model):
        model.resize_token_embeddings(vocab, mean_resizing=False)
        return model

    vocab, tokens, seen = 4000, list(range(3, 1027)), []
    trainer = build(Case("Trainer"), batch_size=1, change_model=with_large_vocabulary)
    trainer.train_dataset = [{"input_ids": tokens, "labels": tokens}]
    trainer.model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    longctx.patch_trainer(trainer, sequence_parallel_size=2)
    with largest_tensor() as largest:
        trainer.train()
    assert seen == [512]
    assert largest.elements <= 512 * vocab / 4  # DDP's bucket is an eighth and a little
    if dist.get_rank() == 0:  # outside the trainer's steps, a rank may call the model alone
        assert trainer.model(torch.tensor([tokens[:5]])).logits.shape == (1, 5, vocab)


def a_loader_divided_by_rank_is_refused(build):
    class DividingTrainer(Trainer):
        def get_train_dataloader(self):
            sampler = DistributedSampler(self.train_dataset)
            return DataLoader(self.train_dataset, 2, sampler=sampler, collate_fn=self.data_collator)

    trainer = longctx.patch_trainer(build(Case("Trainer", subclass=DividingTrainer)), sequence_parallel_size=2)
    with pytest.raises(ValueError, match="different batches"):
        trainer.train()


def a_group_must_hold_all_completions_of_a_prompt(build):
    trainer = build(Case("GRPO"), num_generations=8)
    with pytest.raises(ValueError, match="4 completions at a time, which num_generations 8 must divide"):
        longctx.patch_trainer(trainer, sequence_parallel_size=2)


def vllm_gets_each_prompt_once(build):
    class StandIn(types.SimpleNamespace):
        def generate(self, prompts, images, num_generations, profiler=None):
            asked.extend(prompts)
            return prompts, [[prompt[0] + 10] for prompt in prompts], [[[-1.0]]] * len(prompts), None, None

    trainer, asked = build(Case("GRPO")), []
    trainer.use_vllm, trainer._last_loaded_step = True, trainer.state.global_step
    trainer.vllm_generation = StandIn(return_sampling_mask=False)
    longctx.patch_trainer(trainer, sequence_parallel_size=2)
    answers = trainer._generate_single_turn([[3], [4], [5]], None, {}, 1)
    assert answers == ([[13], [14], [15]], [[-1.0]] * 3, None)
    assert asked == [[[3]], [[4], [5]]][dist.get_rank()]


def test_two_ranks_that_share_each_batch(tmp_path):
    cases = [
        Case("Trainer", COUNTING, {"compute_metrics": checksum}),
        Case("Trainer", engine="fsdp", family="qwen2", rows=5),
        Case("SFT", packs=True, lora=True, resumes=True),
        Case("DPO", family="qwen3_moe", config=ROUTED, rows=5),
        Case("DPO", engine="fsdp", lora=True, rows=5),
        Case("KTO", lora=True, rows=5),
        Case("GRPO", {"log_completions": True}, evaluation_rows=2),
    ]
    more = [
        each_rank_holds_half_the_tokens_and_no_logits,
        a_loader_divided_by_rank_is_refused,
        a_group_must_hold_all_completions_of_a_prompt,
        vllm_gets_each_prompt_once,
    ]
    check(cases, 2, 2, tmp_path, more)


def test_two_groups_of_two_ranks(tmp_path):
    cases = [
        Case("Trainer", COUNTING, {"compute_metrics": checksum}, lora=True),
        Case("Trainer", keywords={"data_collator": same_rows}, family="qwen3_moe", config=ROUTED, rows=5),
        Case("SFT", packs=True, rows=11, evaluation_rows=5),
        Case("DPO", rows=11, evaluation_rows=5),
        Case("KTO", rows=11, evaluation_rows=5),
        Case("GRPO", **GRPO_IN_GROUPS),
    ]
    check(cases, 4, 2, tmp_path)


def test_zero(tmp_path):
    pytest.importorskip("deepspeed")
    small = {"rows": 5, "evaluation_rows": 2}
    check([Case("Trainer", engine="zero2", **small), Case("DPO", engine="zero3", **small)], 2, 2, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero1", "zero2", "zero3"])
def test_every_trainer_resumes_on_every_engine(tmp_path, engine, ranks):
    def case(name):
        keywords = GRPO_IN_GROUPS if name == "GRPO" and ranks == 4 else {"evaluation_rows": 3}
        return Case(name, engine=engine, resumes=True, rows=16 if name == "GRPO" else 7 * ranks // 2, **keywords)

    check(list(map(case, TRAINERS)), ranks, 2, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "size"), [(2, 1), (4, 2), (4, 4)])
def test_further_settings(tmp_path, ranks, size):
    cases = [
        Case("Trainer", {"max_steps": 2}, {"compute_metrics": checksum}, streams=True, evaluation_rows=5),
        Case("Trainer", {"label_smoothing_factor": 0.1}, packs=True),
        Case("Trainer", {"dataloader_num_workers": 1, "dataloader_drop_last": True}, rows=15),
        Case("Trainer", {"average_tokens_across_devices": False}, family="gemma3", rows=11),
        Case("Trainer", {"accelerator_config": {"use_seedable_sampler": False}}, subclass=TrainerWithOwnLoss),
        Case("SFT", {"padding_free": True, "max_length": None, "loss_type": "dft"}),
        Case("SFT", {"packing": True, "max_length": 64}, rows=20, unlike_logs=("num_tokens",)),  # counts padding
        Case("SFT", {"max_steps": 2}, streams=True),
        Case("DPO", {"loss_type": ["ipo"], "use_weighting": True}),
        Case("DPO", {"precompute_ref_log_probs": True}, unlike_logs=("accuracies",)),  # the first margins round to 0
        Case("KTO", {"loss_type": "apo_zero_unpaired"}, family="qwen2"),
        Case("GRPO", {"num_iterations": 2, "gradient_accumulation_steps": 1}, lora=True, **GRPO_IN_GROUPS),
    ]
    check(cases, ranks, size, tmp_path)


@pytest.mark.slow
def test_hybrids(tmp_path):
    # DPO's first margins are 0 but for rounding, which decides their accuracy.
    small = {"family": "qwen3_5_text", "rows": 5, "evaluation_rows": 2, "unlike_logs": ("accuracies",)}
    cases = [Case("SFT", packs=True, **small), Case("GRPO", **small)]
    check(cases + [Case("DPO", engine=engine, **small) for engine in ("ddp", "fsdp", "zero3")], 2, 2, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("engine", "ranks"), [("ddp", 2), ("fsdp", 1)])  # on a GPU, FSDP2 needs NCCL and a GPU a rank
def test_on_one_gpu(tmp_path, monkeypatch, engine, ranks):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # or a reference model that TRL loads onto the GPU downloads kernels

    def case(name):
        small = {"rows": 5, "evaluation_rows": 2, "unlike_logs": ("accuracies",)}
        return Case(name, engine=engine, **GRPO_IN_GROUPS if name == "GRPO" else small)

    check(list(map(case, TRAINERS)), ranks, ranks, tmp_path, gpu=True)
