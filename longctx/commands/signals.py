"""Catching signals. A handler only notes its signal, so it cannot interrupt a checkpoint.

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

from longctx.commands.environment import LAUNCHER_PID
from longctx.training.reporting.progress import STDERR, unless_closed

_TERMINATING = [getattr(signal, name) for name in ("SIGINT", "SIGHUP", "SIGTERM") if hasattr(signal, name)]
_DUPLICATE_SECONDS = 0.05  # wrappers such as `timeout` deliver one Ctrl-C twice
_CLEANUP_SECONDS = 1.0  # after a second Ctrl-C, before the process ends without cleaning up


class SignalCatcher(contextlib.ExitStack):
    """Notes the signals that it is told to catch, until it is closed. Off the main thread it catches none."""

    def __init__(self) -> None:
        super().__init__()
        self.received: set[int] = set()
        self._can_catch = threading.current_thread() is threading.main_thread()
        self._stop_now, self._closed = False, threading.Event()

    @property
    def terminating_signal(self) -> int | None:
        """The signal, if one was received, that would have ended the process."""
        return next((number for number in _TERMINATING if number in self.received), None)

    def catch(self, name: str) -> None:
        """Catch the signal of that name, if this system has it. Windows has no SIGUSR1."""
        number = getattr(signal, name, None)
        if number is not None and self._can_catch:
            former = signal.signal(number, self._handle)
            self.callback(signal.signal, number, former)

    def catch_terminating(self, *, announce: bool) -> None:
        """Catch Ctrl-C, a hang-up and SIGTERM. A second Ctrl-C raises `KeyboardInterrupt`."""
        if not self._can_catch:
            return
        for number in _TERMINATING:
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                self.catch(number.name)
        # Python runs no handler during a backward pass or a collective, but it does write the signal to this socket.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        self.callback(self._closed.set)
        self.enter_context(writer)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
        threading.Thread(target=self._watch, args=(reader, announce), daemon=True).start()

    def _handle(self, number: int, _frame: object) -> None:
        if self._stop_now and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received.add(number)

    def _watch(self, reader: socket.socket, announce: bool) -> None:
        """Answer the first signal at once, and end the process at the second Ctrl-C, whatever the main thread does."""
        # A user's torchrun passes the first Ctrl-C on as it is, and the second as SIGTERM.
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and LAUNCHER_PID not in os.environ
        repeats = (signal.SIGINT, signal.SIGTERM) if under_torchrun else (signal.SIGINT,)
        interrupted_at = None
        with reader:
            while byte := reader.recv(1):
                number, now = byte[0], time.monotonic()
                if interrupted_at is not None and number in repeats and now - interrupted_at > _DUPLICATE_SECONDS:
                    self._stop_now = True
                    _thread.interrupt_main()
                    if not self._closed.wait(_CLEANUP_SECONDS):
                        os._exit(128 + signal.SIGINT)
                    return
                if interrupted_at is None and number == signal.SIGINT:
                    interrupted_at = now
                if announce and number in _TERMINATING:
                    announce = False
                    _announce(signal.Signals(number), under_torchrun)


@unless_closed(STDERR)
def _announce(received: signal.Signals, under_torchrun: bool) -> None:
    line = f"longctx: {received.name}: saving a checkpoint at the end of this step, and then stopping."
    if under_torchrun:
        line += " If it came through torchrun, that waits 30 s by default."
    if received == signal.SIGINT:
        line += " Press Ctrl-C again to stop at once, without saving."
    print(line, file=sys.stderr, flush=True)
