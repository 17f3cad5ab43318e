"""Tokenizers that need no download."""

import re

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

CHARACTERS = ["\n", *map(chr, range(32, 124))]


def character_tokenizer(template="<s> $A"):
    """One token for each ASCII character, within the tiny models' vocabulary."""
    vocabulary = {token: number for number, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *CHARACTERS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials)


def byte_tokenizer(chat_template=None, special=None, ordinary=(), eos="<|eos|>"):
    """One token for each byte, so that any text comes back whole. The template's `<|...|>` are special unless given."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if special is None:
        special = re.findall(r"<\|/?\w+\|>", chat_template or "")
    tokenizer.add_special_tokens(list(dict.fromkeys(["<|bos|>", eos, *special])))
    tokenizer.add_tokens(list(ordinary))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|bos|>", eos_token=eos, chat_template=chat_template
    )
