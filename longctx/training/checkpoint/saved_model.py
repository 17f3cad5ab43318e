"""The model in a checkpoint: what the checkpoint records of it, and getting it back without the run's data."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.hf.model_info import ModelInfo, is_adapter_weight
from longctx.models.adapter import SavedAdapter
from longctx.models.building import from_text_only_name, meta_model, stock_name
from longctx.models.export.exporter import Exporter, random_base, trainable_meta_model, trained_lora
from longctx.models.loading import load_weights
from longctx.models.lora import TrainableModel
from longctx.models.lora.targets import checkpoints_lora
from longctx.models.repository import Repository
from longctx.models.spec import ModelSpec, TokenRows, describe_base, describe_model, holds_four_bits
from longctx.models.vocabulary import Vocabulary, adapter_weights, with_vocabulary
from longctx.models.weights.base import BaseWeights, open_base
from longctx.models.weights.quantization import BNB_4BIT, work_device
from longctx.models.weights.stored import bit_sum, stored_tensors
from longctx.ownership import MANIFEST, MODEL_FILES, RECIPE, crc32, read_resolved_recipe
from longctx.training.checkpoint import format as files
from longctx.training.inputs import load_encoder
from longctx_kernels.runtime import say_once

_MODEL_KEYS = ("model_name_or_path", "dtype", "seed", "max_length", "random_init", "load_in_4bit")
_LORA_KEYS = ("lora_", "use_rslora", "use_dora")  # by how they begin
_WEIGHT = "weight/"


def model_record(exporter: Exporter) -> dict[str, Any]:
    """Return what a checkpoint's manifest says of its model."""
    recipe, spec, adapter = exporter.recipe, exporter.spec, exporter.spec.adapter
    has_parts = (
        adapter and exporter.base and (exporter.inherited or SavedAdapter(adapter, exporter.base.model).matrices)
    )
    return {
        "base": dataclasses.asdict(spec.base),
        "adapter": dataclasses.asdict(adapter) if adapter and has_parts else None,  # for what of it does not train
        "vocab_size": spec.vocab_size,
        "token_rows": spec.token_rows._asdict(),
        "four_bits": holds_four_bits(recipe, spec),
        "quantizes_experts": spec.quantizes_experts,
        "files_checksum": _files_checksum(spec) if _involves_four_bits(recipe, spec) else None,
    }


def recorded_vocabulary(manifest: files.Manifest, spec: ModelSpec) -> Vocabulary:
    """Return the vocabulary that a checkpoint was trained with. longctx 0.1 recorded none, and kept the base's."""
    if (record := manifest.get("model")) is None:
        return Vocabulary(spec.vocab_size)
    return Vocabulary(record["vocab_size"], TokenRows(**{key: tuple(ids) for key, ids in record["token_rows"].items()}))


def as_trained(recipe: Recipe, spec: ModelSpec, folder: Path, manifest: files.Manifest) -> ModelSpec:
    """Return the model with a checkpoint's own adapters and 4-bit weights, whatever the recipe's keys mean today.

    A checkpoint of another recipe, or a damaged one, changes nothing: resuming from it is refused with the reason.
    """
    then = {key: value for key, value in manifest["identity"].items() if key.startswith(_LORA_KEYS)}
    is_same = all(value == getattr(recipe, key) for key, value in then.items() if key != "lora_dropout")
    if recipe.lora_r is None or not is_same:
        return spec
    record = manifest.get("model", {})
    spec = dataclasses.replace(spec, quantizes_experts=record.get("quantizes_experts", False))
    if spec.adapter:  # which has settled the adapters already
        return spec
    if record:
        is_whole = crc32(folder / MODEL_FILES) == manifest["files"][MODEL_FILES]["crc32"]
        return dataclasses.replace(spec, lora=trained_lora((folder / MODEL_FILES).read_bytes())) if is_whole else spec
    # longctx 0.1 recorded no settings, so its tensors must tell.
    model = meta_model(recipe, spec)
    with contextlib.suppress(SafetensorError), files.SavedTensors(folder, manifest, weight_renamer(model)) as saved:
        shapes = {key.removeprefix(_WEIGHT): shape for key, shape in saved.shapes().items() if key.startswith(_WEIGHT)}
        return dataclasses.replace(spec, lora=checkpoints_lora(model, recipe, shapes))
    return spec


