"""compile_experts.py ARCH [fp8]: compile the experts' kernels for a GPU that is not there, and describe each."""

import json
import sys
from unittest import mock

import torch
from inspect_kernels import compile_instead_of_launching, describe

from longctx_kernels import runtime

arch, fp8 = int(sys.argv[1]), "fp8" in sys.argv
kernels = compile_instead_of_launching(arch)
with mock.patch.multiple(runtime, why_no_triton=lambda *_: None, is_hopper=lambda _: arch == 90):
    from longctx_kernels.experts import Activation, Adapter, Experts, Projection, apply_experts

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)

    # Square weights, so that the four large products need only the kernels that differ in how they read.
    projection = Projection(zeros(4, 256, 256), adapters=[Adapter(zeros(4, 64, 256), zeros(4, 64, 256))])
    experts = Experts(projection, Activation("relu2", "ungated"), projection)
    for tokens in (256, 1, 1001):
        before, chosen = len(kernels), torch.randint(0, 4, (tokens, 2))
        apply_experts(experts, zeros(tokens, 256), chosen, zeros(tokens, 2), fp8=fp8).sum().backward()
        assert before in (0, len(kernels)), f"{tokens} tokens compiled a kernel again"
for kernel in kernels.values():
    print(json.dumps(describe(kernel)))
