"""`push_to_hub`: uploading a finished run's model. Its data, recipe, logs and checkpoints stay on this machine."""

import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError

from longctx import ownership
from longctx.config import Recipe
from longctx.data.sources import Hub
from longctx.errors import UserError, as_user_error
from longctx.models.export.exporter import ADAPTER, FINAL
from longctx.models.spec import ModelSpec
from longctx.training.reporting.metrics import Metrics
from longctx.training.reporting.model_card import model_card
from longctx.training.reporting.summary import LOSS_PLOT

_CARD = "README.md"
# An earlier model's files, which a loader would take in place of the new one's, or together with them.
_MODEL_FILE = re.compile(
    rf"({ADAPTER}/)?((adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter|base|generation)_config\.json|chat_template\.(jinja|json))"
)
_NAMES_A_PATH = re.compile(r"\w*name_or_path|\w+_file")


class Publisher:
    """A run's repository on the Hub. Making it creates that, so that a missing login shows before the first step."""

    def __init__(self, recipe: Recipe, spec: ModelSpec, datasets: Iterable[object]) -> None:
        self._recipe, self._base = recipe, spec.base.name if spec.base.on_hub and not recipe.random_init else None
        self._datasets = sorted({found.source.path for found in datasets if isinstance(found, Hub)})
        self._folder, self._api = Path(recipe.output_dir).expanduser(), HfApi()
        name = recipe.hub_model_id or self._folder.resolve().name
        with as_user_error(f"push_to_hub cannot create {name}; log in with `hf auth login`, or set push_to_hub false"):
            self.repository, self._existed = self._create(name)
            if recipe.hub_revision not in (None, "main"):
                self._api.create_branch(self.repository, branch=str(recipe.hub_revision), exist_ok=True)
        self._check_privacy()

    def push(self, metrics: list[Metrics], plot: bytes) -> str:
        """Upload `final/`, `adapter/` and a model card in one commit, and return the model's address."""
        card = model_card(self._recipe, self.repository, self._base, self._datasets, metrics)
        files = _model_files(self._folder / FINAL, "") | _model_files(self._folder / ADAPTER, f"{ADAPTER}/")
        files |= {_CARD: card.encode(), LOSS_PLOT: plot}
        revision, final = self._recipe.hub_revision, self._folder / FINAL
        self._check_privacy()
        with as_user_error(f"the model is in {final}, but cannot be uploaded; `hf upload` can send that folder later"):
            earlier = self._api.list_repo_files(self.repository, revision=revision) if self._existed else []
            stale = [name for name in earlier if name not in files and _MODEL_FILE.fullmatch(name)]
            operations: list[CommitOperation] = [CommitOperationDelete(name) for name in stale]
            operations += [CommitOperationAdd(name, content) for name, content in files.items()]
            self._api.create_commit(
                self.repository, operations, commit_message="Upload a model trained with longctx", revision=revision
            )
        return f"{self._api.endpoint}/{self.repository}" + (f"/tree/{revision}" if revision else "")

    def _create(self, name: str) -> tuple[str, bool]:
        """Return the repository's name with its owner's, and whether it was there before."""
        try:
            return self._api.create_repo(name, private=self._recipe.hub_private_repo).repo_id, False
        except HfHubHTTPError:  # if that is not because it exists, this call fails too
            return self._api.create_repo(name, private=self._recipe.hub_private_repo, exist_ok=True).repo_id, True

    def _check_privacy(self) -> None:
        if not self._recipe.hub_private_repo or not self._existed:
            return
        with as_user_error(f"push_to_hub cannot tell whether {self.repository} is private"):
            is_private = self._api.model_info(self.repository).private
        if not is_private:
            raise UserError(
                f"{self.repository} is public, so nothing is uploaded; "
                "set hub_private_repo false to publish the model, or choose another hub_model_id"
            )


def _model_files(folder: Path, prefix: str) -> dict[str, Path | bytes]:
    """Return what longctx wrote in a model's folder, by its path in the repository."""
    names = sorted(ownership.written_files(folder) - {ownership.RECORD})
    if not prefix and not names:
        raise UserError(f"{folder} has changed since it was written, so nothing is uploaded")
    return {
        prefix + name: _without_local_paths(folder / name) if name.endswith("config.json") else folder / name
        for name in names
    }


def _without_local_paths(config: Path) -> bytes:
    """Return a JSON file without the entries in which transformers and PEFT note where a model was loaded from."""

    def is_local(name: str, value: object) -> bool:
        if not isinstance(value, str) or not _NAMES_A_PATH.fullmatch(name):
            return False
        is_absolute = PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute()
        return is_absolute or value.startswith((".", "~")) or value.count("/") > 1

    def cleaned(section: dict[str, object]) -> dict[str, object]:
        return {name: value for name, value in section.items() if not is_local(name, value)}

    return json.dumps(json.loads(config.read_bytes(), object_hook=cleaned), indent=2).encode() + b"\n"
