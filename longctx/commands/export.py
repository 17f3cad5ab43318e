"""`longctx export`: write the model in a checkpoint, as a finished run would have written it."""

import argparse
from pathlib import Path

from longctx.training.export import export_checkpoint


def run(arguments: argparse.Namespace) -> int:
    report = export_checkpoint(
        Path(arguments.checkpoint).expanduser(),
        Path(arguments.output_dir).expanduser(),
        arguments.model_name_or_path,
        overwrite=arguments.overwrite_output_dir,
        trust_remote_code=arguments.trust_remote_code,
    )
    print(*report, sep="\n")
    return 0
