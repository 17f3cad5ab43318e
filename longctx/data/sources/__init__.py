"""Finding a recipe's datasets, as files on this machine or on the Hub, and reading them as records."""

from longctx.data.sources.files import Files
from longctx.data.sources.finding import find_files, find_sources
from longctx.data.sources.hub import Hub, Pins

__all__ = ["Files", "Hub", "Pins", "find_files", "find_sources"]
