"""One description of a batch: its documents, masks and shard, and the layout that the kernels take."""
