"""A saved manifest gives the rows that were saved, and lists no shard."""

import json
import shutil

import numpy as np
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


def saved_again(dataset, folder, **options):
    dataset.save(folder / "saved.parquet")
    return dataset_of(folder / "saved.parquet", **options)


def test_several_videos_keep_their_spans_and_label_whatever_they_are_called(tmp_path):
    rows = [{"a": "a.mp4", "b": "b.mp4", "from_a": 1, "from_b": 2, "Label": "cat"}]
    listed = dataset_of(rows, path={"rgb": "a", "us": "b"}, start={"rgb": "from_a", "us": "from_b"})
    saved = saved_again(listed, tmp_path)
    assert saved.classes == ["cat"]
    assert [video.segment.start for video in saved._packed_rows.sources(0).by_name.values()] == [1, 2]
    assert saved_again(listed, tmp_path, path="path.us")._packed_rows.segment(0).start == 2


def test_values_keep_their_types(tmp_path):
    rows = [
        {"path": "a.mp4", "label": 0.1, "action": np.eye(2, dtype="float32"), "notes": {"raw": b"\xff"}},
        {"path": "b.mp4", "label": 2.0, "action": np.arange(3), "notes": b"x"},
    ]
    saved = saved_again(dataset_of(rows), tmp_path)
    for name in ("label", "action", "notes"):
        assert repr(saved.column(name)) == repr([row[name] for row in rows])
    assert saved_again(dataset_of(rows).select([1]), tmp_path).labels.dtype == np.float32


def test_odd_class_names_are_kept_or_refused(tmp_path):
    for name in (" a", "[x]"):
        write(tmp_path / name / "v.mp4", name.encode())
    assert served(saved_again(dataset_of(tmp_path), tmp_path)) == [(b" a", 0), (b"[x]", 1)]
    write(tmp_path / "a" / "v.mp4", b"a")
    with pytest.raises(ValueError, match="differ only in the spaces"):
        saved_again(dataset_of(tmp_path), tmp_path)
    rows = [{"path": "a.mp4", "label": "cat", "kind": "big/cat"}]
    assert saved_again(dataset_of(rows, label="kind"), tmp_path).column("original_label") == ["cat"]


@pytest.mark.parametrize(
    "path", ["token=secret/a.mp4", "a.mp4;jsessionid=secret", "a.mp4#access_token=secret"]
)
def test_a_credential_outside_a_query_is_refused(tmp_path, path):
    with pytest.raises(ValueError, match="holds a credential"):
        dataset_of([f"http://127.0.0.1:1/{path}"]).save(tmp_path / "saved.parquet")


def test_urls_in_other_columns_lose_their_credentials(tmp_path):
    page = "https://127.0.0.1:1/watch?v=abc"
    row = {
        "path": "a.mp4",
        "poster": "https://ann:hunter2@127.0.0.1:1/a.jpg",
        "notes": {"mirrors": ["see https://127.0.0.1:1/a.mp4?token=hunter2 too"]},
        "page": page,
    }
    saved = saved_again(dataset_of([row]), tmp_path)
    for file in tmp_path.glob("*.parquet"):
        assert "hunter2" not in str(pyarrow.parquet.read_table(file).to_pylist())
    assert saved.column("poster")[0].endswith("@127.0.0.1:1/a.jpg")
    (mirror,) = saved.column("notes")[0]["mirrors"]
    assert mirror.startswith("see https://127.0.0.1:1/a.mp4?token=***")
    assert mirror.endswith(" too")
    assert saved.column("page") == [page]
