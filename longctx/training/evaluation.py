"""Evaluating a model, a checkpoint or an adapter outside of training, and so without an optimizer."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longctx import atomic
from longctx.config import Recipe
from longctx.data import report
from longctx.data.documents import Encoder
from longctx.data.mix import Mix
from longctx.data.sources import find_sources
from longctx.data.steps import Steps
from longctx.errors import UserError
from longctx.eval.generation import greedy
from longctx.eval.suite import EvalSuite, summary_metrics, write_results
from longctx.models.export.exporter import FINAL, Exporter
from longctx.models.loading import dry_run
from longctx.models.repository import is_checkpoint
from longctx.models.rope import describe_rope
from longctx.models.spec import ModelSpec, describe_model
from longctx.models.tokenizer import load_tokenizer
from longctx.models.vocabulary import Vocabulary, adapter_weights, choose_vocabulary, vocabulary_size, with_vocabulary
from longctx.ownership import RECIPE, read_resolved_recipe
from longctx.training.checkpoint.format import read_manifest
from longctx.training.checkpoint.saved_model import open_checkpoint
from longctx.training.dpo import DpoObjective, Reference
from longctx.training.engines import DdpEngine, Engine, FsdpEngine
from longctx.training.inputs import load_encoder
from longctx.training.run_folder import UNFINISHED, list_checkpoints, writable_output_dir
from longctx.training.runtime.distributed import DistributedContext
from longctx.training.runtime.hooks import ProcessHooks
from longctx.training.runtime.settings import resolve_recipe
from longctx.training.scoring import EngineScorer

_DPO_KEYS = ("objective", "beta", "loss_type", "loss_weights", "max_length_counts", "max_prompt_length")


class _Subject(NamedTuple):
    """The model to evaluate."""

    recipe: Recipe
    spec: ModelSpec
    label: str  # what the results call it
    folder_name: str  # under eval/
    start: Recipe | None = None  # names the model that its run started from, which is DPO's reference


def evaluate(recipe: Recipe, flags: Container[str], hooks: ProcessHooks) -> None:
    """Run the recipe's evaluations, print their results, and write them under `output_dir/eval`.

    `flags` are the keys that the command line gave. They override what a run was trained with, and the rest do not.
    """
    recipe = _with_defaults(resolve_recipe(recipe), "lora_", "use_rslora", "use_dora", "load_in_4bit")
    folder = writable_output_dir(recipe)
    with contextlib.ExitStack() as stack:
        subject = _choose_model(recipe, flags, folder, stack)
        recipe, spec, label, name, _ = subject
        key = "dataset" if recipe.test_split_size else "eval_dataset"
        held_out = find_sources(recipe, key) if recipe.eval_dataset or recipe.test_split_size else []
        dry_run(recipe, spec)
        with DistributedContext(recipe, spec.config, hooks) as distributed:
            if distributed.is_main:
                atomic.check_replaceable(folder / "eval" / name)
            encoder = load_encoder(recipe, spec)
            suite = EvalSuite(recipe, held_out, encoder)
            lines = [f"Evaluating {label}", describe_rope(spec.config.get_text_config())]
            lines.append(report.summary(suite.mix, recipe.row_length) if suite.mix else None)
            distributed.print(*filter(None, lines))
            about: dict[str, Any] = {"model": label}
            if recipe.objective == "dpo" and suite.mix:
                start = _as_named(subject.start, stack) if subject.start else subject
                distributed.print(f"Its reference is {start.label}")
                about["reference"] = start.label
                reference = _score_reference(start, suite.mix, encoder, distributed)
            engine = _load(subject, encoder, distributed)
            objective = DpoObjective(engine, suite.mix, reference) if suite.mix and "reference" in about else None
            can_generate = isinstance(engine, DdpEngine) and recipe.sequence_parallel_size == 1
            generate = functools.partial(greedy, engine.model) if can_generate else None
            results = suite.run(EngineScorer(engine, objective), generate)
            if distributed.is_main:
                rope = getattr(spec.config.get_text_config(), "rope_parameters", None)
                about |= {"max_length": recipe.max_length, "rope_parameters": rope}
                write_results(about | results, folder / "eval" / name)
                print(*(f"{metric} {value:.4f}" for metric, value in summary_metrics(results).items()), sep="\n")
                print(f"The results and plots are in {folder / 'eval' / name}")
            distributed.barrier()


def _load(subject: _Subject, encoder: Encoder, distributed: DistributedContext) -> Engine:
    recipe, spec = subject.recipe, subject.spec
    spec = with_vocabulary(recipe, spec, Vocabulary(vocabulary_size(recipe, spec, encoder.tokenizer)))
    is_sharded = recipe.engine in ("fsdp", "zero3")  # with nothing to train, FSDP2 shards for both
    return (FsdpEngine if is_sharded else DdpEngine)(recipe, spec, distributed, for_training=False)


def _score_reference(start: _Subject, mix: Mix, encoder: Encoder, distributed: DistributedContext) -> Reference:
    """Return what a model makes of the pairs, and free that model before the next one loads."""
    reference, parallel = Reference([mix]), distributed.parallel
    steps = Steps.once_through(mix, start.recipe, parallel.data_rank, parallel.data_size)
    reference.complete(_load(start, encoder, distributed), [steps])
    gc.collect()
    torch.cuda.empty_cache()
    return reference


def _choose_model(recipe: Recipe, flags: Container[str], folder: Path, stack: contextlib.ExitStack) -> _Subject:
    """Return a named checkpoint, or else the run's `final/` unless a flag names a model, or else the recipe's model."""
    label, named = recipe.model_name_or_path, "model_name_or_path" in flags
    saved_with_model = [key for key in _keys("rope_", "chat_template") if key not in flags]
    as_trained = _with_defaults(recipe, "random_init", *saved_with_model)
    if checkpoint := _named_checkpoint(recipe, flags, folder):
        base = label if named and label != str(recipe.resume_from_checkpoint) and not is_checkpoint(label) else None
        exporter, trained = stack.enter_context(open_checkpoint(checkpoint, base, recipe.trust_remote_code))
        is_left_open = recipe.objective == "dpo" or "objective" not in flags
        if is_checkpoint(label) and is_left_open:  # there is no recipe to say how it was trained
            identity = (read_manifest(checkpoint) or {})["identity"]
            as_trained = _with_keys(as_trained, identity, *(key for key in _DPO_KEYS if key not in flags))
        of_the_run = {key: getattr(exporter.recipe, key) for key in _keys("model_", "random_init", "seed", "rope_")}
        start = _with_keys(as_trained, of_the_run, *of_the_run)
        exported = _as_exported(as_trained, exporter, trained, stack)
        return _Subject(*exported, str(checkpoint), checkpoint.resolve().name, start)
    if not named and (folder / UNFINISHED).exists():
        raise UserError(
            f"the run in {folder} is unfinished; finish it, evaluate its newest checkpoint with "
            "--resume_from_checkpoint true, or name a model with --model_name_or_path"
        )
    if not named and (folder / FINAL).is_dir():
        final = dataclasses.replace(as_trained, model_name_or_path=str(folder / FINAL), model_revision=None)
        return _Subject(*describe_model(final, may_exceed=True), final.model_name_or_path, FINAL, recipe)
    run = read_resolved_recipe(folder / RECIPE)
    is_dpo_run = named and run.get("objective") == "dpo"
    return _as_named(recipe, stack)._replace(start=_with_keys(recipe, run, *_keys("model_")) if is_dpo_run else None)


def _as_named(recipe: Recipe, stack: contextlib.ExitStack) -> _Subject:
    """Return the model or adapter that the recipe names."""
    label = recipe.model_name_or_path
    with_adapter, spec = describe_model(recipe, may_exceed=True)
    if spec.adapter is None:
        return _Subject(recipe, spec, label, "base")
    # An adapter is evaluated as it would be exported: merged into its base.
    tokenizer, no_data = load_tokenizer(with_adapter, spec), np.empty(0, int)
    spec = with_vocabulary(with_adapter, spec, choose_vocabulary(with_adapter, spec, tokenizer, no_data, no_data))
    exporter = Exporter.prepare(with_adapter, spec, tokenizer, [], {})
    merged = _as_exported(_with_defaults(recipe, "rope_"), exporter, adapter_weights(with_adapter, spec), stack)
    return _Subject(*merged, label, "base")


def _named_checkpoint(recipe: Recipe, flags: Container[str], folder: Path) -> Path | None:
    """Return the checkpoint that a flag names. In a recipe's file, that key only says where its training began."""
    choice = recipe.resume_from_checkpoint if "resume_from_checkpoint" in flags else None
    if choice is True:
        if not (checkpoints := list_checkpoints(folder)):
            raise UserError(f"resume_from_checkpoint is true, but {folder} has no checkpoint to evaluate")
        return checkpoints[max(checkpoints)]
    path = choice or (is_checkpoint(recipe.model_name_or_path) and recipe.model_name_or_path)
    return Path(path).expanduser() if path else None


