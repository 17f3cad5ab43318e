"""`longctx train`."""
