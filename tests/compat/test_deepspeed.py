"""The private names in `longctx._compat.deepspeed` still do what longctx needs."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

from longctx._compat import deepspeed as compat
from tests.parallel.ranks import on_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")


def stepped_once(stage):
    """A linear layer whose weight and bias are in different parameter groups."""
    import deepspeed

    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
    compat.skip_shared_memory_op()
    deepspeed.init_distributed("gloo")
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}])
    settings = {"train_batch_size": 1, "gradient_clipping": 0, "zero_optimization": {"stage": stage}}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    engine.backward(engine(torch.ones(1, 4, device=engine.device)).sum())
    engine.step()
    return engine


def linked_moments():
    from deepspeed.utils import safe_get_full_optimizer_state

    engine = stepped_once(2)
    assert engine.optimizer._hp_optimizer_states_linked
    compat.link_optimizer_state(engine)
    for parameter in engine.module.parameters():
        assert safe_get_full_optimizer_state(parameter, "exp_avg").flatten().tolist() == pytest.approx(
            [0.1] * parameter.numel()
        )


def master_shards():
    shards = compat.zero3_master_shards(stepped_once(3))
    assert [(flat.dtype, flat.numel()) for flat, _ in shards] == [(torch.float32, 8), (torch.float32, 2)]
    assert all(optimizer.state[flat]["exp_avg"].shape == flat.shape for flat, optimizer in shards)


def forgetting():
    import deepspeed

    stepped_once(2)
    assert isinstance(deepspeed.utils.groups._WORLD_GROUP, dist.ProcessGroup)
    assert deepspeed.comm.is_initialized()
    compat.forget_process_group()
    assert not deepspeed.comm.is_initialized()


@pytest.mark.parametrize("contract", [linked_moments, master_shards, forgetting])
def test_contract(contract):
    on_ranks(1, contract)
