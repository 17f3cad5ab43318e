"""Compile the GPU kernels without a GPU, and print their shared memory, spills and main loops as JSON lines.

python scripts/inspect_kernels.py --backend hopper --arch 90
"""

import argparse
import collections
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.dispatch import load_backend
from longctx_kernels.attention.sparse import gather
from longctx_kernels.decoding import triton as decoding
from longctx_kernels.decoding.contract import Cache, Decoding, Rotary
from longctx_kernels.indexer import triton as indexer
from longctx_kernels.indexer.contract import Panel


class AbsentGpu:
    """Enough of a Triton driver to compile a launch."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0


def compile_instead_of_launching(arch: int) -> dict[str, Any]:
    """Make every later launch only compile. The returned dict collects each distinct kernel."""
    kernels: dict[str, Any] = {}
    run = triton.JITFunction.run

    def compile_only(function: Any, *args: Any, **kwargs: Any) -> None:
        kernel = run(function, *args, **kwargs | {"warmup": True})
        kernels[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentGpu(arch))
    triton.JITFunction.run = compile_only
    return kernels


def overwritten_operands(body: list[tuple[str, str]]) -> int:
    """Count the registers that a loop's products read from before the loop, but that the loop also writes.

    That is right for weights that a step leaves to the next. For K or V held in registers, it is a fault of ptxas.
    """
    written: set[int] = set()
    carried: set[int] = set()
    for op, rest in body:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", rest.split("gdesc")[0])]
        if op == "HGMMA" and len(registers) == 2:  # the accumulator, and the first of the left operand's four
            carried |= set(range(registers[1], registers[1] + 4)) - written
        elif op not in ("HGMMA", "STS", "STL", "STG") and re.match(r"\S*\s+R\d", rest):
            written |= set(range(registers[0], registers[0] + (4 if ".128" in rest else 2 if ".64" in rest else 1)))
    return len(carried & written)


def describe(kernel: Any) -> dict[str, Any]:
    """Return what the kernel's SASS shows about its resources and its loops."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True)
    code = [(int(at, 16), op, rest) for at, op, rest in re.findall(r"/\*(\w{4,5})\*/\s+(?:@\S+\s+)?(\w+)(.*?);", sass)]
    loops, overwritten = [], 0
    for end, op, rest in code:
        if op == "BRA" and (target := re.search(r"0x(\w+)", rest)):
            instructions = [(name, operands) for at, name, operands in code if int(target[1], 16) <= at <= end]
            body = collections.Counter(name for name, _ in instructions)
            if body["BRA"] < 16 and not body["EXIT"] and not body["USETMAXREG"]:  # an innermost loop
                overwritten += overwritten_operands(instructions)
            if body["MUFU"] >= 16 and body["FSEL"] < 8 and body["BRA"] < 16:  # exponentials, and no mask
                loops.append({"all": body.total(), **dict(body.most_common(12))})
    spills = sum(op in ("STL", "LDL") for _, op, _ in code)
    barriers = [int(at or "0", 16) for at in re.findall(r"SYNCS\.EXCH\S* \w+, \[\w+(?:\+0x(\w+))?\]", sass)]
    return {
        "kernel": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "first_barrier_byte": min(barriers, default=None),
        "spills": spills,
        "serialized": sum(op == "HGMMA" for _, op, _ in code) == sass.count("WARPGROUP.DEPBAR") > 0,
        "overwritten_operands": overwritten,
        "unmasked_loops": loops,
    }


def attend(args: argparse.Namespace, tokens: int) -> None:
    shapes = (8, args.dim), (2, args.dim), (2, args.value_dim or args.dim)
    q, k, v = (torch.zeros(tokens, *shape, dtype=getattr(torch, args.dtype)) for shape in shapes)
    bounds = torch.zeros(tokens, dtype=torch.int32)
    problem = Problem(
        q, k, v, bounds, bounds, scale=1.0, softcap=args.softcap, deterministic=args.deterministic, fp8=args.fp8
    )
    if args.dropout_and_alibi:
        problem = replace(problem, dropout=0.1, seed=bounds, slopes=torch.zeros(8, tokens), diagonal=bounds)
    if args.selected:
        problem = replace(problem, indices=bounds.new_zeros(tokens, 33), block_size=4)
    backend = load_backend(args.backend)
    out, lse = backend.forward(problem)
    backend.backward(problem, out, lse, out, None)
    if args.selected and args.backend == "triton":
        select_and_gather(problem, out, lse)


def select_and_gather(problem: Problem, out: torch.Tensor, lse: torch.Tensor) -> None:
    """Run the indexer's kernels and those that gather, in the tiles that any GPU takes."""
    assert problem.indices is not None
    q, lo, queries = problem.q, problem.lo, torch.arange(len(problem.q))
    indexer.select(Panel(q, q[:, :, 0].float(), lo, lo, problem.indices, q[:, 0], 0), problem.indices)
    gather.forward(problem, queries, out, lse)
    stats = gather.query_gradient(problem, queries, out, lse, out, None, q)
    gather.add_key_gradients(problem, gather.Chunk(queries, range(1)), out, stats, problem.k.float(), problem.v.float())


def decode(args: argparse.Namespace, tokens: int) -> None:
    """Decode one query on a plain cache, then a chunk on pages with every option."""
    q, k = (torch.zeros(2, *shape, args.dim, dtype=getattr(torch, args.dtype)) for shape in ((9, 8), (16, 2)))
    index, angles = torch.zeros(2, tokens, dtype=torch.int32), torch.zeros(tokens, 8, dtype=q.dtype)
    rows = k.repeat(1, tokens, 1, 1)
    plain, paged = Cache(rows, rows, None, None, None, tokens), Cache(k, k, None, index, index, tokens)
    decoding.decode(Decoding(q[:, :1], plain, tokens, 0, 1.0, splits=2))
    decoding.append(paged, k, k, q, Rotary(angles, angles, interleaved=True, queries_advance=True))
    decoding.decode(Decoding(q, paged, tokens, 0, 1.0, args.softcap, index, index.bool(), index.float(), splits=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["hopper", "triton", "decoding"], default="hopper")
    parser.add_argument("--arch", type=int, default=90, help="compute capability, as in sm_90")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--value-dim", type=int, help="of V, if it differs")
    parser.add_argument("--softcap", type=float)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--tokens", type=int, nargs="+", default=[256], help="a kernel that they share prints once")
    parser.add_argument("--dropout-and-alibi", action="store_true", help="on the triton backend")
    parser.add_argument("--selected", action="store_true", help="attention over selected keys")
    args = parser.parse_args()

    kernels = compile_instead_of_launching(args.arch)
    for tokens in args.tokens:
        (decode if args.backend == "decoding" else attend)(args, tokens)
    for kernel in kernels.values():
        print(json.dumps(describe(kernel)))


if __name__ == "__main__":
    main()
