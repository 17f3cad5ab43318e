"""One description of a model, which patching, the memory plan, the MFU and LoRA all read."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

DROPOUT_NAME = re.compile("dropout|pdrop|layerdrop|jitter_noise")  # of a rate, in a config or a module
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


@dataclass(frozen=True)
class LayerShape:
    """What a config says of one decoder layer."""

    kind: str  # as in transformers' `layer_types`
    hidden_size: int
    heads: int  # 0 in a model without attention
    kv_heads: int
    head_dim: int
    window: int | None
    softcap: float | None
    attention_dropout: float
    mlp_width: int
    experts_per_token: int  # 0 in a dense layer
    expert_width: int
    latent_dims: tuple[int, int] | None = None  # of a head's key and value; `head_dim` may then be only RoPE's part
    chunk: int | None = None  # of chunked attention
    streams: int = 1  # residual streams, each of the hidden size
    # Of indexed attention: the indexer's heads times their dim, the keys that a query selects, and how many at a time.
    index_width: int = 0
    index_budget: int = 0
    index_block_size: int = 1

    @property
    def query_width(self) -> int:
        return self.heads * (self.latent_dims[0] if self.latent_dims else self.head_dim)

    @property
    def output_width(self) -> int:
        return self.heads * (self.latent_dims[1] if self.latent_dims else self.head_dim)

    @property
    def key_width(self) -> int:
        return self.query_width if self.latent_dims else self.kv_heads * self.head_dim


def is_adapter_weight(name: str) -> bool:
    """Return whether a parameter or module is one that LoRA has added, and so has no counterpart in the base."""
    return ".lora_" in name


def layer_shapes(config: PreTrainedConfig) -> list[LayerShape]:
    """Return the shape of each layer of a text config. Layers may differ in size, as Gemma 4's do."""
    configs = list(config.per_layer_config) if _is_heterogeneous(config) else [config]
    usual_kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = getattr(config, "layer_types", None) or [usual_kind] * (getattr(config, "num_hidden_layers", None) or 1)
    return list(map(_layer_shape, kinds, itertools.cycle(configs)))


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """The parts of a transformers model, whatever its family calls them."""

    model: PreTrainedModel

    @staticmethod
    def of(model: nn.Module) -> ModelInfo:
        """Describe the outermost transformers model in `model`, under any wrappers of PEFT's or PyTorch's."""
        for module in model.modules() if isinstance(model, nn.Module) else ():
            if isinstance(module, PreTrainedModel):
                return ModelInfo(module)
        raise ValueError(f"longctx patches transformers models, and a {type(model).__name__} neither is nor holds one")

    @cached_property
    def decoder(self) -> PreTrainedModel:
        """The stack of text layers without the head, or None if it cannot be told, in which case `patch` refuses."""
        return _text_decoder(self.model)

    @property
    def config(self) -> PreTrainedConfig:
        """The text config."""
        return self.decoder.config

    # These two are looked up each time, since PEFT may wrap them after `patch`.
    @property
    def embedding(self) -> nn.Embedding:
        return self.model.get_input_embeddings()

    @property
    def head(self) -> nn.Linear:
        """The module that makes the logits, or None. A wrapper around a whole causal LM may not know of its own."""
        head, inner = self.model.get_output_embeddings(), self.model.get_decoder()
        return inner.get_output_embeddings() if head is None and isinstance(inner, PreTrainedModel) else head

    @property
    def is_tied(self) -> bool:
        return self.embedding.weight is self.head.weight

    @cached_property
    def layers(self) -> list[GradientCheckpointingLayer]:
        return [module for module in self.decoder.modules() if isinstance(module, GradientCheckpointingLayer)]

    @cached_property
    def outer_layers(self) -> list[GradientCheckpointingLayer]:
        """The layers without those that lie within another, as some of Zamba's do."""
        inner = {module for layer in self.layers for child in layer.children() for module in child.modules()}
        return [layer for layer in self.layers if layer not in inner]

    @cached_property
    def shapes(self) -> list[LayerShape]:
        return layer_shapes(self.config)

    @property
    def layers_differ_in_size(self) -> bool:
        return _is_heterogeneous(self.config)

    @property
    def experts_per_token(self) -> int:
        """How many experts a token goes to in a layer, or 0 in a dense model."""
        return max(shape.experts_per_token for shape in self.shapes)

    def path_of(self, module: nn.Module) -> str:
        return next(path for path, candidate in self.model.named_modules() if candidate is module)

    def vocabulary_paths(self) -> tuple[str, str]:
        """Return the paths of the embedding and of the head."""
        return self.path_of(self.embedding), self.path_of(self.head)

    def text_modules(self) -> set[nn.Module]:
        """Return the modules that text passes through."""
        return {module for part in (self.decoder, self.embedding, self.head) for module in part.modules()}

    def text_parameters(self) -> set[nn.Parameter]:
        return {parameter for module in self.text_modules() for parameter in module.parameters(recurse=False)}

    def linear_routers(self) -> list[str]:
        """Return the paths of the routers that subclass `nn.Linear`, but return the chosen experts too."""
        modules = self.model.named_modules()
        return [path for path, module in modules if isinstance(module, nn.Linear) and hasattr(module, "top_k")]

    def shared_linears(self) -> list[str]:
        """Return the paths of the decoder's linear layers that share a weight with another, as Zamba's do."""
        weights = {m: m.weight for m in self.decoder.modules() if isinstance(m, nn.Linear)}
        uses = Counter(weights.values())
        return [path for path, module in self.model.named_modules() if module in weights and uses[weights[module]] > 1]

    def indexers(self) -> list[str]:
        """Return the paths of the modules that select attention's keys. No gradient reaches them."""
        return [path for path, _ in self.model.named_modules() if path.endswith(".indexer")]

    def towers(self) -> list[str]:
        """Return the paths of the outermost modules that text never reaches, such as a vision tower."""
        text, found = self.text_modules(), list[str]()
        for path, module in self.model.named_modules():
            if text.isdisjoint(module.modules()) and not any(path.startswith(f"{tower}.") for tower in found):
                found.append(path)
        return found


