"""The token mixers of hybrid models, over packed sequences: a causal convolution and three scans. Internal to longctx.

Each takes flat tokens with any strides, and has a PyTorch twin that runs wherever its kernels cannot.
"""

from longctx_kernels.recurrent.boundaries import Boundaries
from longctx_kernels.recurrent.convolution import causal_conv1d
from longctx_kernels.recurrent.scans import gated_delta_rule, kda, mamba2_scan

__all__ = ["Boundaries", "causal_conv1d", "gated_delta_rule", "kda", "mamba2_scan"]