def _as_exported(
    recipe: Recipe, exporter: Exporter, trained: Mapping[str, Tensor], stack: contextlib.ExitStack
) -> tuple[Recipe, ModelSpec]:
    """Return the model that `exporter` would write to `final/`, without writing its weights."""
    files = stack.enter_context(exporter.unpacked())
    final = dataclasses.replace(recipe, model_name_or_path=str(files / FINAL), model_revision=None)
    recipe, spec = describe_model(final, may_exceed=True)
    return recipe, dataclasses.replace(spec, weights=exporter.weights(trained))


def _keys(*prefixes: str) -> list[str]:
    return [key.name for key in dataclasses.fields(Recipe) if key.name.startswith(prefixes)]


def _with_keys(recipe: Recipe, settings: Mapping[str, Any], *names: str) -> Recipe:
    """Return the recipe with those of the named keys that `settings` has."""
    return dataclasses.replace(recipe, **{name: settings[name] for name in names if name in settings})


def _with_defaults(recipe: Recipe, *prefixes: str) -> Recipe:
    """Return the recipe with every key that has one of these prefixes at its default."""
    defaults: dict[str, Any] = {key.name: key.default for key in dataclasses.fields(recipe)}
    return dataclasses.replace(recipe, **{name: defaults[name] for name in _keys(*prefixes)})