def _text_decoder(model: PreTrainedModel) -> PreTrainedModel | None:
    # `get_decoder` goes by attribute names, and in some families finds the head, or the model with its head.
    decoder = model.get_decoder()
    if isinstance(decoder, PreTrainedModel) and decoder.get_output_embeddings() is None:
        return decoder
    if isinstance(decoder, PreTrainedModel) and decoder is not model:
        return _text_decoder(decoder)
    backbones = [child for child in model.children() if isinstance(child, PreTrainedModel)]
    return backbones[0] if len(backbones) == 1 else None


def _is_heterogeneous(config: PreTrainedConfig) -> bool:
    return getattr(config, "is_heterogeneous", False)


def _layer_shape(kind: str, config: PreTrainedConfig) -> LayerShape:
    def size(*names: str) -> int:
        """Return the largest value under these names, each of which may be missing, or a list by layer."""
        values = (getattr(config, name, None) or 0 for name in names)
        return max(max(value) if isinstance(value, list) else value for value in values)

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    mlp_width = size("intermediate_size") or 4 * hidden
    latent_dims = size("qk_nope_head_dim") + size("qk_rope_head_dim"), size("v_head_dim")
    return LayerShape(
        kind=kind,
        hidden_size=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads") or heads,
        head_dim=size("head_dim") or hidden // max(heads, 1),
        window=getattr(config, "sliding_window", None) if kind == "sliding_attention" else None,
        softcap=getattr(config, "attn_logit_softcapping", None),
        attention_dropout=getattr(config, "attention_dropout", None) or 0.0,
        mlp_width=mlp_width,
        experts_per_token=size(*_EXPERTS_PER_TOKEN),
        expert_width=size("moe_intermediate_size") or mlp_width,
        latent_dims=latent_dims if size("kv_lora_rank") and all(latent_dims) else None,
        chunk=getattr(config, "attention_chunk_size", None) if kind == "chunked_attention" else None,
        streams=size("hc_count", "hc_mult") or 1,
        index_width=size("indexer_n_heads", "index_n_heads") * size("indexer_head_dim", "index_head_dim"),
        index_budget=size("indexer_budget", "index_topk"),
        index_block_size=size("index_group_size") or 1,
    )
