"""Telling the user what became of their data."""

import io
import itertools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text

from longctx.data.corpus import Corpus
from longctx.data.documents import Document, Encoder, Status
from longctx.data.mix import Mix
from longctx.data.notes import PARTS, Note, Topic
from longctx.data.sources import Files, Found, Hub
from longctx_kernels.layers.cross_entropy import IGNORE

_STATUSES = {
    Status.TRUNCATED: "truncated",
    Status.TOO_LONG: "dropped as too long",
    Status.NO_TARGET: "dropped with no target",
}
_BAR = 40
_NAMED_FILES, _NAMED_KEYS = 5, 40
_SAMPLE_BRANCHES, _SAMPLE_RUNS, _SAMPLE_CHARACTERS = 3, 12, 400
_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def summary(mix: Mix, max_length: int) -> str:
    """Return each dataset's counts and all that was passed over in it, then a line on the packed rows."""
    lines = []
    for corpus, passes in zip(mix.corpora, mix.passes, strict=True):
        details = [*_provenance(corpus.found), *_passed_over(corpus)]
        if corpus.is_branched.any() and not corpus.reading.shares_prefixes:
            details.append("prefixes cannot be shared in this run, so each answer comes with its own copy")
        if corpus.rows < corpus.rows_read:
            about = "; the notes below are of all of them" * bool(corpus.notes)
            details.insert(0, f"{corpus.rows:,} of its {corpus.rows_read:,} rows, drawn at random{about}")
        lines += [_counts(corpus, passes), *(f"  {line}" for line in details)]
    full = mix.lengths.sum() / (len(mix.rows) * max_length)
    text = "\n".join([*lines, f"{len(mix.rows):,} rows of {max_length:,} tokens, {full:.1%} full"])
    return text.translate(_CONTROLS).encode(errors="backslashreplace").decode()  # names come from the user's files


def show(mix: Mix, encoder: Encoder, held_out: Mix | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack the sample's characters
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    console.print(summary(mix, mix.row_length))
    if held_out:
        console.print(f"Held out: {summary(held_out, held_out.row_length)}")
    console.print("", "Documents by length", *_histogram(mix.lengths), sep="\n")
    for corpus in mix.corpora:
        console.print(f"\nThe first {_unit(corpus)} of {corpus.source.path}, with its targets in [[ ]]")
        console.print(*_samples(corpus[int(np.flatnonzero(corpus.lengths)[0])], encoder), sep="\n")


def _unit(corpus: Corpus) -> str:
    return "pair" if corpus.reading.pairs else "document"


def _counts(corpus: Corpus, passes: float) -> str:
    targets = "in answers" if corpus.reading.pairs else "supervised"
    line = (
        f"{corpus.source.path}: {np.count_nonzero(corpus.lengths):,} {_unit(corpus)}s, "
        f"{corpus.lengths.sum():,} tokens kept, {corpus.targets.sum():,} {targets}, {corpus.dropped_tokens:,} dropped"
    )
    counts = np.bincount(corpus.statuses, minlength=len(Status))
    if statuses := [f"{counts[status]:,} {words}" for status, words in _STATUSES.items() if counts[status]]:
        line += f" ({_unit(corpus)}s: {', '.join(statuses)})"
    return line if passes == 1 else f"{line}; read {passes:.3g} times an epoch"


def _provenance(found: Found) -> Iterator[str]:
    if isinstance(found, Hub):
        yield f"revision {found.pin['commit']}"
    if not isinstance(found, Files):
        return
    root = Path(found.source.path).expanduser()

    def names(paths: Collection[Path]) -> str:
        return _some(
            (str(p.relative_to(root) if p.is_relative_to(root) else p) for p in paths), len(paths), _NAMED_FILES
        )

    if not root.is_file():
        yield f"took {len(found.formats):,} file{'s' * (len(found.formats) > 1)}: {names(found.formats)}"
    by_reason = defaultdict(list)
    for path, reason in found.skipped.items():
        by_reason[reason].append(path)
    for reason, paths in by_reason.items():
        yield f"skipped {len(paths):,} ({reason}): {names(paths)}"


def _passed_over(corpus: Corpus) -> Iterator[str]:
    def on(topic: Topic) -> dict[str, int]:
        return {note.name: count for note, count in corpus.notes.items() if note.topic == topic}

    for topic, title in ((Topic.UNUSED_COLUMN, "columns not used"), (Topic.UNUSED_KEY, "message keys not used")):
        if counts := on(topic):
            listed = (f"{name[:60] or '(unnamed)'} ({count:,})" for name, count in counts.items())
            yield f"{title}: {_some(listed, len(counts), _NAMED_KEYS)}"
    for part, count in on(Topic.LEFT_OUT).items():
        total = count + corpus.notes[Note(Topic.RENDERED, part)]
        first = corpus.first_origins[Note(Topic.LEFT_OUT, part)]
        yield f"the chat template leaves out {PARTS[part]}: {count:,} of {total:,}, first in {first}"
    for phrase, count in on(Topic.REMARK).items():
        yield f"{phrase}: {count:,}, first in {corpus.first_origins[Note(Topic.REMARK, phrase)]}"


def _some(names: Iterable[str], count: int, most: int) -> str:
    return ", ".join(itertools.islice(names, most)) + (f" and {count - most:,} more" if count > most else "")


def _histogram(lengths: np.ndarray) -> list[str]:
    counts = np.bincount(np.ceil(np.log2(lengths[lengths > 0])).astype(int))
    return [
        f"  up to {2**power:>9,} {count:>11,} {'#' * -(-count * _BAR // counts.max())}".rstrip()
        for power, count in itertools.dropwhile(lambda item: not item[1], enumerate(counts))
    ]


def _samples(document: Document, encoder: Encoder) -> Iterator[Text]:
    """Yield the trunk and the first branches, each after a line that says where it forks."""
    ids, labels, branches = document
    edges = [0, *branches[:, 0], len(ids)]
    for number, (start, end) in enumerate(itertools.pairwise(edges[: _SAMPLE_BRANCHES + 2])):
        if number:
            what = "The rejected answer" if encoder.reading.pairs else f"Branch {number} of {len(branches):,}"
            yield Text(f"{what}, after the first {branches[number - 1, 1]:,} tokens:")
        yield _sample(Document(ids[start:end], None if labels is None else labels[start:end]), encoder)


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
