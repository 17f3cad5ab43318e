"""A Hub whose repository `datasets` takes from folders: one for each commit."""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

FIRST, SECOND = "1" * 40, "2" * 40


class FakeHub:
    """A repository `a/b` with two subsets and two commits."""

    def __init__(self, folder):
        self.folder, self.branches, self.is_reachable = folder, {"main": FIRST, "v1": FIRST}, True
        self._load = datasets.load_dataset_builder
        for commit, mark in ((FIRST, ""), (SECOND, "new ")):
            (folder / commit).mkdir()
            card = "---\nconfigs:\n"
            for subset in ("en", "de"):
                card += f"- config_name: {subset}\n  data_files:\n"
                for split in ("train", "test"):
                    card += f"  - {{split: {split}, path: {subset}-{split}.parquet}}\n"
                    rows = [{"body": f"{mark}{subset} {split} {number}"} for number in range(50)]
                    pq.write_table(pa.Table.from_pylist(rows), folder / commit / f"{subset}-{split}.parquet")
            (folder / commit / "README.md").write_text(card + "---\n")

    def load_dataset_builder(self, name, subset, revision="main"):
        if not self.is_reachable:
            raise ConnectionError("no network")
        commit = self.branches.get(revision, revision)
        builder = self._load(str({"a/b": self.folder}[name] / commit), subset)
        builder.hash = commit
        return builder
