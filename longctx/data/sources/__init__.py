"""Finding a recipe's datasets, as files, on the Hub or in the calling program, and reading them as records."""

from longctx.data.sources.files import Files
from longctx.data.sources.finding import Found, find_files, find_sources
from longctx.data.sources.hub import Hub, Pins
from longctx.data.sources.loaded import Loaded

__all__ = ["Files", "Found", "Hub", "Loaded", "Pins", "find_files", "find_sources"]
