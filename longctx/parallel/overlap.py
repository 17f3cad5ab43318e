"""What lets the ring's NCCL transfers run beside attention.

A block of NCCL's kernel needs a whole multiprocessor, and so does one of attention's. A transfer that starts later than
attention would therefore wait until attention ends. `scripts/bench_parallel.py` measures that, with and without these.
"""

from __future__ import annotations

import datetime

import torch.distributed as dist

from longctx._compat.distributed import set_options_timeout

TRANSFER_SMS = 8  # NCCL uses no more multiprocessors than this, and the persistent kernels leave as many free


def transfer_options(timeout: datetime.timedelta | None = None) -> dist.ProcessGroupNCCL.Options | None:
    """Return the `pg_options` for a ring's process group that has this timeout, or None if NCCL is not in use."""
    if "nccl" not in dist.get_backend_config():
        return None
    # The priority gets NCCL the next multiprocessors that a kernel with more blocks waiting sets free.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = TRANSFER_SMS  # a transfer that starts early holds its blocks until its peer is ready
    options.config.cga_cluster_size = 1  # a cluster of blocks needs its free multiprocessors side by side
    if timeout is not None:
        set_options_timeout(options, timeout)
    return options
