"""Keeps transformers' hybrids on their PyTorch code, which is the tests' oracle, although fla-core is installed."""

from transformers.integrations import hub_kernels

_decorator = hub_kernels.use_kernel_func_from_hub_with_fallback
hub_kernels.use_kernel_func_from_hub_with_fallback = lambda name, *_, **__: _decorator(name, "a_package_not_installed")
