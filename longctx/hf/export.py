"""Writing a trained model so that plain transformers loads it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import GenerationConfig

from longctx import atomic
from longctx.config import UserError, as_list, blaming
from longctx.hf.legacy_rope import add_legacy_rope_keys
from longctx.hf.patch import unpatch

# A whole file's weights are on the host at once, where offloading may have pinned nearly all the memory.
FILE_BYTES = 2 * 10**9


def export(model: Any, tokenizer: Any, dtype: torch.dtype, output_dir: Path, stop_token: int | None = None) -> None:
    """Write `final/`, and after LoRA `adapter/` beside it. The model cannot train afterwards."""
    unpatch(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not all(parameter.isfinite().all() for parameter in trained):
        raise UserError("the last step left weights that are not finite, so nothing is saved; lower learning_rate")
    if isinstance(model, PeftModel):
        with _writing(output_dir / "adapter") as folder:
            # PEFT's own choice would ask the Hub whether the vocabulary has changed. It never has.
            model.save_pretrained(folder, save_embedding_layers=False)
        model = model.merge_and_unload()
    else:
        atomic.remove(output_dir / "adapter")  # an overwritten run's
    for parameter in trained:
        parameter.data = parameter.data.to(dtype)
    # transformers loads generation settings that it refuses to save, which must not cost the weights.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    stops = as_list(generation.eos_token_id)
    if stop_token is not None and stop_token not in stops:  # a base model that has just learned to end its turn
        generation.eos_token_id = [*stops, stop_token]
    with _writing(output_dir / "final") as folder:
        model.save_pretrained(folder, max_shard_size=FILE_BYTES)
        add_legacy_rope_keys(model.config, folder / "config.json")
        generation.to_json_file(folder / "generation_config.json")
        if tokenizer is not None:
            tokenizer.model_max_length = max(tokenizer.model_max_length, _context(model))
            tokenizer.save_pretrained(folder)


def _context(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", 0)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[Path]:
    with blaming(f"cannot write {folder}"), atomic.replacing(folder) as partial:
        yield partial
