import datasets
import pytest

from longctx.config import Source
from tests.data.fake_hub import FakeHub
from tests.data.loading import read


@pytest.fixture
def load(tmp_path):
    """Writes files into a new folder, and reads that as a dataset."""

    def load(files, *args, source=None, **keys):
        folder = tmp_path / f"data [{len(list(tmp_path.iterdir()))}]"
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read(Source(path=str(folder), **source or {}), *args, **keys)

    return load


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets, "load_dataset_builder", (hub := FakeHub(tmp_path)).load_dataset_builder)
    return hub
