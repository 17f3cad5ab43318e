"""The private names of `torch.distributed` in `longctx._compat.distributed` still do what longctx needs."""

import datetime

import pytest
import torch.distributed as dist

from longctx._compat import distributed

MINUTE = datetime.timedelta(minutes=1)


@pytest.fixture
def store(tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=MINUTE)
    yield store
    dist.destroy_process_group()


@pytest.mark.usefixtures("store")
def test_every_group_is_listed_and_has_a_timeout_that_can_change():
    group = dist.new_group([0], timeout=2 * MINUTE)
    assert distributed.process_groups() == [dist.group.WORLD, group]
    assert (distributed.get_timeout(), distributed.get_timeout(group)) == (MINUTE, 2 * MINUTE)
    distributed.set_timeout(group, 3 * MINUTE)
    assert (distributed.get_timeout(), distributed.get_timeout(group)) == (MINUTE, 3 * MINUTE)


def test_there_are_no_groups_before_the_first_is_made():
    assert distributed.process_groups() == []


@pytest.mark.usefixtures("store")
def test_connections_to_the_store_see_each_others_keys():
    distributed.connect_to_store().set("key", "value")
    assert distributed.connect_to_store().get("key") == b"value"


@pytest.mark.gpu
def test_nccls_options_hold_a_timeout():
    options = dist.ProcessGroupNCCL.Options()
    assert isinstance(options._timeout, datetime.timedelta)
    distributed.set_options_timeout(options, MINUTE)
    assert options._timeout == MINUTE
