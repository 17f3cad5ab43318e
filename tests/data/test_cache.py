"""The cache gives the tokens that the files hold now, or is rebuilt."""

import os

import datasets
import pytest

from longctx.data import cache
from longctx.data.sources import files
from longctx.errors import UserError
from tests.data.loading import documents, lines, read, texts
from tests.tokenizer import character_tokenizer


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def test_it_serves_only_the_same_files_and_settings(tmp_path, monkeypatch):
    file = tmp_path / "a.txt"

    def corpus(max_length=16, template="<s> $A", added=()):
        (tokenizer := character_tokenizer(template)).add_tokens(list(added))
        return [len(document.input_ids) for document in documents(read(str(file), max_length, tokenizer=tokenizer))]

    file.write_text("old")
    assert corpus() == [5]
    file.write_text("newer")
    assert (corpus(), corpus(4), corpus(template="$A"), corpus(added=["new"])) == ([7], [4, 3], [6], [5])
    monkeypatch.setattr(files, "read_records", None)
    assert corpus() == [7]


@pytest.mark.parametrize("settled", [False, True])
def test_an_edit_that_keeps_the_size_and_the_time_is_seen(tmp_path, monkeypatch, settled):
    if settled:  # as if the file had been written long before it was read
        monkeypatch.setattr(files, "_CLOCK_STEP_NS", -1)
    (file := tmp_path / "a.txt").write_text("old")
    before = file.stat()
    assert texts(read(str(file))) == ["<s>old</s>"]
    while True:
        file.write_text("new")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        if not settled or file.stat().st_ctime_ns != before.st_ctime_ns:
            break
    assert texts(read(str(file))) == ["<s>new</s>"]


@pytest.mark.parametrize("name", ["input_ids", "labels", "index", "token_ids", "target_ids", "manifest.json"])
@pytest.mark.parametrize("damage", ["zeroed", "cut", "deleted"])
def test_a_damaged_cache_is_rebuilt(tmp_path, capsys, name, damage):
    (file := tmp_path / "a.jsonl").write_text(lines({"prompt": "abc", "completion": "def"}))
    read(str(file))
    (part,) = cache.root().glob(f"*/{name}")
    whole = part.read_bytes()
    part.unlink()
    if damage != "deleted":
        part.write_bytes(whole[:-4] if damage == "cut" else bytes(8) + whole[8:])
    assert texts(read(str(file))) == ["<s>abcdef</s>"]
    assert "again" in capsys.readouterr().err


def test_damage_during_a_run_stops_it(tmp_path):
    (file := tmp_path / "a.txt").write_text("abc")
    mix = read(str(file))
    with next(cache.root().glob("*/input_ids")).open("r+b") as tokens:
        tokens.write(bytes(8))
    with pytest.raises(UserError, match="has been damaged"):
        mix[0]
