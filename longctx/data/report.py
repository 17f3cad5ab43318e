"""Telling the user what became of their data."""

import io
import itertools
import sys

import numpy as np
from rich.console import Console
from rich.text import Text

from longctx.data.corpus import Corpus
from longctx.data.documents import Document, Encoder, Fate
from longctx.data.mix import Mix
from longctx_kernels.layers.cross_entropy import IGNORE

_FATES = {Fate.TRUNCATED: "truncated", Fate.TOO_LONG: "dropped as too long", Fate.NO_TARGET: "dropped with no target"}
_BAR = 40
_SAMPLE_RUNS, _SAMPLE_CHARACTERS = 12, 400
_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def summary(mix: Mix, max_length: int) -> str:
    lines = [_corpus_line(corpus, passes) for corpus, passes in zip(mix.corpora, mix.passes, strict=True)]
    full = mix.lengths.sum() / (len(mix.rows) * max_length)
    return "\n".join([*lines, f"{len(mix.rows):,} rows of {max_length:,} tokens, {full:.1%} full"])


def show(mix: Mix, encoder: Encoder) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack the sample's characters
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    console.print(summary(mix, encoder.max_length), "", "Documents by length", *_histogram(mix.lengths), sep="\n")
    for corpus in mix.corpora:
        console.print(f"\nThe first document of {corpus.source.path}, with its targets in [[ ]]")
        console.print(_sample(corpus[int(np.flatnonzero(corpus.lengths)[0])], encoder))


def _corpus_line(corpus: Corpus, passes: float) -> str:
    line = (
        f"{corpus.source.path}: {np.count_nonzero(corpus.lengths):,} documents, {corpus.lengths.sum():,} tokens kept, "
        f"{corpus.targets.sum():,} supervised, {corpus.dropped_tokens:,} dropped"
    )
    counts = np.bincount(corpus.fates, minlength=len(Fate))
    if fates := [f"{counts[fate]:,} {words}" for fate, words in _FATES.items() if counts[fate]]:
        line += f" (documents: {', '.join(fates)})"
    return line if passes == 1 else f"{line}; read {passes:.3g} times an epoch"


def _histogram(lengths: np.ndarray) -> list[str]:
    counts = np.bincount(np.ceil(np.log2(lengths[lengths > 0])).astype(int))
    return [
        f"  up to {2**power:>9,} {count:>11,} {'#' * -(-count * _BAR // counts.max())}".rstrip()
        for power, count in itertools.dropwhile(lambda item: not item[1], enumerate(counts))
    ]


def _sample(document: Document, encoder: Encoder) -> Text:
    is_target = np.ones(len(document.input_ids), bool) if document.labels is None else document.labels != IGNORE
    is_target[0] = False
    runs = np.split(np.arange(len(is_target)), np.flatnonzero(np.diff(is_target)) + 1)
    sample = Text()
    for run in runs[:_SAMPLE_RUNS]:
        ids = document.input_ids[run].tolist()
        text = "".join(f" {token}" for token in ids) if encoder.tokenizer is None else encoder.tokenizer.decode(ids)
        if len(text) > _SAMPLE_CHARACTERS:
            text = f"{text[: _SAMPLE_CHARACTERS // 2]} ... {text[-_SAMPLE_CHARACTERS // 2 :]}"
        text = text.translate(_CONTROLS)  # an escape in the data must not reach the terminal
        sample.append(*((f"[[{text}]]", "bold green") if is_target[run[0]] else (text, "dim")))
    return sample + " ..." if runs[_SAMPLE_RUNS:] else sample
