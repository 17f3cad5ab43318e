"""A batch with its tokens in order, whichever rows and ranks hold them: for scans, branches and indexers."""
