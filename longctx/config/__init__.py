"""A recipe: every setting of a run. This package must import quickly, so it never imports torch."""

from longctx.config.groups import FORMAT_VERSION, ConversationPart
from longctx.config.keys import T, as_list
from longctx.config.recipe import Recipe
from longctx.config.sources import COLUMNS, LoadedSource, Source

__all__ = ["COLUMNS", "FORMAT_VERSION", "ConversationPart", "LoadedSource", "Recipe", "Source", "T", "as_list"]
