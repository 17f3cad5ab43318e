"""The two ends of a run: settling its model once the data is known, and exporting it."""

import sys
from collections.abc import Iterator, Mapping

from torch import Tensor

from longctx.config import Recipe
from longctx.data.documents import Encoder
from longctx.data.mix import Mix
from longctx.errors import UserError
from longctx.models.export.exporter import Exporter, trainable_meta_model
from longctx.models.rope import describe_rope
from longctx.models.spec import ModelSpec, holds_four_bits
from longctx.models.vocabulary import (
    Vocabulary,
    adapter_weights,
    choose_vocabulary,
    describe_vocabulary,
    with_vocabulary,
)
from longctx.training.checkpoint.manager import Checkpoints
from longctx.training.checkpoint.saved_model import inherited_weights
from longctx.training.engines import Engine
from longctx.training.reporting.progress import say
from longctx.training.run_folder import RunFolder
from longctx.training.runtime.distributed import World


def set_up_model(
    recipe: Recipe, spec: ModelSpec, encoder: Encoder, mix: Mix, resumed: Vocabulary | None, world: World
) -> tuple[Exporter, dict[str, Tensor]]:
    """Return the run's exporter, whose `spec` is the model to train, and a continued adapter's weights."""
    tokenizer, tokens = encoder.tokenizer, mix.token_ids()
    vocabulary = resumed or world.gather(choose_vocabulary(recipe, spec, tokenizer, tokens, mix.target_ids()))[0]
    if resumed and resumed.size < len(tokenizer or ()) and tokens[-1] >= resumed.size:
        raise UserError(f"the data now holds token {tokens[-1]}, and the checkpoint has only {resumed.size} tokens")
    spec = with_vocabulary(recipe, spec, vocabulary)
    lines = [describe_rope(spec.config.get_text_config()), _describe_base(recipe, spec)]
    world.accelerator.print(*filter(None, lines + describe_vocabulary(spec, tokenizer)), sep="\n")
    adapter = adapter_weights(recipe, spec)
    inherited = inherited_weights(adapter, trainable_meta_model(recipe, spec)) if adapter else {}
    stop_tokens = encoder.chat.stop_tokens if any(corpus.has_chat for corpus in mix.corpora) else []
    return Exporter.prepare(recipe, spec, tokenizer, stop_tokens, inherited), adapter


def export_from_engine(exporter: Exporter, engine: Engine, run: RunFolder, checkpoints: Checkpoints, step: int) -> None:
    """Write the trained model. If that fails, save a checkpoint from which it can be written. All ranks call it."""
    recipe, world, failure = exporter.recipe, engine.world, None
    engine.check_finite()
    frozen = list(engine.frozen_weights()) if recipe.random_init else []
    stream = engine.trained_weights()
    trained = dict(stream) if recipe.lora_r else _Streamed(engine.trained_names, stream)
    try:
        for line in exporter.write(run.path, trained, frozen) if world.is_main else ():
            say(line)
    except Exception as error:
        failure = error
    for _ in stream:  # the other ranks take part in gathering every weight
        pass
    if not world.on_any_rank([failure is not None])[0]:
        return
    if not world.on_any_rank([world.is_main and step in run.checkpoints()])[0]:
        try:
            checkpoints.save(step, engine, exporter)
        except UserError as error:
            raise UserError(f"{failure}; and {error}" if failure else str(error)) from failure
    advice = f"Nothing is lost: `longctx export {run.checkpoint(step)} --output_dir DIR` writes the model"
    if isinstance(failure, UserError):
        raise UserError(f"{failure}. {advice}") from failure
    if failure:
        print(advice, file=sys.stderr)
        raise failure


class _Streamed(Mapping[str, Tensor]):
    """Weights that arrive one after another, so that the whole model is never on the host. Each can be read once."""

    def __init__(self, names: list[str], stream: Iterator[tuple[str, Tensor]]) -> None:
        self._names, self._stream = dict.fromkeys(names), stream
        self._arrived: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        while name not in self._arrived:
            self._arrived.update([next(self._stream)])
        return self._arrived.pop(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _describe_base(recipe: Recipe, spec: ModelSpec) -> str | None:
    if spec.quantization is None or recipe.random_init:
        return None
    held = "4 bits" if holds_four_bits(recipe, spec) else recipe.dtype
    return f"The base is in {spec.quantization.method}. It is held in {held}, and final/ is written in {recipe.dtype}."
