"""Every engine hands over its weights one at a time, and finds a weight that is not finite on any rank."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from longctx.cli import main
from longctx.errors import UserError
from longctx.training.engines import Engine
from tests.parallel.ranks import on_ranks
from tests.training.runs import flags, labelled_rows, save_model, write_rows


def gather(keys, folder):
    check_finite = Engine.check_finite

    def gathering(engine):
        check_finite(engine)
        weights = dict(engine.trained_weights()), dict(engine.frozen_weights())
        if engine.distributed.is_main:
            torch.save(weights, folder / "gathered.pt")
        shard = next(shard for shard in engine._master_shards() if shard.numel()).data.view(-1)
        first = shard[0].item()
        if engine.distributed.rank == 1:
            shard[0] = torch.nan
        with pytest.raises(UserError, match="not finite"):
            check_finite(engine)
        shard[0] = first

    with mock.patch.object(Engine, "check_finite", gathering):
        assert main(["train", *flags(**keys)]) == 0


@pytest.mark.parametrize("engine", ["ddp", "fsdp", pytest.param("zero1", marks=pytest.mark.slow), "zero2", "zero3"])
def test_gathered_weights_are_the_checkpoints_and_the_bases(tmp_path, engine):
    keys = {
        "model_name_or_path": save_model(tmp_path / "model"), "output_dir": tmp_path / "run", "engine": engine,
        "dataset": write_rows(tmp_path / "d.jsonl", labelled_rows(20, 30, 9, 12)), "max_length": 32, "packing": False,
        "dtype": "bfloat16", "lora_r": 3, "max_steps": 1, "save_steps": 1, "gradient_accumulation_steps": 2,
    }  # fmt: skip
    on_ranks(2, gather, keys, tmp_path)
    trained, frozen = torch.load(tmp_path / "gathered.pt")

    shards = [load_file(file) for file in sorted(tmp_path.glob("run/checkpoint-1/*.safetensors"))]
    names = [key for key in shards[0] if key.startswith("weight/")]
    saved = {key.removeprefix("weight/"): torch.cat([shard[key] for shard in shards]) for key in names}
    torch.testing.assert_close(trained, saved, atol=0, rtol=0)
    base = {name: weight.bfloat16() for name, weight in load_file(tmp_path / "model/model.safetensors").items()}
    frozen = {name.removeprefix("base_model.model.").replace(".base_layer", ""): w for name, w in frozen.items()}
    torch.testing.assert_close(frozen, base, atol=0, rtol=0)
