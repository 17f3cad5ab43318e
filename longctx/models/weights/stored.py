"""The tensors in a model's files."""

from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from longctx.errors import UserError, as_user_error
from longctx.models.repository import Repository

_ENTRY_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)  # in transformers' order
_SUMMED_AT_ONCE = 2**24


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is computed each time that `[...]` reads it, which is how `from_pretrained` reads a file's."""

    shape: torch.Size
    dtype: torch.dtype
    compute: Callable[[], Tensor]

    def __getitem__(self, _: EllipsisType) -> Tensor:
        return self.compute()


Weights = dict[str, Tensor | LazyTensor]  # by their keys in the files


def weights_entry(repository: Repository) -> str | None:
    """Return the name of the file that holds or lists the weights, or None if there is none."""
    return next(filter(repository.file, _ENTRY_FILES), None)


def stored_tensors(repository: Repository) -> dict[str, Tensor]:
    """Return every tensor of a model, mapped and not yet read. The mapping outlives a file that is deleted."""
    if (entry := weights_entry(repository)) is None:
        raise UserError(f"cannot find the weights of {repository.name} (random_init needs none)")
    index = (repository.read_json(entry) or {}).get("weight_map") if entry.endswith(".json") else {"": entry}
    if not isinstance(index, dict):
        raise UserError(f"the {entry} of {repository.name} has no weight_map")
    tensors: dict[str, Tensor] = {}
    with as_user_error(f"cannot read the weights of {repository.name}"):
        names = sorted(set(map(str, index.values())))
        repository.files(names)  # downloads them side by side
        for name in names:
            if (path := repository.file(name)) is None:
                raise FileNotFoundError(f"{name} is missing")
            tensors |= load_state_dict(str(path), weights_only=True)
    return tensors


def bit_sum(tensor: Tensor) -> Tensor:
    """Return the sum of a tensor's bits in bfloat16: a checksum that is the same however the tensor is sharded."""
    parts = tensor.flatten().split(_SUMMED_AT_ONCE)  # the sum widens each value to 8 bytes
    return torch.stack([part.bfloat16().view(torch.int16).sum() for part in parts]).sum()


def resize_rows(matrix: Tensor, rows: int) -> Tensor:
    """Return a matrix cut or grown to `rows`. A new row is the mean of the others, as transformers makes it."""
    if rows <= len(matrix):
        return matrix[:rows]
    mean = sum(part.sum(0, dtype=torch.float64) for part in matrix.split(4096)) / len(matrix)
    return torch.cat([matrix, torch.as_tensor(mean).to(matrix.dtype).expand(rows - len(matrix), *matrix.shape[1:])])
