"""Faster forwards for the modules inside a decoder layer."""
