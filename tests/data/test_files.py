"""Every format, as users really save it, gives the same documents."""

import gzip
import io
import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from longctx.config import Source
from longctx.data.report import summary
from longctx.data.sources import formats
from longctx.errors import UserError
from tests.data.loading import ids, lines, read, texts
from tests.data.published import tokenizer_for

ROWS = [{"text": "a\nb", "id": 1}, {"text": 'c,"d"', "id": 2}]
TEXTS = ["<s>a\nb</s>", '<s>c,"d"</s>']


def table(write, rows=ROWS):
    write(pa.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "a\r\nb", "b.TXT": '\ufeffc,"d"'},
        {"a.txt.gz": gzip.compress(b"a\nb"), "b.md": 'c,"d"'},
        {"a.jsonl": lines(*ROWS), "README.md": "about", "LICENSE": "terms"},
        {"a.jsonl.txt": lines(*ROWS).strip()},
        {"A.JSONL": "".join("\ufeff" + lines(row).replace("}\n", "}\r\n\r\n") for row in ROWS)},
        {"a.jsonl.GZ": b"".join(gzip.compress(lines(row).encode()) for row in ROWS)},
        {"a.jsonl.zst": pa.compress(lines(*ROWS).encode(), "zstd", asbytes=True)},
        {"a.json": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n")},
        {"a.json.gz": gzip.compress(lines(*ROWS).encode())},
        {"a.csv": 'id,text\n1,"a\nb"\n2,"c,""d"""\n'},
        {"A.CSV": '\ufeffsep=;\r\n\r\n Text ;id\r\n"a\r\nb";1;\r\n;\r\n\r\n"c,""d""";2'},
        {"title.csv": 'My export,\nMarch, 2026\n\nid;text;note\n1;"a\nb";\nid;text;note\n2;"c,""d""";\n'},
        {"one column.csv": 'My export\ntext\n"a\nb"\n"c,""d"""\n'},
        {"spaced.csv": 'id, text\n1, "a\nb"\n2, "c,""d"""\n'},
        {"array.jsonl": json.dumps(ROWS, indent=2)},
        {"a.tsv": 'text\n"a\nb"\n"c,""d"""\n'},
        {"a.parquet": table(pq.write_table)},
        {"a.arrow": table(pyarrow.feather.write_feather)},
    ],
    ids=lambda files: next(iter(files)),
)
def test_as_users_save_it(load, files):
    assert texts(load(files)) == TEXTS


def test_a_format_overrides_the_name(load):
    assert texts(load({"part-0": lines(*ROWS)}, source={"format": "jsonl"})) == TEXTS
    assert texts(load({"a.json": "[1]", "README": "b"}, source={"format": "text"})) == ["<s>b</s>", "<s>[1]</s>"]


def test_lists_in_csv_are_json(load):
    assert ids(load({"a.csv": 'input_ids,labels\n"[5, 6]",\n'})) == [[5, 6]]


@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_json_is_read_alike_wherever_its_chunks_end(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(formats, "_JSON_CHUNK", chunk)
    rng = np.random.default_rng(chunk)
    rows = [{"text": 'é"\\😀]' * int(count), "x": [None, True, -1.5e-3]} for count in rng.integers(0, 30, 40)]
    raw = io.BytesIO(("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n").encode())
    records = list(formats.read_records(tmp_path / "a.json", raw, "json", None))
    assert [record.fields for record in records] == rows
    assert [record.origin.split()[-1] for record in records] == [str(line) for line in range(2, 42)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "é".encode("latin-1")}, "a.txt, line 1: not UTF-8"),
        ({"a.jsonl": '{"text": "a"}\n{"text": "é"}'.encode("latin-1")}, "a.jsonl, line 2: not UTF-8"),
        ({"a.json": '[\n{"text": "é"}]'.encode("latin-1")}, "a.json, line 2: not UTF-8"),
        ({"a.csv": "text\na\né".encode("latin-1")}, "a.csv, line 3: not UTF-8"),
        ({"train.txt": "a", "valid.txt": "b"}, "several splits"),
        ({"a.txt": "text".encode("utf-16-le")}, "UTF-16"),
        ({"a.txt": lines(*ROWS)}, "looks like JSON Lines"),
        ({"a.XLSX": "a"}, "xlsx files are not read"),
        ({"a.json": '[\n{"text": "a"},\n{"text": b}]'}, "a.json, line 3: not valid JSON"),
        ({"a.json": '[\n{"text": "a"},\n'}, "a.json, line 3: not valid JSON"),
        ({"a.jsonl": '{"text": "a", "x": ' + "[" * 20000 + "]" * 20000 + "}"}, "line 1: the row is nested too deeply"),
        (
            {"a.json": '[\n{"text": ' + '{"x":' * 20000 + "1" + "}" * 20001 + "]"},
            "line 2: the row is nested too deeply",
        ),
        ({"a.jsonl": '{"text": ' + "9" * 5000 + "}"}, "line 1: the row holds a number with too many digits"),
        ({"a.json": '{"input_ids": [' + "9" * 5000 + "]}"}, "line 1: the row holds a number with too many digits"),
        ({"a.csv": "input_ids\n[" + "9" * 5000 + "]"}, "line 2: input_ids holds a number with too many digits"),
        ({"a.csv": "input_ids\n" + "[" * 20000}, "line 2: the row is nested too deeply"),
        ({"a.csv": "text,text\na,b"}, "two columns are named 'text'"),
        ({"a.csv": "id,kind\n1,text\n2,b"}, "this has 'id', 'kind'"),
        ({"a.csv": 'text\n"a\nb"\nc,d'}, "a.csv, line 4: 2 cells under 1"),
        ({"a.csv": 'text\na\n"b\nc'}, "a.csv, line 3: not valid CSV"),
        ({"a.parquet": table(pq.write_table, [{"input_ids": [5]}, {"input_ids": [None]}])}, "a.parquet, row 2"),
        ({"a.parquet": table(pq.write_table)[:-9]}, "cannot read .*a.parquet"),
        ({"a.jsonl.gz": gzip.compress(lines(*ROWS).encode())[:-12]}, "cannot read .*a.jsonl.gz"),
        ({"a.jsonl": "\n", "b.csv": "text\n", "c.json": "[]"}, "empty"),
        ({"a.jsonl": lines({"input_ids": [1]})}, "no document"),
        ({".hidden": "a"}, "holds no files"),
        ({"train.jsonl": lines(*ROWS), "test.jsonl": lines(*ROWS)}, "several splits, such as test.jsonl"),
    ],
)
def test_unusable_data(load, files, message):
    with pytest.raises(UserError, match=message):
        load(files)


