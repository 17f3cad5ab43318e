"""In bfloat16, the gradient of many micro-batches is summed in float32, or without bias under 8-bit AdamW."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from longctx.cli import main
from longctx.training.engines import Engine
from longctx.training.engines.ddp_8bit import Ddp8BitEngine, sum_stochastically
from longctx_kernels import runtime
from tests.parallel.ranks import in_processes, on_ranks
from tests.training.runs import flags, labelled_rows, save_model, write_rows

LEARNING_RATE = 1024  # keeps one step of SGD clear of the weights' own rounding
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def flat(named):
    return torch.cat([tensor.flatten().double().cpu() for _, tensor in named])


def gradient(keys, folder, name, rows, **changes):
    """Take one step on the rows, one in each micro-batch, and return its gradient. It is empty on all ranks but one."""
    train_step, update, found = Engine.train_step, Ddp8BitEngine._update, []
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def by_sgd(engine, step, objective, learning_rate):
        before = flat(engine.trained_weights())
        metrics = train_step(engine, step, objective, learning_rate)
        found.append((before - flat(engine.trained_weights())) / learning_rate)
        return metrics

    def before_the_update(engine):
        found.append(flat((name, weight.grad) for name, weight in engine.model.named_parameters()))
        return update(engine)

    keys = keys | {"dataset": write_rows(folder / f"{name}-{rank}.jsonl", rows), "output_dir": folder / name}
    keys |= {"gradient_accumulation_steps": len(rows) // ranks} | changes
    with (
        mock.patch.object(Engine, "train_step", by_sgd),
        mock.patch.object(Ddp8BitEngine, "_update", before_the_update),
    ):
        assert main(["train", *flags(**keys)]) == 0
    return found[0]


@pytest.fixture
def keys(tmp_path):
    return {
        "model_name_or_path": save_model(tmp_path / "model", hidden_size=64, intermediate_size=128, vocab_size=128),
        "max_length": 16, "packing": False, "dtype": "bfloat16", "max_steps": 1, "save_final": False,
        "optim": "sgd", "learning_rate": LEARNING_RATE, "max_grad_norm": 0, "kept_layers": 2,
    }  # fmt: skip


def repeating_a_row_changes_nothing(keys, folder, row):
    """Scaling by a power of two is exact, so only the sum can tell 32 copies from 2."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    few, many = (gradient(keys, folder, str(count), [row] * count * ranks) for count in (2, 32))
    if not dist.is_initialized() or dist.get_rank() == 0:
        assert (many - few).norm() < (1e-3 if torch.cuda.is_available() else 1e-5) * few.norm()


@pytest.mark.parametrize(
    ("engine", "offload"),
    [
        *((engine, False) for engine in ("zero1", "zero2", "zero3")),
        *(slow(engine, False) for engine in ("ddp", "fsdp")),
        *(slow(engine, True) for engine in ("fsdp", "zero1", "zero2", "zero3")),
    ],
)
def test_every_engine_sums_in_float32(keys, tmp_path, engine, offload):
    keys |= {"engine": engine, "offload_optimizer": offload}
    on_ranks(2, repeating_a_row_changes_nothing, keys, tmp_path, *labelled_rows(16))


def alone(_, function, *args):
    runtime.INTERPRETED = False
    function(*args)


@pytest.mark.gpu
@pytest.mark.parametrize(("engine", "offload"), [("zero1", False), ("zero2", False), ("zero2", True), ("zero3", True)])
def test_sums_over_nccl(keys, tmp_path, engine, offload):
    keys |= {"engine": engine, "offload_optimizer": offload}
    in_processes(1, alone, repeating_a_row_changes_nothing, keys, tmp_path, *labelled_rows(16))


def zero2_is_as_near_ddp_as_without_a_sum(keys, folder, rows):
    ddp, zero2 = (gradient(keys, folder, engine, rows, engine=engine) for engine in ("ddp", "zero2"))
    assert (zero2 - ddp).norm() < 1e-2 * ddp.norm()  # their passes round 0.7% apart; a bfloat16 sum makes it 1.8%


@pytest.mark.slow
def test_zero2_follows_ddp_over_256_micro_batches(keys, tmp_path):
    on_ranks(1, zero2_is_as_near_ddp_as_without_a_sum, keys, tmp_path, labelled_rows(*[16] * 256))


def eight_bit_ranks_keep_the_gradient(keys, folder, row):
    keys |= {"optim": "adamw_torch_8bit", "learning_rate": 0}
    ranks = dist.get_world_size()
    one, many = (gradient(keys, folder, str(count), [row] * count * ranks) for count in (1, 32))
    assert (many @ one / (one @ one)).item() == pytest.approx(1, abs=1e-3)
    everyones = [None] * ranks
    dist.all_gather_object(everyones, many)
    assert all(torch.equal(many, other) for other in everyones)


def test_8_bit_adamw_on_two_ranks(keys, tmp_path):
    on_ranks(2, eight_bit_ranks_keep_the_gradient, keys, tmp_path, *labelled_rows(16))


@pytest.mark.gpu
def test_8_bit_adamw_on_ranks_that_share_a_gpu(keys, tmp_path):
    on_ranks(2, eight_bit_ranks_keep_the_gradient, keys, tmp_path, *labelled_rows(16), gpu=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_far_below_their_sum_still_count(device):
    """Rounded to nearest, a sum of ones in bfloat16 stops at 256."""
    weight = torch.nn.Parameter(torch.zeros(3, 4096, dtype=torch.bfloat16, device=device))
    sum_stochastically(weight, torch.Generator(device).manual_seed(0))
    terms = torch.tensor([[1.0], [-0.3], [torch.nan]], dtype=torch.bfloat16, device=device)
    for _ in range(1024):
        (weight * terms).sum().backward()
    means = weight.grad.double().mean(1, keepdim=True)
    torch.testing.assert_close(means, 1024 * terms.double(), rtol=3e-3, atol=0, equal_nan=True)
