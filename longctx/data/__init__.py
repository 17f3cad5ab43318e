"""From a user's files to batches: sources, documents, packed rows, steps."""
