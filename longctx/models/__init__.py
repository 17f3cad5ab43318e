"""Whole models: finding, loading and adapting the one that a run trains, and exporting the result."""
