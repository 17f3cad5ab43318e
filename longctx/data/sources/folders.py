"""Which of the files in a folder, or among a pattern's matches, are data. Each of the others gets a reason."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import datasets

from longctx import ownership
from longctx.config import Source
from longctx.data.rows import RowReader
from longctx.data.sources.formats import read_records, row_format, suffix_of
from longctx.errors import UserError

Skipped = dict[Path, str]
PROSE = {".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".raw", ".tokens"}

_TOOLS = {"__pycache__", "__MACOSX", "node_modules", "Thumbs.db", "desktop.ini"}
_RUN_OUTPUT = re.compile(
    rf"{ownership.METRICS}|{ownership.RECIPE}|UNFINISHED|tensorboard|wandb"
    r"|((damaged|superseded|new)-)?(checkpoint-\d+|final|adapter)(-[0-9a-f]{4})?"
)
_RUN_EVALUATION = re.compile(r"step-\d+|final|base")
_LOG = re.compile(r"nohup\.out|slurm-\d.*\.(out|err)|.*\.log")
_BACKUP = re.compile(
    r".*(~|\.(bak\d*|backup|bk|orig|old|rej|save|sw[nop]|te?mp|part|partial|crdownload))|#.*#|~\$.*|.*\.(bak|orig)\..*"
    r"|backups?",
    re.IGNORECASE,
)
_COPY = re.compile(
    r"^Copy of |( - |[ ._-])(copy|backup|bak|old|orig)( ?\(?\d+\)?)?(?=\.|$)| \((\d+|copy)\)(?=\.|$)", re.IGNORECASE
)
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|notes|todo|changelog|citation|requirements(-\w+)?)(\.(md|rst|txt))?"
    r"|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
_BESIDE_SAVED_DATA = re.compile(r"state\.json|cache-\w+\.arrow")  # `map` leaves its results there
_BINARY = {
    ".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".ico", ".tif", ".tiff", ".mp3", ".wav", ".flac", ".mp4",
    ".ttf", ".otf", ".woff", ".woff2", ".pyc", ".so", ".o", ".a", ".dll", ".exe", ".class", ".jar", ".safetensors",
}  # fmt: skip
_SCRIPTS = {".py", ".sh", ".bash", ".sbatch", ".ipynb", ".js", ".r", ".yaml", ".yml", ".toml", ".md"}
_PROJECT_FILE = re.compile(r"(package(-lock)?|composer|[jt]sconfig(\.\w+)?)\.json")
_LOCALE = re.compile(r"[a-z]{2}([-_][A-Za-z]{2,4})?")
_RECIPE_KEY = re.compile(rb"^(model_name_or_path|dataset):", re.MULTILINE)
_MANY_DOCUMENTS = 10  # times the files of rows


def files_in(folder: Path, skipped: Skipped, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files under a folder in order, without hidden ones, backups and what programs have left there."""
    above |= {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if reason := "a link to a folder above" if path.resolve() in above else _why_not_data(path):
            skipped[path] = reason
        elif path.is_dir():
            yield from files_in(path, skipped, above)
        else:
            yield path


def files_among(matches: Iterable[Path], root: Path, skipped: Skipped) -> list[Path]:
    """Return the same of a pattern's matches under `root`. A pattern that finds nothing else means what it finds."""
    why_not = functools.cache(_why_not_data)
    matches = list(matches)
    files: list[Path] = []
    for match in matches:
        steps = [*itertools.takewhile(lambda path: path != root, [match, *match.parents])][::-1]
        if (path := next((path for path in steps if why_not(path) not in (None, "hidden")), None)) is not None:
            skipped[path] = str(why_not(path))
        else:
            files += files_in(match, skipped) if match.is_dir() else [match]
    if not files:
        files = [match for match in matches if match.is_file() and not _is_a_runs_output(match)]
        for path in [path for path in skipped if any(file.is_relative_to(path) for file in files)]:
            del skipped[path]
    return list(dict.fromkeys(files))


def data_among(files: list[Path], source: Source, skipped: Skipped) -> list[Path]:
    """Return a folder's files of rows, with any prose beside them, or else its documents."""
    reasons = {file: reason for file in files if (reason := _why_not_a_document(file))}
    if all(file in reasons or _is_about_the_data(file) for file in files):  # then logs are what it is there for
        reasons = {file: reason for file, reason in reasons.items() if file.suffix != ".log"}
    if source.format != "text":
        reasons |= _not_belonging([file for file in files if file not in reasons], source)
    skipped.update(reasons)
    return [file for file in files if file not in reasons]


def _not_belonging(files: list[Path], source: Source) -> Skipped:
    """Decide whether a folder is one of rows or of documents, and return the files that are of the other sort."""
    about = {file: "about the data" for file in files if _is_about_the_data(file)}
    tables = [file for file in files if file not in about and row_format(file)]
    documents = [file for file in files if file not in about and not row_format(file)]
    if source.format:  # then only a name that says something else keeps a file out
        return about | {file: "not a file of rows" for file in documents if suffix_of(file) in _SCRIPTS}
    if not tables:
        return {}
    code = [file for file in documents if suffix_of(file) not in PROSE]
    reader, is_a_stray = RowReader(source), len(code) > len(tables)
    in_doubt = (file for file in tables if documents or row_format(file) == "json")
    contents = {
        file: _contents(file, reader, is_a_stray or bool(code and _LOCALE.fullmatch(file.stem))) for file in in_doubt
    }
    settings = {file: "JSON that holds no rows" for file in tables if contents.get(file) == "settings"}
    tables = [file for file in tables if file not in settings]
    if not tables and not documents:
        return about  # reading them will say which columns they lack
    if not tables or (_outweigh(documents, tables) and all(contents[file] != "rows" for file in tables)):
        return settings | dict.fromkeys(tables, "a table among documents")
    if _outweigh(code, tables):
        raise UserError(
            f"{source.path} holds rows, as in {tables[0].name}, and far more code; name the files of rows, "
            "or give the dataset `format: text` to read each file as a document"
        )
    return about | settings | dict.fromkeys(code, "not a file of rows")


def _outweigh(files: list[Path], tables: list[Path]) -> bool:
    sizes = [sum(file.stat().st_size for file in some) for some in (files, tables)]
    return len(files) >= _MANY_DOCUMENTS * len(tables) and sizes[0] > sizes[1]


def _contents(file: Path, reader: RowReader, is_a_programs: bool) -> Literal["rows", "settings", "unknown"]:
    """Return whether a file holds rows of a known kind, or one JSON object that is no row.

    `is_a_programs` says that it lies among source code, where an object may only happen to have a key such as `text`.
    """
    if _PROJECT_FILE.fullmatch(file.name):
        return "settings"
    with contextlib.suppress(UserError, OSError), file.open("rb") as raw:
        is_object = row_format(file) == "json" and raw.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
        raw.seek(0)
        first = [record.fields for record in itertools.islice(read_records(file, raw, row_format(file), reader), 2)]
        kind = reader.kind_of(first[0]) if first else None
        if not is_object or len(first) > 1:
            return "rows" if kind else "unknown"
        if any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in first[0].values()):
            return "rows" if kind else "unknown"  # a conversation, or rows in a wrapper
        return "rows" if kind and not is_a_programs else "settings"
    return "unknown"


