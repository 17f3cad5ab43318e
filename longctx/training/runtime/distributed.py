"""The ranks of a run: joining them, their collectives and timeouts, and telling them all when one fails."""

import atexit
import contextlib
import datetime
import itertools
import os
import threading
import time
from collections.abc import Iterator
from typing import TextIO, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from transformers import PreTrainedConfig

from longctx._compat import accelerate as accelerate_compat
from longctx._compat.deepspeed import forget_process_group
from longctx._compat.distributed import connect_to_store, get_timeout, process_groups, set_timeout
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.hf.batch.sharding import SequenceParallel
from longctx.training.runtime.hooks import ProcessHooks

T = TypeVar("T")

FAILURE_GRACE_SECONDS = 2.0  # that a failed rank stays alive, for the others to read its message

_RUN_NUMBERS = itertools.count()  # so that a run does not take an earlier run's failure in the store for its own
_POLL_SECONDS = 0.5
_JOIN_SECONDS = 1800  # at least, for the slowest rank to import its libraries
_NO_TIMEOUT = datetime.timedelta(days=14)  # the libraries need a number, and some count milliseconds in 31 bits


class DistributedContext(contextlib.ExitStack):
    """This process's place among the ranks of a run, of which there may be only one.

    It uses the default process group if there is one, and leaves it as it was found. Otherwise it makes the group that
    the launcher's variables describe, and destroys it at the end of its `with` block, unless the hooks keep it.

    Ranks wait for each other without a timeout, since one may be downloading, reading or writing. Only within
    `step_timeout` does a long wait mean that something hangs.
    """

    def __init__(self, recipe: Recipe, config: PreTrainedConfig, hooks: ProcessHooks) -> None:
        super().__init__()
        _check_environment(recipe)
        self._hooks, self._step_timeout = hooks, datetime.timedelta(seconds=recipe.ddp_timeout)
        self._owns_group, self._owns_accelerate_state = not dist.is_initialized(), not accelerate_compat.has_state()
        self._callers_timeouts = {group: get_timeout(group) for group in process_groups()}

        on_cpu = not torch.cuda.is_available()
        join_timeout = datetime.timedelta(seconds=max(recipe.ddp_timeout, _JOIN_SECONDS))
        if on_cpu and "WORLD_SIZE" in os.environ and self._owns_group:
            dist.init_process_group("gloo", timeout=join_timeout)  # accelerate would look for MPI first
        options = InitProcessGroupKwargs(backend=None, timeout=join_timeout)
        self.accelerator = Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=[options])
        self.device = torch.device("cpu") if on_cpu else torch.device("cuda", torch.cuda.current_device())
        self.rank: int = self.accelerator.process_index
        self.world_size: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        try:
            if dist.is_initialized() and dist.get_world_size() != self.world_size:
                raise UserError("the process group needs RANK, LOCAL_RANK and WORLD_SIZE, as torchrun sets them")
            self.parallel = SequenceParallel(recipe.sequence_parallel_size, config, ring_size=recipe.ring_size)
        except ValueError as error:
            self._leave(failed=True)
            raise UserError(str(error)) from None

    def __enter__(self) -> "DistributedContext":
        self.push(lambda failure, *_: self._leave(failed=failure is not None))
        self.barrier()  # NCCL connects in its first collective, which the timeout for joining still covers
        if self.world_size > 1:
            self.enter_context(self._sharing_failures())
        return self

    @contextlib.contextmanager
    def step_timeout(self) -> Iterator[None]:
        """Hold the collectives within to `ddp_timeout`, once every rank has arrived with its data."""
        self.barrier()
        _set_timeouts(self._step_timeout)
        try:
            yield
        except RuntimeError as error:  # NCCL raises nothing: its watchdog ends the process with a message of its own
            if self.world_size == 1 or "Timed out waiting" not in str(error):
                raise
            raise UserError(
                f"rank {self.rank} waited {self._step_timeout.total_seconds():.0f} s for another within a step; "
                "if none hangs, raise ddp_timeout"
            ) from error
        finally:
            _set_timeouts(_NO_TIMEOUT)

    def barrier(self) -> None:
        """Return when every rank has called this. It also lifts the timeout of any group that was made since."""
        _set_timeouts(_NO_TIMEOUT)
        self.on_any_rank([True])

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        """Return for each flag whether any rank has set it."""
        if self.world_size == 1:
            return flags
        return self.all_reduce(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum over all ranks, on the device. It may overwrite `tensor`."""
        tensor = tensor.to(self.device)
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value` on every rank, in the order of the ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """Return the main rank's `value` on every rank."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, src=0)
        return values[0]

    def print(self, *lines: object, file: TextIO | None = None) -> None:
        """Print each line once on each machine."""
        self.accelerator.print(*lines, sep="\n", file=file)

    @contextlib.contextmanager
    def _sharing_failures(self) -> Iterator[None]:
        """Put this rank's failure in the store, and watch the store for another rank's.

        A thread watches, since the main thread may be stuck in a collective with the rank that failed.
        """
        store, failure_key = connect_to_store(), f"longctx/failure/{next(_RUN_NUMBERS)}"
        done, peer_failed = threading.Event(), threading.Event()

        def watch() -> None:
            with contextlib.suppress(dist.DistError):  # the store goes with the rank that hosts it
                while not peer_failed.is_set() and not done.wait(_POLL_SECONDS):
                    if store.check([failure_key]):
                        peer_failed.set()
                        self._hooks.on_peer_failure(store.get(failure_key).decode())

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        except Exception as error:
            if peer_failed.is_set():  # this error is only the broken connection, so let the hook report the cause
                watcher.join()
            done.set()
            with contextlib.suppress(dist.DistError):
                store.compare_set(failure_key, "", f"rank {self.rank} failed: {' '.join(str(error).split())}")
            time.sleep(FAILURE_GRACE_SECONDS)
            raise
        finally:
            done.set()

    def _leave(self, *, failed: bool) -> None:
        """Undo what the constructor did to the process, so that another run can follow in it."""
        for group, timeout in self._callers_timeouts.items():
            if timeout is not None:
                set_timeout(group, timeout)
        # After a failure the other ranks may be anywhere, and destroying the group could hang.
        if self._owns_group and dist.is_initialized() and not (failed and self.world_size > 1):
            if self._hooks.keeps_process_group:
                atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
            else:
                destroy_process_group()
        if self._owns_accelerate_state:
            accelerate_compat.reset_state()


def destroy_process_group() -> None:
    """Destroy the default process group, in a way that cannot deadlock when DDP is freed later."""
    # If DDP held the last reference, it would wait for gloo's threads with the GIL that they need to finish.
    atexit.register(lambda group: None, dist.group.WORLD)
    dist.destroy_process_group()
    forget_process_group()


def _set_timeouts(timeout: datetime.timedelta) -> None:
    for group in process_groups():
        set_timeout(group, min(timeout, _NO_TIMEOUT))


def _check_environment(recipe: Recipe) -> None:
    """Refuse an environment that the caller has not prepared as `commands.environment.rank_environment` does."""
    for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"):
        if os.environ.get(name, "").lower() == "true":
            raise UserError(f"{name} would have accelerate wrap the model too; unset it, and set engine in the recipe")
    if recipe.engine != "ddp" and "WORLD_SIZE" not in os.environ:
        raise UserError(f"engine {recipe.engine} needs a process group, even for one process; start it with torchrun")
