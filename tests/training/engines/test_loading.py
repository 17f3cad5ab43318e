"""Loading weights straight into their shards."""

import contextlib
import ctypes
import gc
import threading

import psutil
import pytest
import torch.distributed as dist

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.models.spec import describe_model
from longctx.training.engines import engine_class
from longctx.training.runtime.distributed import DistributedContext
from longctx.training.runtime.hooks import ProcessHooks
from longctx.training.runtime.settings import resolve_recipe
from tests.hf.models import assert_same_gradients, tiny_model
from tests.parallel.ranks import on_ranks
from tests.training.runs import save_model

M_MMAP_THRESHOLD = -3
SHARDING = ["fsdp", "zero3"]
LARGE = {"hidden_size": 256, "intermediate_size": 4096, "moe_intermediate_size": 1024, "num_hidden_layers": 12}


def loaded(folder, engine, **keys):
    recipe = resolve_recipe(
        Recipe(model_name_or_path=str(folder), engine=engine, max_length=64, dtype="float32", **keys)
    )
    recipe, spec = describe_model(recipe)
    return engine_class(recipe)(recipe, spec, DistributedContext(recipe, spec.config, ProcessHooks()))


@contextlib.contextmanager
def private_bytes_gained():
    """Sampled. Pages of a mapped checkpoint do not count: the ranks share them, and the system can drop them."""
    process, done, gained = psutil.Process(), threading.Event(), []

    def private():
        memory = process.memory_info()
        return memory.rss - memory.shared

    def sample(before):
        while not done.wait(0.002):
            gained.append(private() - before)

    threading.Thread(target=sample, args=(private(),)).start()
    try:
        yield gained
    finally:
        done.set()


def loads_within(engine, small, large):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # or malloc would keep what has been freed
    lora = {"lora_r": 1, "lora_target_modules": "q_proj"}
    loaded(small, engine, **lora)  # imports cost memory too
    gc.collect()
    with private_bytes_gained() as gained:
        loaded(large, engine, **lora)
    share = max(gained) / (2 * (large / "model.safetensors").stat().st_size)
    assert 0.2 < share < 0.8  # a quarter as read, a quarter in place, and one weight whole


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.slow), "qwen3_moe"])
@pytest.mark.parametrize("engine", SHARDING)
def test_no_rank_holds_the_whole_model(tmp_path, engine, family):
    tiny_model(family, **LARGE).bfloat16().save_pretrained(tmp_path / "large")  # so that every weight is converted
    on_ranks(4, loads_within, engine, save_model(tmp_path / "small", family), tmp_path / "large")


def loads_exactly(engine, folders):
    for family, folder in folders.items():
        held = loaded(folder, engine)
        got = dict(held.trained_weights()) | dict(held.frozen_weights())
        if dist.get_rank() == 0:
            assert_same_gradients(got, dict(tiny_model(family).named_parameters()), tolerance=0)
        dist.barrier()
    config = folders["llama"] / "config.json"
    text = config.read_text()
    for old, new in (('_layers": 2', '_layers": 3'), ('intermediate_size": 48', 'intermediate_size": 96')):
        dist.barrier()
        if dist.get_rank() == 0:
            config.write_text(text.replace(old, new))
        dist.barrier()
        with pytest.raises(UserError, match="weights"):
            loaded(folders["llama"], engine)


@pytest.mark.parametrize("engine", SHARDING)
def test_uneven_shards_hold_the_files_weights_and_a_file_that_does_not_fit_is_refused(tmp_path, engine):
    families = ["llama", "qwen2", "qwen3_moe", "gemma3_multimodal"]
    on_ranks(3, loads_exactly, engine, {family: save_model(tmp_path / family, family) for family in families})
