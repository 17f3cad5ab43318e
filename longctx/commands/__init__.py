"""The verbs of the command line: one file each, whose `run` returns the exit status.

They alone own the process: launching, signal handlers, the environment and exiting. `train_call` does the
same job for `longctx.train`, which only borrows the process.
"""
