"""What a run returns. This module does not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from longctx.training.runtime.hooks import StopReason


@dataclass(frozen=True)
class TrainResult:
    """How a call of `train` ended. Every rank gets the same one."""

    output_dir: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the objects of metrics.jsonl, with the steps before a resume
    stop_reason: StopReason | None  # why the run saved a checkpoint and stopped before its last step

    @property
    def finished(self) -> bool:
        return self.stop_reason is None
