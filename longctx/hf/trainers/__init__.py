"""`patch_trainer`: transformers' `Trainer` and TRL's trainers, exact and with sequence parallelism.

The trainer's own code runs unchanged, on two fictions. It is told that each sequence-parallel group is one process
(`accelerator.py`). And its model takes the group's whole batch and returns whole results, sharding and gathering inside
its forward (`forward.py`). So all ranks of a group compute the same loss, whatever that loss is.
"""
