import pytest

from tests.training.runs import labelled_rows, save_model, write_rows


@pytest.fixture
def rows():
    return labelled_rows(60, 23, 41, 15)


@pytest.fixture
def data(tmp_path, rows):
    """Keys for a short run that moves its weights well."""
    return {"dataset": write_rows(tmp_path / "d.jsonl", rows), "learning_rate": 1e-2, "max_steps": 2}


@pytest.fixture
def llama(tmp_path):
    return save_model(tmp_path / "model")
