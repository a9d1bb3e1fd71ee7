"""A manifest that is read by columns gives the rows that the same records give one by one."""

import json
import random

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
from listing import dataset_of

from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import Block, ManifestOptions

ODD_PATHS = [
    None,
    "",
    " a.mp4",
    "a.mp4\u00a0",
    "\u2003a.mp4",
    "é.MP4",
    "a\0.mp4",
    "Total",
    "a\uffff.mp4",
    "a.mp4?x=1",
]
ODD_TIMES = [None, float("nan"), float("inf"), -1.0, -0.0, -2.0, 0.0, 1e-7, 1e22]


def table_of(seed):
    rng = random.Random(seed)

    def column(usual, odd, kind=None):
        return pyarrow.array(
            [rng.choice(odd) if rng.random() < 0.01 else usual(row) for row in range(300)], kind
        )

    labels = [
        column(lambda row: rng.choice(["cat", "dog"]), [None, "", " cat ", "eel"]).dictionary_encode(),
        column(lambda row: rng.randrange(5), [None, -1]),
        column(lambda row: rng.random(), [None, float("nan")]),
    ]
    columns = {
        "path": column(lambda row: f"d/{row}.mp4", ODD_PATHS),
        "label": labels[seed % 3],
        "split": column(lambda row: rng.choice(["train", "val"]), [None, "", "validation"]),
        "note": column(lambda row: f"note {row}", [None]),
    }
    if seed % 4:
        columns["start"] = column(lambda row: (row < 200) * rng.random(), ODD_TIMES, pyarrow.float32())
    if seed % 4 > 1:
        columns["end"] = column(lambda row: 2 if row < 250 else None, [None, -1, 0])
    return pyarrow.table(columns)


def described(dataset):
    rows = dataset._packed_rows
    found = []
    for row in range(len(rows)):
        failure = rows.failure(row)
        source = rows.source(row) if failure is None else (failure.reason, failure.message)
        found.append((source, rows.segment(row), dict(rows.values(row))))
    return found, rows.labels.tolist(), rows.class_ids, rows.skipped, rows.blanks, rows.digest()


@pytest.mark.parametrize("seed", range(12))
def test_rows_are_those_of_the_same_table_in_memory(tmp_path, seed):
    table = table_of(seed)
    path = tmp_path / "m.parquet"
    pyarrow.parquet.write_table(table, path, row_group_size=130)
    options = {"split": ("all", "val")[seed % 2], "columns": [[], ["Note", "split"]][seed % 5 > 1]}
    by_blocks = dataset_of(path, **options)
    by_rows = dataset_of(table, root=tmp_path, **options)
    assert described(by_blocks) == described(by_rows)
    assert by_blocks.column("note") == by_rows.column("note")
    listed = Manifest(path, ManifestOptions(split="all")).rows_and_blocks()
    assert sum(len(one.paths) for one in listed if isinstance(one, Block)) > 150


@pytest.mark.parametrize("seed", range(7))
def test_a_csv_files_rows_are_those_read_one_by_one(tmp_path, monkeypatch, seed):
    path = tmp_path / "m.csv"
    pyarrow.csv.write_csv(table_of(seed), path)
    lines = path.read_bytes().splitlines()
    odd = [lines[0], b"", b"Total,3", lines[9].replace(b"d/", b"# d/"), lines[9] + b",x", lines[9][:-1]]
    for number, line in enumerate(odd):
        lines.insert(250 + 8 * number, line)
    lines[30] = lines[30].replace(b"d/", (b"\xff/", b"# ")[seed % 2])
    path.write_bytes(b"\n".join(lines))
    options = {"split": ("all", "val")[seed % 2], "columns": [[], ["Note", "split"]][seed % 5 > 1]}
    assert any(isinstance(one, Block) for one in Manifest(path, ManifestOptions()).rows_and_blocks())
    by_blocks = described(dataset_of(path, **options))
    monkeypatch.setattr(Manifest, "rows_and_blocks", Manifest.__iter__)
    assert by_blocks == described(dataset_of(path, **options))


def test_blocks_take_their_files_folder_split_and_classes(tmp_path):
    for split, names in (("train", ["cat", "dog"]), ("val", ["dog", "cat"])):
        features = {"info": {"features": {"label": {"names": names}}}}
        table = pyarrow.table({"path": ["a.mp4"] * 60, "label": [0, 1, -1] * 20})
        (tmp_path / f"split={split}").mkdir()
        pyarrow.parquet.write_table(
            table.replace_schema_metadata({"huggingface": json.dumps(features)}),
            tmp_path / f"split={split}" / "0.parquet",
        )
    dataset = dataset_of(tmp_path, split="val", columns=["split"])
    assert dataset.labels.tolist() == [1, 0, -1] * 20
    assert dataset.column("split") == ["val"] * 60
    assert {dataset._packed_rows.source(row) for row in range(60)} == {str(tmp_path / "split=val" / "a.mp4")}


def test_a_split_column_is_found_in_any_spelling(tmp_path):
    table = pyarrow.table({"path": [f"{row}.mp4" for row in range(40)], "Split ": ["train", "test"] * 20})
    pyarrow.parquet.write_table(table, tmp_path / "m.parquet")
    for source in (table, tmp_path / "m.parquet"):
        assert len(dataset_of(source, split="train")) == 20
        with pytest.raises(ValueError, match="holds the splits"):
            dataset_of(source)