def _why_not_data(path: Path) -> str | None:
    name = path.name
    if name.startswith("."):
        return "hidden"
    if _is_a_runs_output(path):
        return "a run's output"
    if _BACKUP.fullmatch(name) or (
        (original := _COPY.sub("", name)) not in (name, "") and (path.parent / original).exists()
    ):
        return "a backup or an editor's file"
    if name in _TOOLS or (path.is_dir() and _is_a_tools_folder(path)):
        return "a program's own"
    return None


def _is_a_runs_output(path: Path) -> bool:
    if path.parent.name == "eval" and _RUN_EVALUATION.fullmatch(path.name):
        folder = path.parent.parent
    elif _RUN_OUTPUT.fullmatch(path.name):
        folder = path.parent
    else:
        return False
    return (
        any((folder / name).exists() for name in (ownership.RECIPE, "UNFINISHED")) or (path / ownership.RECORD).exists()
    )


def _is_a_tools_folder(folder: Path) -> bool:
    """Return whether a folder is a virtual environment, a model, or a cache of datasets."""
    is_model = (folder / "config.json").exists() and any(
        any(folder.glob(pattern)) for pattern in ("*.safetensors", "pytorch_model*.bin", "tokenizer.json")
    )
    is_cache = folder.resolve() == Path(datasets.config.HF_DATASETS_CACHE).resolve()
    return is_model or is_cache or (folder / "pyvenv.cfg").exists() or (folder / "CACHEDIR.TAG").exists()


def _why_not_a_document(file: Path) -> str | None:
    if suffix_of(file) in _BINARY:
        return "not text"
    if _LOG.fullmatch(file.name):  # it may be this very run's, and grow
        return "a log"
    if file.suffix in (".yaml", ".yml") and file.stat().st_size < 2**16 and _RECIPE_KEY.search(file.read_bytes()):
        return "a recipe"
    return None


def _is_about_the_data(file: Path) -> bool:
    saved_to_disk = _BESIDE_SAVED_DATA.fullmatch(file.name) and file.with_name("dataset_info.json").exists()
    return bool(saved_to_disk or _ABOUT_THE_DATA.fullmatch(file.name))