def weight_renamer(model: TrainableModel) -> Callable[[str], str]:
    """Return what maps a weight's name in a checkpoint to its name in `model`. See `from_text_only_name`."""
    return functools.partial(from_text_only_name, model=model)


def has_same_base(manifest: files.Manifest, spec: ModelSpec, sums: Callable[[], Iterator[int]]) -> bool:
    """Return whether a checkpoint was trained on this base. `sums` yields the frozen text weights' and the towers'."""
    if (checksum := manifest.get("model", {}).get("files_checksum")) is not None:
        return checksum == _files_checksum(spec)
    total = 0
    # longctx 0.1 counted the towers of those models that it loaded with them.
    return any((total := total + part) == manifest["frozen_checksum"] for part in sums())


class SavedWeights(Mapping[str, Tensor]):
    """A checkpoint's trained weights by name, each read when it is asked for."""

    def __init__(self, saved: files.SavedTensors) -> None:
        self._saved = saved
        self._names = [key.removeprefix(_WEIGHT) for key in saved.shapes() if key.startswith(_WEIGHT)]

    def __getitem__(self, name: str) -> Tensor:
        return self._saved.read(_WEIGHT + name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@contextlib.contextmanager
def open_checkpoint(
    folder: Path, base: str | None = None, trust_remote_code: bool = False
) -> Iterator[tuple[Exporter, SavedWeights]]:
    """Yield a checkpoint's exporter and its trained weights.

    Args:
        folder: the checkpoint.
        base: where the model that the run started from is now, if it has moved.
        trust_remote_code: whether the user allows it now. What the checkpoint's run allowed does not count.
    """
    if not folder.is_dir():
        raise UserError(f"the checkpoint {folder} does not exist")
    if (manifest := files.read_manifest(folder)) is None:
        newest = max(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name), default=None)
        hint = f"; did you mean {newest}?" if newest else ""
        raise UserError(f"{folder} is not a whole checkpoint of longctx's: its {MANIFEST} is damaged or missing{hint}")
    if damaged := files.damaged_file(folder, manifest, 0, 1):
        raise UserError(f"{folder / damaged} is damaged or missing")
    keys = {k: v for k, v in manifest["identity"].items() if k in _MODEL_KEYS or k.startswith((*_LORA_KEYS, "rope_"))}
    del keys["rope_parameters"]  # what the keys came to
    keys.update(model_name_or_path=base or keys["model_name_or_path"], trust_remote_code=trust_remote_code)
    recipe = Recipe(**keys)
    exporter = (
        _exporter_from_record(folder, manifest, recipe, base)
        if "model" in manifest
        else _exporter_without_record(folder, manifest, recipe)
    )
    recipe, spec = exporter.recipe, exporter.spec
    model = trainable_meta_model(recipe, spec)
    if recipe.random_init:
        frozen = load_weights(recipe, spec, work_device()).cpu().state_dict().items()
        exporter = dataclasses.replace(exporter, base=random_base(recipe, spec, frozen))
    with files.SavedTensors(folder, manifest, weight_renamer(model)) as saved:
        weights = SavedWeights(saved)
        wanted = {name: p for name, p in model.named_parameters() if p.requires_grad or name in weights}
        saved.require({_WEIGHT + name: list(p.shape) or [1] for name, p in wanted.items()}, _WEIGHT)
        _check_base(folder, manifest, exporter, model)
        yield exporter, weights


