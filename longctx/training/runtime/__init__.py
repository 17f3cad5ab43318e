"""Where a run executes: its ranks, its engine's settings, and when it stops."""
