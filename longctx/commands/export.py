"""`longctx export`: write the model in a checkpoint, as a finished run would have written it."""

import argparse
from pathlib import Path

from longctx.errors import UserError


def run(arguments: argparse.Namespace) -> int:
    if not Path(arguments.checkpoint).expanduser().exists():  # before the imports, which take seconds
        raise UserError(f"{arguments.checkpoint} does not exist; give a checkpoint's folder")

    from longctx.training.export import export_checkpoint

    report = export_checkpoint(
        Path(arguments.checkpoint).expanduser(),
        Path(arguments.output_dir).expanduser(),
        arguments.model_name_or_path,
        overwrite=arguments.overwrite_output_dir,
        trust_remote_code=arguments.trust_remote_code,
    )
    print(*report, sep="\n")
    return 0
