"""The processes of a run: joining them, and stopping them all when one fails."""

import atexit
import contextlib
import datetime
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.hf.batch.sharding import SequenceParallel

_FAILURE = "longctx/failure"
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 2.0  # for every rank to read a failure
_JOINING_SECONDS = 1800  # at least, for the slowest rank to import its libraries
_NO_TIMEOUT = datetime.timedelta(days=14)  # the libraries need a number, and some count milliseconds in 31 bits


class World(contextlib.ExitStack):
    """The ranks of a run. Within its `with` block, one rank's failure ends them all.

    Ranks wait for each other without a time-out, since one may be downloading, reading or writing. Only within
    `timed` does a long wait mean that something hangs.
    """

    def __init__(self, recipe: Recipe, config: Any) -> None:
        super().__init__()
        # What the launcher asked for is in the recipe by now. accelerate must not also act on it.
        for name in ("USE_FSDP", "USE_DEEPSPEED", "GRADIENT_ACCUMULATION_STEPS"):
            os.environ.pop(f"ACCELERATE_{name}", None)
        on_cpu = not torch.cuda.is_available()
        if recipe.engine != "ddp" and "WORLD_SIZE" not in os.environ:
            _become_a_group_of_one()
        self._timeout = datetime.timedelta(seconds=recipe.ddp_timeout)
        joining = datetime.timedelta(seconds=max(recipe.ddp_timeout, _JOINING_SECONDS))
        if on_cpu and "WORLD_SIZE" in os.environ and not dist.is_initialized():
            dist.init_process_group("gloo", timeout=joining)  # accelerate would look for MPI first
        options = InitProcessGroupKwargs(backend=None, timeout=joining)
        self.accelerator = Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=[options])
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
        self.wait()  # NCCL connects in its first collective, which the time-out for joining still covers
        self.enter_context(self._failing_together())
        return self

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Hold the collectives within to `ddp_timeout`, once every rank has arrived with its data."""
        self.wait()
        self._set_timeout(self._timeout)
        try:
            yield
        except RuntimeError as error:  # NCCL raises nothing: its watchdog ends the process with a message of its own
            if self.size == 1 or "Timed out waiting" not in str(error):
                raise
            raise UserError(
                f"rank {self.rank} waited {self._timeout.total_seconds():.0f} s for another within a step; "
                "if none hangs, raise ddp_timeout"
            ) from error
        finally:
            self._set_timeout(_NO_TIMEOUT)

    def wait(self) -> None:
        """Return when every rank has called this. It also lifts the time-out of any group that was made since."""
        self._set_timeout(_NO_TIMEOUT)
        self.on_any_rank([True])

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        """Return for each flag whether any rank has set it."""
        return flags if self.size == 1 else self.total(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum over all ranks, on the device. It may overwrite `tensor`."""
        tensor = tensor.to(self.device)
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, own: Any) -> list[Any]:
        """Return every rank's object, in the order of the ranks."""
        everyones = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(everyones, own)
        return everyones

    def _set_timeout(self, timeout: datetime.timedelta) -> None:
        """Set it for every group, also those that the engines made. PyTorch has no public way to change one."""
        if dist.is_initialized():
            for group in dist.distributed_c10d._world.pg_map:
                dist.distributed_c10d._set_pg_timeout(min(timeout, _NO_TIMEOUT), group)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """End every rank when one fails. They may be stuck in a collective, so a thread of each watches the store."""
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
