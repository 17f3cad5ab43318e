"""What a run leaves to the program that owns its process."""

from typing import Literal

StopReason = Literal["SIGINT", "SIGHUP", "SIGTERM", "SIGUSR1", "max_runtime"]


class ProcessHooks:
    """The points at which the owner of the process can steer a run. These defaults do nothing.

    Nothing under `training/` installs a signal handler or exits. The commands do both, by overriding these methods.
    """

    # Whether a process group that the run makes is to outlive it. Ranks that join a second time through one launcher's
    # store can read each other's stale addresses there, so a program that may train again keeps its group.
    keeps_process_group = False

    def on_train_begin(self) -> None:
        """Learn that the first step is about to start. From now on, a run that is stopped has something to save."""

    def stop_requests(self) -> set[str]:
        """Return the names of the signals that have asked this rank to save and stop. It is called after each step."""
        return set()

    def on_peer_failure(self, message: str) -> None:
        """Learn that another rank has failed.

        It is called on a background thread, since the main thread may be stuck in a collective with that rank.
        """
