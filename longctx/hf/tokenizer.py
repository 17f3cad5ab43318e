"""A recipe's tokenizer and chat template."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from longctx.config import Recipe, UserError, blaming
from longctx.hf.loading import model_source


def load_tokenizer(recipe: Recipe) -> Any:
    """None if the model has none, as is fine for rows of `input_ids`."""
    tokenizer = _tokenizer_of(model_source(recipe), recipe.trust_remote_code)
    if tokenizer is not None and recipe.chat_template is not None:
        tokenizer.chat_template = _chat_template(recipe.chat_template, recipe.trust_remote_code)
    return tokenizer


def _tokenizer_of(source: str, trust_remote_code: bool) -> Any:
    tokenizer_files = ("tokenizer*", "vocab*", "*.model", "tekken.json")
    if Path(source).is_dir() and not any(any(Path(source).glob(pattern)) for pattern in tokenizer_files):
        return None
    with blaming(f"cannot load the tokenizer of {source}"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    # Without a vocabulary file, transformers may still build a tokenizer that knows only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def _chat_template(given: str, trust_remote_code: bool) -> Any:
    if "{{" in given or "{%" in given:
        return given
    path = Path(given).expanduser()
    if path.suffix.lower() == ".json":
        raise UserError(f"chat_template {given}: give the model's folder, or the template alone in a .jinja file")
    if path.is_file() or path.suffix.lower() in (".jinja", ".j2"):
        with blaming(f"cannot read chat_template {given} as UTF-8"):
            return path.read_text(encoding="utf-8-sig")
    with blaming(f"chat_template {given} is neither a template, a file nor a model"):
        template = getattr(_tokenizer_of(str(path), trust_remote_code), "chat_template", None)
    if not template:
        raise UserError(f"chat_template {given} is a model that has no chat template")
    return template
