"""The processes of a run: joining them, and stopping them all when one fails."""

import atexit
import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator

from longctx.config import Recipe, UserError
from longctx.hf.sharding import SequenceParallel

_FAILURE = "longctx/failure"
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 2.0  # for every rank to read a failure


class World(contextlib.ExitStack):
    """Within its `with` block, one rank's failure ends them all."""

    def __init__(self, recipe: Recipe, config: Any) -> None:
        super().__init__()
        # What the launcher asked for is in the recipe by now. accelerate must not also act on it.
        for name in ("USE_FSDP", "USE_DEEPSPEED", "GRADIENT_ACCUMULATION_STEPS"):
            os.environ.pop(f"ACCELERATE_{name}", None)
        on_cpu = not torch.cuda.is_available()
        if recipe.engine != "ddp" and "WORLD_SIZE" not in os.environ:
            _become_a_group_of_one()
        if on_cpu and "WORLD_SIZE" in os.environ and not dist.is_initialized():
            dist.init_process_group("gloo")  # accelerate would look for MPI first
        self.accelerator = Accelerator(cpu=on_cpu, mixed_precision="no")
        self.device = torch.device("cpu") if on_cpu else torch.device("cuda", torch.cuda.current_device())
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        try:
            self.parallel = SequenceParallel(recipe.sequence_parallel_size, config, ring_size=recipe.ring_size)
        except ValueError as error:
            raise UserError(str(error)) from None

    def __enter__(self) -> "World":
        self.push(lambda failure, *_: None if failure else self.leave())  # after a failure, leaving could hang
        self.enter_context(self._failing_together())
        return self

    def wait(self) -> None:
        self.on_any_rank([True])

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        return flags if self.size == 1 else self.total(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, on the device. It may overwrite `tensor`."""
        tensor = tensor.to(self.device)
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, own: Any) -> list[Any]:
        everyones = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(everyones, own)
        return everyones

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """The other ranks may be stuck in a collective, so a thread of each watches the group's store."""
        if self.size == 1:
            yield
            return
        store = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
        done, another_failed = threading.Event(), threading.Event()

        def watch() -> None:
            with contextlib.suppress(dist.DistError):  # the store goes with the rank that hosts it
                while not done.wait(_POLL_SECONDS):
                    if store.check([_FAILURE]):
                        another_failed.set()
                        print(f"longctx: error: {store.get(_FAILURE).decode()}", file=sys.stderr, flush=True)
                        time.sleep(2 * _GRACE_SECONDS)  # launchers kill all at the first exit: let it be the culprit's
                        os._exit(1)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        except Exception as error:
            if another_failed.is_set():  # this error is only the broken connection
                watcher.join()
            done.set()
            with contextlib.suppress(dist.DistError):
                store.compare_set(_FAILURE, "", f"rank {self.rank} failed: {' '.join(str(error).split())}")
            time.sleep(_GRACE_SECONDS)
            raise
        finally:
            done.set()

    def leave(self) -> None:
        if dist.is_initialized():
            # If DDP held the last reference, it would wait for gloo's threads with the GIL that they need to finish.
            atexit.register(lambda group: None, dist.group.WORLD)
            dist.destroy_process_group()


def _become_a_group_of_one() -> None:
    """FSDP2 and DeepSpeed need a process group even alone."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    os.environ.update(ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
