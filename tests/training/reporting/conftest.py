import pytest

from tests.training.runs import labelled_rows, save_model, write_rows


@pytest.fixture
def keys(tmp_path):
    rows = write_rows(tmp_path / "patients.jsonl", labelled_rows(20, 23, 31))
    model, output_dir = save_model(tmp_path / "secret-base"), tmp_path / "my run's"
    return {"model_name_or_path": model, "dataset": rows, "output_dir": output_dir, "max_length": 32, "max_steps": 2}
