"""What reading data costs: time and peak memory of `longctx data`, and the time of a long conversation."""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
import timeit
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
TEMPLATES = ("qwen2_5", "qwen3", "gptoss", "gemma4_v10")  # of those that TRL ships


def write_code(folder: Path, size: int) -> Path:
    """Write Python's own source files as JSON Lines."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with (path := folder / "code.jsonl").open("w", encoding="utf-8") as lines:
        for module in itertools.cycle(modules):
            lines.write(json.dumps({"text": module.read_text(encoding="utf-8")}) + "\n")
            if lines.tell() >= size:
                break
    return path


def write_novel(folder: Path, size: int) -> Path:
    """Write one text of random Chinese characters, with no space, in paragraphs indented by U+3000."""
    rng = np.random.default_rng(0)
    with (path := folder / "novel.txt").open("w", encoding="utf-8") as text:
        while text.tell() < size:
            sentences = ("".join(map(chr, codes)) for codes in rng.integers(0x4E00, 0x5A00, (8, 20)))
            text.write("\u3000\u3000" + "\u3002".join(sentences) + "\u3002\n")
    return path


def measure(command: list[str], cache: str) -> dict[str, float]:
    process = subprocess.Popen(command, env=os.environ | {"HF_DATASETS_CACHE": cache}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("longctx data failed")
    return {"cpu_seconds": round(usage.ru_utime + usage.ru_stime), "peak_resident_mib": round(usage.ru_maxrss / 1024)}


def bench_corpus(write: Callable[[Path, int], Path], megabytes: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        corpus = write(Path(folder), megabytes * 10**6)
        command = [sys.executable, "-m", "longctx", "data", "quickstart", "--dataset", str(corpus)]
        runs = {name: measure([*command, "--max_length", "32768"], folder) for name in ("first", "cached")}
    return {"corpus": corpus.stem, "megabytes": megabytes, **runs}


def agent_trace(turns: int) -> dict[str, Any]:
    """Return a row in which the assistant has so many turns: nine calls and an answer after each question."""
    function = {"name": "read", "description": "Reads a file.", "parameters": {"type": "object", "properties": {}}}
    messages: list[dict[str, Any]] = []
    for turn in range(turns):
        messages += [{"role": "user", "content": f"What does module {turn} do?"}] * (turn % 10 == 0)
        if turn % 10 == 9:
            messages.append({"role": "assistant", "content": "It parses the settings. " * 4})
            continue
        call = {"id": f"c{turn}", "type": "function", "function": {"name": "read", "arguments": {"path": f"{turn}.py"}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"x = {turn}\n" * 20})
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


def bench_conversation(template: str, turns: int) -> dict[str, Any]:
    """Time one row through longctx, and through `apply_chat_template`, which finds no targets. Both tokenize."""
    import trl
    from transformers import AutoTokenizer

    from longctx.config import Source
    from longctx.data.documents import Encoder
    from longctx.data.rows import Record

    tokenizer, row = AutoTokenizer.from_pretrained(TOKENIZER), agent_trace(turns)
    tokenizer.chat_template = Path(trl.__file__).with_name("chat_templates").joinpath(f"{template}.jinja").read_text()
    markup = re.findall(r"<\|\w+\|?>|<\w+\|>", tokenizer.chat_template)  # which the template's own tokenizer has
    tokenizer.add_tokens(sorted(set(markup)), special_tokens=True)
    encoder = Encoder(tokenizer, len(tokenizer), 2**30, "error")
    ways = {
        "longctx": lambda: list(encoder.encode([Record("-", "-", row)], Source(path="-"), datetime(2026, 1, 1))),
        "template": lambda: tokenizer.apply_chat_template(row["messages"], tools=row["tools"]),
    }
    seconds = {name: min(timeit.repeat(way, timer=time.process_time, number=1, repeat=2)) for name, way in ways.items()}
    return {"template": template, "turns": turns} | {f"{name}_cpu_seconds": round(s, 3) for name, s in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--code", type=int, nargs="*", default=[100], metavar="MB")
    parser.add_argument("--novel", type=int, nargs="*", default=[5, 50], metavar="MB")
    parser.add_argument("--turns", type=int, nargs="*", default=[100, 400])
    arguments = parser.parse_args()
    for write, sizes in ((write_code, arguments.code), (write_novel, arguments.novel)):
        for megabytes in sizes:
            print(json.dumps(bench_corpus(write, megabytes)), flush=True)
    for template, turns in itertools.product(TEMPLATES, arguments.turns):
        print(json.dumps(bench_conversation(template, turns)), flush=True)


if __name__ == "__main__":
    main()
