"""When to save, and when to stop early. A signal only sets a flag, so it cannot interrupt a checkpoint.

The exception is a second Ctrl-C, which stops at once and loses the steps since the last checkpoint.
"""

import _thread
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from typing import NamedTuple

from longctx.config import Recipe
from longctx.training.reporting.progress import STDERR, unless_closed
from longctx.training.runtime.distributed import World

LAUNCHER = "LONGCTX_LAUNCHER_PID"  # in the environment of the workers that `num_processes` starts

_SECONDS_BETWEEN_SAVES = 1800
_ENDINGS = [getattr(signal, name) for name in ("SIGINT", "SIGHUP", "SIGTERM") if hasattr(signal, name)]
_ECHO_SECONDS = 0.05  # wrappers such as `timeout` deliver one Ctrl-C twice
_UNWINDING_SECONDS = 1.0  # after a second Ctrl-C, before the process ends without cleaning up


class Verdict(NamedTuple):
    save: bool
    stop: bool
    status: int  # to exit with, if the run stops


class Signals(contextlib.ExitStack):
    """Notes the signals that it is told to catch, until it is closed. Off the main thread it catches none."""

    def __init__(self) -> None:
        super().__init__()
        self.received: set[int] = set()
        self._can_catch = threading.current_thread() is threading.main_thread()
        self._stop_now, self._closed = False, threading.Event()

    @property
    def ending(self) -> int | None:
        """The signal, if one was received, that would have ended the process."""
        return next((number for number in _ENDINGS if number in self.received), None)

    def catch(self, name: str) -> None:
        number = getattr(signal, name, None)  # Windows has no SIGUSR1
        if number is not None and self._can_catch:
            former = signal.signal(number, self._note)
            self.callback(signal.signal, number, former)

    def catch_endings(self, *, announce: bool) -> None:
        """Catch Ctrl-C, a hang-up and SIGTERM. A second Ctrl-C raises `KeyboardInterrupt`."""
        if not self._can_catch:
            return
        for number in _ENDINGS:
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                self.catch(number.name)
        # Python runs no handler during a backward pass or a collective, but it does write the signal to this socket.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        self.callback(self._closed.set)
        self.enter_context(writer)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
        threading.Thread(target=self._watch, args=(reader, announce), daemon=True).start()

    def _note(self, number: int, _frame: object) -> None:
        if self._stop_now and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received.add(number)

    def _watch(self, reader: socket.socket, announce: bool) -> None:
        """Answer the first signal at once, and end the process at the second Ctrl-C, whatever the main thread does."""
        # A user's torchrun passes the first Ctrl-C on as it is, and the second as SIGTERM.
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and LAUNCHER not in os.environ
        repeats = (signal.SIGINT, signal.SIGTERM) if under_torchrun else (signal.SIGINT,)
        interrupted = None
        with reader:
            while byte := reader.recv(1):
                number, now = byte[0], time.monotonic()
                if interrupted is not None and number in repeats and now - interrupted > _ECHO_SECONDS:
                    self._stop_now = True
                    _thread.interrupt_main()
                    if not self._closed.wait(_UNWINDING_SECONDS):
                        os._exit(128 + signal.SIGINT)
                    return
                if interrupted is None and number == signal.SIGINT:
                    interrupted = now
                if announce and number in _ENDINGS:
                    announce = False
                    _announce(signal.Signals(number), under_torchrun)


class Stopper(Signals):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._recipe = recipe
        self._started = self._saved = time.monotonic()
        self.catch("SIGUSR1")

    def training_begins(self) -> None:
        """Start saving on a signal. Until now there was nothing to save, and one ended the process at once."""
        if LAUNCHER in os.environ:  # it repeats SIGTERM until we have exited, so that is what closing must restore
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.catch_endings(announce=LAUNCHER not in os.environ and os.environ.get("LOCAL_RANK", "0") == "0")
        self._saved = time.monotonic()

    def after(self, step: int, world: World) -> Verdict:
        """Return what to do after a step. All ranks agree, though a signal may reach only one, and clocks differ."""
        now, every, limit = time.monotonic(), self._recipe.save_steps, self._recipe.max_runtime
        received = self.received.copy()
        stop = bool(received) or (limit is not None and now - self._started >= limit)
        due = now - self._saved >= _SECONDS_BETWEEN_SAVES if every is None else every > 0 and step % every == 0
        save, stop, *endings = world.on_any_rank([due or stop, stop, *(number in received for number in _ENDINGS)])
        if save:
            self._saved = now
        # Our launcher gives the status itself, and its torchrun would report any but 0 as a crash.
        has_status = any(endings) and LAUNCHER not in os.environ
        return Verdict(save, stop, 128 + _ENDINGS[endings.index(True)] if has_status else 0)


@unless_closed(STDERR)
def _announce(received: signal.Signals, under_torchrun: bool) -> None:
    line = f"longctx: {received.name}: saving a checkpoint at the end of this step, and then stopping."
    if under_torchrun:
        line += " If it came through torchrun, that waits 30 s by default."
    if received == signal.SIGINT:
        line += " Press Ctrl-C again to stop at once, without saving."
    print(line, file=sys.stderr, flush=True)