def test_a_split_of_a_dataset_saved_to_disk(tmp_path):
    splits = {"train": ROWS, "test": [{"text": "held out", "id": 3}]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
        tmp_path
    )
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "mapped"})
    assert texts(read(Source(path=str(tmp_path), split="train"))) == texts(read(str(tmp_path / "train"))) == TEXTS


def test_a_word_in_a_title_or_in_another_folders_name_is_no_split(load):
    books = {"train/acid_test.txt": "a", "test/night_train.txt": "b"}
    tables = {"train_test/x-train.csv": "text\na", "train_test/x-test.csv": "text\nb"}
    for files in (books, tables):
        assert [texts(load(files, source={"split": split})) for split in ("train", "test")] == [
            ["<s>a</s>"],
            ["<s>b</s>"],
        ]
    assert len(texts(load({"acid_test.txt": "a", "night_train.txt": "b", "license.csv": "text\nc"}))) == 3


def test_overlapping_patterns_give_a_file_once(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
    assert texts(read([str(tmp_path / "a.txt"), str(tmp_path / "*.txt")])) == ["<s>a</s>", "<s>b</s>"]


def test_a_title_above_the_header_is_counted(load):
    mix = load({"a.csv": "Questions, and their answers\nprompt,completion\nq,a\n"})
    assert texts(mix) == ["<s>qa</s>"]
    assert "lines above a CSV's header, which are skipped: 1" in summary(mix, 16)


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this version of datasets has no Json feature")
@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("saved", ["a.parquet", "arrow"])
def test_the_json_feature_gives_what_json_lines_give(load, tmp_path, declared, saved):
    def row(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": arguments}}}
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        return {"messages": messages, "tools": [tool]}

    rows = [row({"x": None, "y": [1, "a"]}), row({"z": 0.5})]
    features = datasets.Features(messages=datasets.List(datasets.Json()), tools=datasets.Json())
    data = datasets.Dataset.from_list(rows, **{"features": features} if declared else {"on_mixed_types": "use_json"})
    (data.save_to_disk if saved == "arrow" else data.to_parquet)(tmp_path / saved)
    got = ids(read(str(tmp_path / saved), 2000, tokenizer=tokenizer_for("qwen2_5")))
    assert got == ids(load({"a.jsonl": lines(*rows)}, 2000, tokenizer=tokenizer_for("qwen2_5")))


def test_a_notebook_is_its_cells_without_their_images(load):
    image = "iVBORw0KGgo" * 50
    plot = {"data": {"image/png": image, "text/plain": ["<Figure>"]}}
    cells = [
        {"cell_type": "markdown", "source": ["# A\n", f"![](data:image/png;base64,{image})"]},
        {"cell_type": "code", "source": "print(1)", "outputs": [{"text": ["1\n"]}, plot]},
    ]
    for source in ({}, {"format": "text"}):
        mix = load({"a.ipynb": json.dumps({"cells": cells})}, 99, source=source)
        assert texts(mix) == ["<s># A\n![]()\n\nprint(1)\n\n1</s>"]
        assert "images in notebooks, which are left out: 2" in summary(mix, 99)