def _exporter_from_record(folder: Path, manifest: files.Manifest, recipe: Recipe, base: str | None) -> Exporter:
    """Return the exporter of a checkpoint that records its model."""
    record, archive = manifest["model"], (folder / MODEL_FILES).read_bytes()
    # The engine matters here only in whether it holds a 4-bit base in 4 bits.
    recipe = dataclasses.replace(recipe, engine="ddp" if record["four_bits"] else "zero2")
    if base is None or base == record["base"]["name"]:
        label = f"the base of {folder}, whose place --model_name_or_path can give:"
        spec = describe_base(Repository.find(**record["base"], label=label), recipe.trust_remote_code)
    else:  # the name that the run was given, which may be an adapter's
        given = Recipe(model_name_or_path=base, max_length=2, trust_remote_code=recipe.trust_remote_code)
        spec = describe_model(given)[1]
    adapter = record["adapter"] and (spec.adapter or Repository.find(**record["adapter"], label="the adapter"))
    lora, quantizes_experts = trained_lora(archive) if recipe.lora_r else None, record.get("quantizes_experts", False)
    spec = dataclasses.replace(spec, lora=lora, adapter=adapter, quantizes_experts=quantizes_experts)
    spec = with_vocabulary(recipe, spec, recorded_vocabulary(manifest, spec))
    inherited = inherited_weights(adapter_weights(recipe, spec), trainable_meta_model(recipe, spec))
    return Exporter(recipe, spec, archive, None if recipe.random_init else open_base(recipe, spec), inherited)


def _exporter_without_record(folder: Path, manifest: files.Manifest, recipe: Recipe) -> Exporter:
    """Return the exporter of a checkpoint of longctx 0.1, which holds no files of its model."""
    beside = read_resolved_recipe(folder.absolute().parent / RECIPE)
    if not beside:
        say_once(f"{folder} has no {RECIPE} beside it, so its export has the base's own chat template")
    recipe = dataclasses.replace(recipe, chat_template=beside.get("chat_template"), engine="ddp")
    recipe, spec = describe_model(recipe)
    spec = as_trained(recipe, spec, folder, manifest)
    spec, encoder = with_vocabulary(recipe, spec, Vocabulary(spec.vocab_size)), load_encoder(recipe, spec)
    has_template = getattr(encoder.tokenizer, "chat_template", None)
    return Exporter.prepare(recipe, spec, encoder.tokenizer, encoder.chat.stop_tokens if has_template else [], {})


def inherited_weights(adapter: dict[str, Tensor], model: TrainableModel) -> dict[str, Tensor]:
    """Return those of a continued adapter's weights that do not train in `model`."""
    return {name: weight for name, weight in adapter.items() if not model.get_parameter(name).requires_grad}


def _check_base(folder: Path, manifest: files.Manifest, exporter: Exporter, model: TrainableModel) -> None:
    """Refuse a base whose frozen weights are not those that the checkpoint was trained on."""
    recipe, spec, base = exporter.recipe, exporter.spec, exporter.base
    assert base is not None
    if recipe.lora_r is None:  # all that text passes through is in the checkpoint
        return
    if "model" not in manifest and _involves_four_bits(recipe, spec):
        say_once(f"{folder} cannot show that {spec.base.name} is still the model that it was trained on")
    elif not has_same_base(manifest, spec, functools.partial(_frozen_sums, base, model)):
        why = "random_init draws others here" if recipe.random_init else "give the right one with --model_name_or_path"
        raise UserError(f"{folder} was not trained on the weights of {spec.base.name}; {why}")


def _frozen_sums(base: BaseWeights, model: TrainableModel) -> Iterator[int]:
    """Yield `Engine.frozen_checksums` from the base's files, the second only if it is asked for."""
    text = ModelInfo.of(model).text_parameters()
    frozen = {
        name: p in text for name, p in model.named_parameters() if not (p.requires_grad or is_adapter_weight(name))
    }
    for in_text in (True, False):
        names = (stock_name(name) for name in frozen if frozen[name] == in_text)
        yield sum(int(bit_sum(base.read(name))) for name in names if in_text or name in base.conversions)


def _involves_four_bits(recipe: Recipe, spec: ModelSpec) -> bool:
    """Return whether the frozen weights as they are held depend on the device or the engine."""
    is_published_so = spec.quantization is not None and spec.quantization.method == BNB_4BIT
    return recipe.load_in_4bit or (is_published_so and recipe.lora_r is not None and not recipe.random_init)


def _files_checksum(spec: ModelSpec) -> int:
    checksum = 0
    for _, tensor in sorted(stored_tensors(spec.base).items()):
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
