"""Settling the model to train, whose vocabulary depends on the data."""

from torch import Tensor

from longctx.config import Recipe
from longctx.data.documents import Encoder
from longctx.data.mix import Mix
from longctx.errors import UserError
from longctx.hf.model_info import ModelInfo
from longctx.models.building import meta_model
from longctx.models.export.exporter import Exporter, trainable_meta_model
from longctx.models.lora.summary import describe_lora
from longctx.models.projections import expert_stacks
from longctx.models.rope import describe_rope
from longctx.models.spec import ModelSpec, holds_four_bits
from longctx.models.vocabulary import (
    Vocabulary,
    adapter_weights,
    choose_vocabulary,
    describe_vocabulary,
    with_vocabulary,
)
from longctx.training.checkpoint.saved_model import inherited_weights
from longctx.training.runtime.distributed import DistributedContext


def set_up_model(
    recipe: Recipe,
    spec: ModelSpec,
    encoder: Encoder,
    mix: Mix,
    resumed: Vocabulary | None,
    distributed: DistributedContext,
) -> tuple[Exporter, dict[str, Tensor]]:
    """Return the run's exporter, whose `spec` is the model to train, and a continued adapter's weights.

    `resumed` is the vocabulary of the checkpoint that the run resumes from, if there is one.
    """
    tokenizer, tokens = encoder.tokenizer, mix.token_ids()
    vocabulary = resumed or distributed.broadcast(choose_vocabulary(recipe, spec, tokenizer, tokens, mix.target_ids()))
    if resumed and resumed.size < len(tokenizer or ()) and tokens[-1] >= resumed.size:
        raise UserError(f"the data now holds token {tokens[-1]}, and the checkpoint has only {resumed.size} tokens")
    spec = with_vocabulary(recipe, spec, vocabulary)
    lines = [describe_rope(spec.config.get_text_config()), _describe_base(recipe, spec)]
    distributed.print(*filter(None, lines + describe_vocabulary(spec, tokenizer)))
    adapter, inherited = adapter_weights(recipe, spec), {}
    if recipe.lora_r is not None:
        model = trainable_meta_model(recipe, spec)
        distributed.print(*describe_lora(model))
        inherited = inherited_weights(adapter, model)
    stop_tokens = encoder.chat.stop_tokens if any(corpus.has_chat for corpus in mix.corpora) else []
    return Exporter.prepare(recipe, spec, tokenizer, stop_tokens, inherited), adapter


def _describe_base(recipe: Recipe, spec: ModelSpec) -> str | None:
    """Return a line on how a quantized base is held, or None for any other."""
    if spec.quantization is None or recipe.random_init:
        return None
    held = "4 bits" if holds_four_bits(recipe, spec) else str(recipe.dtype)
    if held == "4 bits" and not recipe.load_in_4bit and expert_stacks(ModelInfo.of(meta_model(recipe, spec))):
        held += f", but without load_in_4bit its experts are in {recipe.dtype}"
    return f"The base is in {spec.quantization.method}. It is held in {held}, and final/ is written in {recipe.dtype}."
