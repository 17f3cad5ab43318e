"""The recurrent layers on a GPU: longctx's own kernels, and the calls of fla-core's."""
