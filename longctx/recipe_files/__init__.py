"""From a recipe's file, flags or keywords to a checked `Recipe`, and back to a file. torch is not imported here."""

from longctx.recipe_files.files import recipe_settings, save_recipe, shipped_recipes
from longctx.recipe_files.loading import load_recipe
from longctx.recipe_files.values import KEYS

__all__ = ["KEYS", "load_recipe", "recipe_settings", "save_recipe", "shipped_recipes"]
