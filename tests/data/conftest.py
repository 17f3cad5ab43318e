import pytest

from longctx.config import Source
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
