"""A saved manifest gives the rows that were saved, and lists no shard."""

import json
import shutil

import pandas
import pyarrow.parquet
import pytest
from listing import dataset_of, served, tar_bytes

import sureframe

from servers import Server
from truth import write


def shard(numbers):
    members = []
    for number in numbers:
        notes = {"caption": f"clip {number}", f"only_{number % 2}": [number], "mixed": number % 2 or "none"}
        if number != 3:
            members.append((f"{number}.mp4", b"video %d" % number))
        members.append((f"{number}.cls", (b"cat", b"dog", b"eel")[number % 3]))
        members.append((f"{number}.json", json.dumps(notes).encode()))
        members.append((f"{number}.npy", b"array %d" % number))
    return tar_bytes(members)


def test_no_shard_is_asked_until_a_row_is_read(tmp_path):
    columns = ["json", "json.caption", "json.mixed", "npy"]
    with Server() as server:
        urls = [server.add(f"{first}.tar", shard(range(first, first + 20))) for first in (0, 20)]
        listed = dataset_of([*urls, urls[0].replace("0.tar", "lost.tar")], columns=columns)
        listed.save(tmp_path / "all.parquet")
        server.requests = 0
        saved = dataset_of(tmp_path / "all.parquet", columns=columns, index_cache=False)
        assert server.requests == 0
        rows = served(saved)
        assert rows == served(listed)
        assert rows[5][:2] == (b"video 5", 2)
        assert rows[5][3:] == ("clip 5", 1, b"array 5")
        assert (rows[3], rows[40]) == ("missing", "missing")
        assert "lost.tar" in saved._packed_rows.failure(40).message
        assert saved._packed_rows.digest() == listed._packed_rows.digest()
        assert saved.column("__key__")[:3] == ["0", "1", "2"]

        server.add("0.tar", shard(range(1, 21)))
        assert set(served(saved)[:20]) == {"missing"}


def test_a_subset_keeps_its_order_and_classes_and_moves_with_its_shards(tmp_path):
    write(tmp_path / "old" / "s.tar", shard(range(40)))
    chosen = list(range(38, 0, -3)) * 2
    dataset_of(tmp_path / "old").select(chosen).save(tmp_path / "old" / "eels.parquet")
    shutil.move(tmp_path / "old", tmp_path / "new")
    expected = [(b"video %d" % number, 2) for number in chosen]
    saved = dataset_of(tmp_path / "new" / "eels.parquet")
    assert saved.classes == ["cat", "dog", "eel"]
    assert served(saved) == expected

    saved.save(tmp_path / "again.parquet")
    assert served(dataset_of(tmp_path / "again.parquet")) == expected
    assert "original_path" not in pandas.read_parquet(tmp_path / "again.parquet")
    with Server() as server:
        server.add("s.tar", shard(range(40)))
        url = server.add("eels.parquet", (tmp_path / "new" / "eels.parquet").read_bytes())
        assert served(dataset_of(url)) == expected


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("m.txt", b"a.mp4 7 1.5 2\nb.mp4 3 0 0\n", {}),
        (
            "m.csv",
            b"file,label,start_ms,kind\na.mp4,x,500,0.25\nb.mp4,y,,2\n",
            {"label": "kind", "start": "start_ms"},
        ),
        (
            "m.csv",
            b"x,y,s,label\na.mp4,b.mp4,1,cat\nb.mp4,,2,dog\n",
            {"path": {"1": "x", "2": "y"}, "start": "s"},
        ),
        ("m.parquet", pandas.DataFrame({"video": [b"one", b"two"], "label": [4, 5]}).to_parquet(), {}),
    ],
    ids=["dali", "other columns", "several videos", "videos in a table"],
)
def test_each_row_keeps_its_videos_spans_and_label(tmp_path, name, content, options):
    def described(dataset):
        rows = dataset._packed_rows
        return [
            (rows.failure(row) is not None or (rows.sources(row), rows.segment(row)), rows.labels[row])
            for row in range(len(rows))
        ]

    listed = dataset_of(write(tmp_path / "in" / name, content), **options)
    listed.save(tmp_path / "saved.parquet")
    saved = dataset_of(tmp_path / "saved.parquet")
    assert described(saved) == described(listed)
    if "label" in options:
        assert saved.column("original_label") == ["x", "y"]


def test_what_cannot_be_saved_is_refused_and_nothing_is_written(tmp_path):
    path = tmp_path / "saved.parquet"
    with pytest.raises(ValueError, match="in memory"):
        dataset_of([b"video"]).save(path)
    with pytest.raises(ValueError, match="holds a credential") as error:
        dataset_of(["http://127.0.0.1:1/a.mp4?X-Amz-Signature=secret"]).save(path)
    assert "secret" not in str(error.value)
    with pytest.raises(ValueError, match=r"ends in \.parquet"):
        dataset_of(["a.mp4"]).save(tmp_path / "saved.csv")
    assert not list(tmp_path.iterdir())

    dataset_of(["a.mp4"]).save(path)
    with pytest.raises(ValueError, match="reads that file"):
        dataset_of(path).save(path)
    table = pyarrow.parquet.read_table(path).replace_schema_metadata({"sureframe": '{"version": 2}'})
    pyarrow.parquet.write_table(table, path)
    with pytest.raises(ValueError, match="upgrade sureframe"):
        sureframe.VideoDataset(path, 1)
