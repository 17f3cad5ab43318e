"""Bytes moved and time taken by attention's forward as N grows, by Nsight Compute. Needs a GPU and `ncu`.

Standard attention, which writes the scores to memory, runs beside longctx. Neither has a mask, so they do the same
arithmetic. Prints JSON lines, for plot_roofline.py.
"""

import argparse
import collections
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from longctx_kernels import Spans, attention

HEADS, DIM = 8, 128
CASES = [("standard", 2**n) for n in range(10, 15)] + [("longctx", 2**n) for n in range(10, 18)]
METRICS = {
    "gpu__time_duration.sum": "nanoseconds",
    "dram__bytes.sum": "memory_bytes",
    "l1tex__m_xbar2l1tex_read_bytes.sum": "chip_bytes",  # between L2 and the multiprocessors, in
    "l1tex__m_l1tex2xbar_write_bytes.sum": "chip_bytes",  # and out
}


def standard(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return attention with the scores in memory. It leaves out the scale, which would cost it another pass."""
    q, k, v = (t.transpose(0, 1) for t in (q, k, v))
    return (q @ k.mT).softmax(2) @ v


def run_cases() -> None:
    for name, tokens in CASES:
        q, k, v = torch.randn(3, tokens, HEADS, DIM, device="cuda", dtype=torch.bfloat16)
        spans = Spans.full([tokens], device="cuda")
        with torch.cuda.nvtx.range("measured"), torch.cuda.nvtx.range(f"case_{name}_{tokens}_"):
            standard(q, k, v) if name == "standard" else attention(q, k, v, spans)
        torch.cuda.synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().profiled:
        run_cases()
        return
    with tempfile.NamedTemporaryFile() as log:
        options = ["--nvtx", "--nvtx-include", "measured/", "--metrics", ",".join(METRICS), "--clock-control", "none"]
        report = ["--csv", "--print-units", "base", "--log-file", log.name]
        subprocess.run(["ncu", *options, *report, sys.executable, __file__, "--profiled"], check=True)
        kernels = list(csv.DictReader(line for line in Path(log.name).read_text().splitlines() if line[:1] == '"'))
    for name, tokens in CASES:
        totals: collections.Counter[str] = collections.Counter()
        for row in kernels:
            if any(f"case_{name}_{tokens}_" in cell for cell in row.values()):
                totals[METRICS[row["Metric Name"]]] += round(float(row["Metric Value"].replace(",", "")))
        print(json.dumps({"attention": name, "tokens": tokens, "heads": HEADS, "dim": DIM, **totals}))


if __name__ == "__main__":
    main()
