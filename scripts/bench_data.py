"""Time and peak memory of `longctx data` on corpora of several sizes: Python's own source files as JSON Lines."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path


def write_corpus(path: Path, size: int) -> None:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with path.open("w", encoding="utf-8") as lines:
        for module in itertools.cycle(modules):
            lines.write(json.dumps({"text": module.read_text(encoding="utf-8")}) + "\n")
            if lines.tell() >= size:
                return


def measure(command: list[str], cache: str) -> dict[str, float]:
    started = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | {"HF_DATASETS_CACHE": cache}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("longctx data failed")
    return {"seconds": round(time.perf_counter() - started), "peak_resident_mib": round(usage.ru_maxrss / 1024)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    for megabytes in parser.parse_args().megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(corpus := Path(folder, "corpus.jsonl"), megabytes * 10**6)
            command = [sys.executable, "-m", "longctx", "data", "quickstart", "--dataset", str(corpus)]
            command += ["--max_length", "32768"]
            runs = {name: measure(command, folder) for name in ("first", "cached")}
            print(json.dumps({"megabytes": megabytes, "cores": os.cpu_count(), **runs}), flush=True)


if __name__ == "__main__":
    main()
