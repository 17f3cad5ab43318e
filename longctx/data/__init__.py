"""From a user's files to batches: sources, records, documents, packed rows, steps."""
