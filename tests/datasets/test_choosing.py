"""select, filter, train_test_split, with_options and column."""

import pickle

import numpy as np
import pandas
import pytest
import torch
from listing import dataset_of, tar_bytes
from torch.utils.data import DataLoader

import sureframe

from truth import class_folders, shown, write


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 7, bad={2})


@pytest.fixture
def table(tmp_path):
    lines = [f"{'./' * (n % 2)}v{n // 3}.mp4,{'ab'[n % 2]},{n},caption {n}" for n in range(30)]
    lines[4] = "v1.mp4,a,soon,broken"
    return write(tmp_path / "t.csv", "\n".join(["path,label,start,Caption", *lines]).encode())


def test_a_subset_serves_its_own_rows_under_the_same_classes(folder):
    with sureframe.VideoDataset(folder, [0], layout="THWC", isolate=False) as whole:
        part = whole.select([7, 1, 5, -2]).select(torch.tensor([2, 0, 3]))
        assert [shown(item["frames"]) for item in part] == [[(0, 5)], [(0, 7)], [(0, 6)]]
        assert [(item["id"], item["label"]) for item in part] == [(0, 1), (1, 1), (2, 1)]
        assert (part.classes, part.labels.tolist(), len(whole)) == (["cat", "dog"], [1, 1, 1], 8)
        assert whole.decoder.stats.samples["pyav"] == 6
        assert len(whole.select(whole.labels == 0)) == 4
        assert len(whole.select([])) == 0
        assert pickle.loads(pickle.dumps(part)).column("path") == part.column("path")


@pytest.mark.parametrize(
    ("ids", "error"),
    [([30], IndexError), ([-31], IndexError), ([0.5], ValueError), ([True], ValueError), (3, ValueError)],
)
def test_bad_ids_are_refused(table, ids, error):
    with pytest.raises(error):
        dataset_of(table).select(ids)


def test_replacements_stay_in_the_subset(folder):
    part = dataset_of(folder).select([2, 5, 6])
    for seed in range(4):
        batches = list(sureframe.VideoLoader(part, 1, shuffle=True, seed=seed, max_failures=1.0))
        assert {batch.sources[0][-7:] for batch in batches} == {"005.mp4", "006.mp4"}


def test_any_column_can_be_read_and_filtered_without_a_video(table):
    dataset = dataset_of(table)
    assert dataset.column("caption")[3:6] == ["caption 3", None, "caption 5"]
    late = dataset.filter(lambda row: int(row["start"]) > 26)
    assert late.column("Caption") == ["caption 27", "caption 28", "caption 29"]
    assert late.labels.tolist() == [1, 0, 1]
    assert len(dataset.filter(lambda row: True)) == 29
    assert not dataset.decoder.stats.failures
    with pytest.raises(KeyError, match="only"):
        dataset.column("title")


def test_a_folder_and_a_shard_have_columns(folder, tmp_path):
    dogs = dataset_of(folder).filter(lambda row: row["label"] == "dog" and "007" not in row["path"])
    assert [path[-7:] for path in dogs.column("path")] == ["004.mp4", "005.mp4", "006.mp4"]
    members = [("a.mp4", b"A"), ("a.json", b'{"n": 1}'), ("b.mp4", b"B"), ("b.json", b"{broken")]
    assert dataset_of(write(tmp_path / "s.tar", tar_bytes(members))).column("json.n") == [1, None]


def test_columns_are_never_taken_from_other_rows(table):
    rows = [{"path": f"{n}.mp4", "n": n} for n in range(3)]
    of_list = dataset_of(rows)
    rows.reverse()
    assert of_list.column("n") == [0, 1, 2]
    of_file = dataset_of(table)
    header, *lines = table.read_text().splitlines()
    table.write_text("\n".join([header, *reversed(lines)]))
    with pytest.raises(ValueError, match="has changed"):
        of_file.column("caption")


def test_a_data_frame_that_is_changed_later_keeps_its_columns_with_their_rows():
    frame = pandas.DataFrame({"video": [b"one", b"two"], "n": [1, 2]})
    dataset = dataset_of(frame)
    frame["n"] = [2, 1]
    assert dataset.column("n") == [1, 2]


