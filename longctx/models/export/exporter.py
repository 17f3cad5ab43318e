"""The export of one run, from its engine or from a checkpoint."""

from __future__ import annotations

import contextlib
import io
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from longctx import atomic
from longctx._compat.transformers import as_saved
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.models.building import meta_model, stock_name
from longctx.models.export.adapter_files import LOADING_CALL, adapter_tensors, as_json, write_adapter_files, write_card
from longctx.models.export.merge import Merge, why_unmergeable
from longctx.models.export.model_files import write_json, write_model_files
from longctx.models.export.weight_files import write_weights
from longctx.models.lora import TrainableModel, make_trainable
from longctx.models.repository import ADAPTER_CONFIG
from longctx.models.spec import ModelSpec, read_lora_config, torch_dtype
from longctx.models.weights.base import BaseWeights, open_base
from longctx.models.weights.stored import Weights

FINAL, ADAPTER = "final", "adapter"
_CAVEATS, _LORA = "caveats.json", "lora.json"  # beside those two in `Exporter.files`


@dataclass(frozen=True)
class Exporter:
    """All that an export needs but the trained weights.

    It is made before the first step. So a mistake shows before any work is done, and nothing that happens to the
    base's files or the Hub during the run can cost its result.
    """

    recipe: Recipe
    spec: ModelSpec
    files: bytes  # a zip of the small files of final/ and adapter/, which each checkpoint holds too
    base: BaseWeights | None  # None under random_init
    inherited: dict[str, Tensor]  # the weights of a continued adapter that do not train, such as a vision tower's

    @staticmethod
    def prepare(
        recipe: Recipe,
        spec: ModelSpec,
        tokenizer: PreTrainedTokenizerBase | None,
        stop_tokens: list[int],
        inherited: dict[str, Tensor],
    ) -> Exporter:
        model, archive = trainable_meta_model(recipe, spec), io.BytesIO()
        if recipe.save_final and spec.lora is None and (obstacle := why_unmergeable(model)):
            raise UserError(f"{obstacle}; leave it out of lora_target_modules")
        with tempfile.TemporaryDirectory() as name, atomic.naming(folder := Path(name)):
            (folder / FINAL).mkdir()
            write_model_files(folder / FINAL, recipe, spec, model, tokenizer, stop_tokens)
            if isinstance(model, PeftModel):
                (folder / ADAPTER).mkdir()
                caveats = write_adapter_files(folder / ADAPTER, folder / FINAL, recipe, spec, model)
                (folder / _CAVEATS).write_text(json.dumps(caveats))
                write_json(folder / _LORA, as_json(model.active_peft_config))
            with zipfile.ZipFile(archive, "w") as files:
                for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                    entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
                    files.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
        base = None if recipe.random_init else open_base(recipe, spec)
        return Exporter(recipe, spec, archive.getvalue(), base, inherited)

    def weights(self, trained: Mapping[str, Tensor], frozen: Iterable[tuple[str, Tensor]] = ()) -> Weights:
        """Return the tensors of `final/`, each computed when it is read. Only random_init needs the `frozen` ones."""
        return self._merge(self._base(frozen), trainable_meta_model(self.recipe, self.spec), trained)

    def write(
        self, output_dir: Path, trained: Mapping[str, Tensor], frozen: Iterable[tuple[str, Tensor]] = ()
    ) -> list[str]:
        """Write `final/` and, after LoRA, `adapter/`. Return what the user must be told about them."""
        base, model = self._base(frozen), trainable_meta_model(self.recipe, self.spec)
        obstacle = why_unmergeable(model)  # only an adapter or a checkpoint brings one this far
        lines = [f"There is no {FINAL}/: {obstacle}." if obstacle else f"The trained model is in {output_dir / FINAL}"]
        # Neither takes its place until both are written, as either may be what the run started from.
        with contextlib.ExitStack() as replacing, self.unpacked() as files:
            if not obstacle:
                final = replacing.enter_context(atomic.replacing(output_dir / FINAL))
                _copy_files(files / FINAL, final)
                write_weights(self._merge(base, model, trained), final)
            if isinstance(model, PeftModel):
                adapter = replacing.enter_context(atomic.replacing(output_dir / ADAPTER))
                _copy_files(files / ADAPTER, adapter)
                tensors = adapter_tensors(model, self.inherited | dict(trained), base, self.recipe, self.spec)
                save_file(tensors, adapter / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
                caveats = json.loads((files / _CAVEATS).read_text())
                lines += self._name_base(adapter, output_dir, caveats, has_final=not obstacle)
        if not isinstance(model, PeftModel):
            atomic.remove(output_dir / ADAPTER)  # an earlier run's
        elif obstacle and not self._base_is(output_dir / FINAL):
            atomic.remove(output_dir / FINAL)  # likewise
        return lines

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[Path]:
        """Yield a temporary folder that holds `final/` and `adapter/` without their weights."""
        with tempfile.TemporaryDirectory() as folder:
            with atomic.naming(Path(folder)):
                zipfile.ZipFile(io.BytesIO(self.files)).extractall(folder)
            yield Path(folder)

    def _merge(self, base: BaseWeights, model: TrainableModel, trained: Mapping[str, Tensor]) -> Weights:
        trained = self.inherited | dict(trained) if self.inherited else trained
        return Merge(base, model, trained, self.recipe, self.spec).weights()

    def _base(self, frozen: Iterable[tuple[str, Tensor]]) -> BaseWeights:
        return self.base or random_base(self.recipe, self.spec, frozen)

    def _base_is(self, folder: Path) -> bool:
        return not self.spec.base.on_hub and Path(self.spec.base.name).resolve() == folder.resolve()

    def _name_base(self, adapter: Path, output_dir: Path, caveats: list[str], has_final: bool) -> list[str]:
        """Write where the adapter's base is, and its card. Return the lines that tell the user how to load it."""
        base = self.spec.base
        replaced = self._base_is(output_dir / ADAPTER) or (has_final and self._base_is(output_dir / FINAL))
        has_base = not (replaced or self.recipe.random_init)
        if not has_base:
            was = "the final/ that this run has replaced" if replaced else "random weights"
            caveats = [f"Its base was {was}, so use final/, which has the adapter merged in.", *caveats]
        settings = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
        settings |= {"base_model_name_or_path": base.name if has_base else None, "revision": base.revision}
        write_json(adapter / ADAPTER_CONFIG, settings)
        write_card(adapter, base if has_base else None, caveats)
        lines = [f"The adapter alone is in {output_dir / ADAPTER}"]
        if caveats:
            remedy = f"; {LOADING_CALL} does" if has_base else ""
            lines += [f"PEFT alone does not load it as it was trained{remedy}:", *(f"- {one}" for one in caveats)]
        return lines


def trained_lora(files: bytes) -> LoraConfig:
    """Return the LoRA settings with which the run of these `Exporter.files` trained."""
    return read_lora_config(json.loads(zipfile.ZipFile(io.BytesIO(files)).read(_LORA)), "the checkpoint")


def trainable_meta_model(recipe: Recipe, spec: ModelSpec) -> TrainableModel:
    with torch.device("meta"):
        return make_trainable(meta_model(recipe, spec), recipe, spec)


def random_base(recipe: Recipe, spec: ModelSpec, frozen: Iterable[tuple[str, Tensor]]) -> BaseWeights:
    """Return a base as `save_pretrained` would lay it out, of the `frozen` tensors. Those that train are zeros."""
    model, given = meta_model(recipe, spec), {stock_name(name): tensor for name, tensor in frozen}
    twins = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    state = {name: given.get(name, empty) for name, empty in model.state_dict().items() if name not in twins}
    dtype = torch_dtype(recipe)
    weights: Weights = {
        key: torch.zeros((), dtype=dtype).expand(tensor.shape) if tensor.is_meta else tensor
        for key, tensor in as_saved(model, state).items()
    }
    return BaseWeights(weights, model)


def _copy_files(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=shutil.copyfile, dirs_exist_ok=True)
