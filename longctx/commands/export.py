"""`longctx export`: the model in a checkpoint, as a finished run would have written it."""

from pathlib import Path

from longctx import atomic, ownership
from longctx.errors import UserError
from longctx.models.export.exporter import ADAPTER, FINAL
from longctx.training.checkpoint.saved_model import open_checkpoint


def export_checkpoint(
    checkpoint: Path, output_dir: Path, base: str | None, *, overwrite: bool, trust_remote_code: bool
) -> None:
    """Write `output_dir/final` and, after LoRA, `output_dir/adapter`. `base` is where the run's base has moved to."""
    atomic.check_writable(output_dir)
    atomic.recover(output_dir)
    with open_checkpoint(checkpoint, base, trust_remote_code) as (exporter, trained):
        for name in (FINAL, ADAPTER):
            if name == FINAL or exporter.recipe.lora_r:
                atomic.check_replaceable(output_dir / name)
            if ownership.own_files(output_dir / name) and not overwrite:
                raise UserError(
                    f"{output_dir / name} exists; choose another --output_dir, or add --overwrite_output_dir"
                )
        print(*exporter.write(output_dir, dict(trained) if exporter.recipe.lora_r else trained), sep="\n")
