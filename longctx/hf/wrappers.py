"""The forwards of what wraps a text model: a multimodal model's towers, or PEFT's virtual tokens."""

from typing import Any

from torch import nn

from longctx.hf.batch.context import BATCH_KEYWORD
from longctx.hf.batch.documents import Documents
from longctx.hf.batch.masks import real_tokens
from longctx.hf.batch.shard import Shard
from longctx.hf.implicit_state import handing_down, swapped
from longctx.hf.mixers.finding import refuse_packing
from longctx.hf.overrides import Forward, by_name

_NOT_TEXT = ("pixel_values", "image_embeds", "image_features", "input_features", "mm_encoder_outputs")


def refuse_images(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name.startswith(_NOT_TEXT) and value is not None and not (isinstance(value, dict) and not value):
            raise NotImplementedError(f"longctx patches text only, and was given images or audio ({name})")


def text_only_forward(model: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Run the module that joins a multimodal model's towers to its decoder, on text alone."""
    arguments = by_name(model, args, kwargs)
    refuse_images(arguments)
    if isinstance(arguments.get(BATCH_KEYWORD), Shard):  # some would start a KV cache, which a shard cannot use
        arguments["use_cache"] = False
    # In training, some insist on being told which tokens are images. Their submodules keep their own mode.
    with swapped(vars(model), "training", False), handing_down(arguments):
        return stock(**arguments)


def handing_down_forward(forward: Forward, model: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Run a causal LM's patched `forward` so that its decoder learns of the documents, even if the model drops them."""

    def stock_handing_down(**arguments: Any) -> Any:
        with handing_down(arguments):
            return stock(**arguments)

    return forward(model, stock_handing_down, *args, **kwargs)


def prompt_learning_forward(_model: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Run a PEFT model that puts virtual tokens before each row and drops its position_ids, unless rows are packed."""
    if (position_ids := kwargs.get("position_ids")) is not None:
        real = real_tokens(kwargs.get("attention_mask"), position_ids)
        refuse_packing("virtual tokens at the start of a row", Documents.find(real, position_ids, None))
    return stock(*args, **kwargs)
