"""A run's tokenizer and chat template."""

from pathlib import Path

from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase

from longctx.config import Recipe, as_list
from longctx.errors import UserError, as_user_error
from longctx.models.repository import Repository
from longctx.models.spec import ModelSpec

VOCABULARY_FILES = ["tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json"]
PROCESSOR_TEMPLATE = "chat_template.json"


def load_tokenizer(recipe: Recipe, spec: ModelSpec) -> PreTrainedTokenizerBase | None:
    """Return the model's tokenizer, with the recipe's tokens and template. Rows of `input_ids` need none."""
    tokenizer = _tokenizer_of(tokenizer_source(spec), recipe.trust_remote_code)
    if tokenizer is None:
        if recipe.add_tokens or recipe.add_special_tokens:
            raise UserError(f"{recipe.model_name_or_path} has no tokenizer to add tokens to")
        if recipe.eos_token is not None:
            raise UserError(f"eos_token is set, but {recipe.model_name_or_path} has no tokenizer")
        return None
    for tokens, special in ((recipe.add_tokens, False), (recipe.add_special_tokens, True)):
        if "" in as_list(tokens):
            raise UserError("an added token cannot be empty")
        added = [AddedToken(token, normalized=False, special=special) for token in as_list(tokens)]
        tokenizer.add_tokens(added, special_tokens=special)
    if recipe.eos_token is not None:
        if recipe.eos_token not in tokenizer.get_vocab():
            raise UserError(f"eos_token {recipe.eos_token!r} is not in the vocabulary; add it with add_special_tokens")
        tokenizer.eos_token = recipe.eos_token
    if recipe.chat_template is not None:
        tokenizer.chat_template = _chat_template(recipe.chat_template, recipe.trust_remote_code)
    return tokenizer


def tokenizer_source(spec: ModelSpec) -> Repository:
    """Return where the tokenizer comes from: an adapter that brings its own, or else the base."""
    return spec.adapter if spec.adapter and spec.adapter.files(VOCABULARY_FILES) else spec.base


def _tokenizer_of(source: Repository, trust_remote_code: bool) -> PreTrainedTokenizerBase | None:
    if not source.files(VOCABULARY_FILES):
        return None
    with as_user_error(f"cannot load the tokenizer of {source.name}"):
        tokenizer = AutoTokenizer.from_pretrained(
            source.name, revision=source.revision, trust_remote_code=trust_remote_code
        )
    # Without a vocabulary file, transformers may still build a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        return None
    if not getattr(tokenizer, "chat_template", None):  # some vision-language models keep it with their processor
        tokenizer.chat_template = (source.read_json(PROCESSOR_TEMPLATE) or {}).get("chat_template")
    return tokenizer


def _chat_template(given: str, trust_remote_code: bool) -> str | dict[str, str]:
    if "{{" in given or "{%" in given:
        return given
    path = Path(given).expanduser()
    if path.suffix.lower() == ".json":
        raise UserError(f"chat_template {given}: give the model's folder, or the template alone in a .jinja file")
    if path.is_file() or path.suffix.lower() in (".jinja", ".j2"):
        with as_user_error(f"cannot read chat_template {given} as UTF-8"):
            return path.read_text(encoding="utf-8-sig")
    with as_user_error(f"chat_template {given} is neither a template, a file nor a model"):
        source = Repository(str(path)) if path.is_dir() else Repository.find(given, "chat_template")
        template = getattr(_tokenizer_of(source, trust_remote_code), "chat_template", None)
    if not template:
        raise UserError(f"chat_template {given} is a model that has no chat template")
    return template