@pytest.mark.parametrize("later", ["a.mp4,cat,2,y\na.mp4,cat,1,x", "a.mp4,dog,1,x\na.mp4,dog,2,y"])
def test_a_change_is_noticed_though_the_videos_and_ids_are_the_same(tmp_path, later):
    path = write(tmp_path / "m.csv", b"path,label,step,note\na.mp4,cat,1,x\na.mp4,cat,2,y")
    dataset = dataset_of(path, columns=["step"])
    path.write_text(f"path,label,step,note\n{later}")
    with pytest.raises(ValueError, match="has changed"):
        dataset.column("note")


def test_several_videos_may_have_a_column_of_splits():
    rows = [{"a": "a.mp4", "b": "b.mp4", "split": split} for split in ("train", "test")]
    assert dataset_of(rows, path={"a": "a", "b": "b"}, columns=["split"]).column("split") == ["train", "test"]


@pytest.mark.parametrize(
    "names",
    [
        ["data/v.mp4", "link.mp4", "alias/v.mp4"],
        ["frames://30:0:3::data", "frames://30:3:3::data/", "frames://25::alias"],
    ],
)
def test_a_split_knows_a_file_by_any_name(tmp_path, names):
    (tmp_path / "link.mp4").symlink_to(write(tmp_path / "data" / "v.mp4", b""))
    (tmp_path / "alias").symlink_to("data")
    parts = dataset_of([*names, "other.mp4"], root=tmp_path).train_test_split(2)
    assert sorted(map(len, parts)) == [1, 3]


@pytest.mark.parametrize("test_size", [0.3, 9])
def test_a_split_keeps_each_file_on_one_side(table, test_size):
    dataset = dataset_of(table).filter(lambda row: True)
    tests = set()
    for seed in range(5):
        train, test = (
            [int(start) for start in part.column("start")]
            for part in dataset.train_test_split(test_size, seed)
        )
        assert sorted(train + test) == [n for n in range(30) if n != 4]
        assert not {n // 3 for n in train} & {n // 3 for n in test}
        assert len(test) in (8, 9)
        assert test == [int(start) for start in dataset.train_test_split(test_size, seed)[1].column("start")]
        tests.add(tuple(test))
    assert len(tests) > 1


def test_a_split_that_cannot_be_made_is_refused(table):
    dataset = dataset_of(table)
    for size in (0, 1.0, 30, -0.1, True, "0.2"):
        with pytest.raises(ValueError, match="test_size"):
            dataset.train_test_split(size)
    with pytest.raises(ValueError, match="one file"):
        dataset.select([0, 1, 2]).train_test_split(0.5)


def test_other_options_leave_the_original_as_it_was(folder):
    rows = [{"path": folder / "cat" / "000.mp4", "frame": n, "Note": f"n{n}"} for n in (3, 9)]
    train = dataset_of(rows, transform=torch.Tensor.float)
    other = train.select([1]).with_options(
        sampler=lambda info, row: [row["frame"]], transform=None, columns=["note"], crop=None, layout="THWC"
    )
    assert (shown(other[0]["frames"]), other[0]["note"]) == ([(9, 0)], "n9")
    assert (train[0]["frames"].shape, train[0]["frames"].dtype) == ((1, 3, 8, 8), torch.float32)
    assert "note" not in train[0]
    with pytest.raises(TypeError, match="workers"):
        train.with_options(workers=2)
    with pytest.raises(ValueError, match="no column 'title'"):
        train.with_options(columns=["title"])


def test_items_carry_their_crops(folder):
    dataset = sureframe.VideoDataset(folder, 1, crop=sureframe.RandomCrop(32, flip=1), isolate=False)
    batch = next(iter(DataLoader(dataset, 3)))
    assert batch["flipped"].tolist() == [True, True, False]
    assert batch["box"][:, 2:].tolist() == [[32, 32], [32, 32], [-1, -1]]


def test_subsets_have_different_digests(table):
    dataset = dataset_of(table)
    digests = [dataset.select(ids)._packed_rows.digest() for ids in ([0, 1], [1, 0], [0, 1], np.arange(30))]
    assert digests[0] == digests[2] != digests[1]
    assert digests[3] == dataset._packed_rows.digest()
