"""Folders, and the splits of every form of dataset."""

import os

import pandas
import pytest
from listing import dataset_of, served, tar_bytes

import sureframe

from truth import write

ROWS = [("train", "ant", "a"), ("train", "dog", "b"), ("test", "cat", "c"), ("test", "dog", "d")]


def class_folders(root):
    for split, label, name in ROWS:
        write(root / split / label / f"{name}.mp4", name.encode())
    return root


def table(root):
    records = [(f"{split}/{label}/{name}.mp4", label, split) for split, label, name in ROWS]
    class_folders(root)
    return pandas.DataFrame(records, columns=["file_name", "label", "Split"])


def metadata_in_root(root):
    table(root)[["file_name"]].to_csv(root / "metadata.csv", index=False)
    return root


def metadata_in_splits(root):
    for split, rows in table(root).groupby("Split"):
        names = rows["file_name"].str.removeprefix(f"{split}/")
        rows[["label"]].assign(file_name=names).to_csv(root / split / "metadata.csv", index=False)
    return root


def shards(root):
    for split, label, name in ROWS:
        write(root / split / f"{name}.tar", tar_bytes([("0.mp4", name.encode()), ("0.cls", label.encode())]))
    return root


def parquet(template):
    def make(root):
        for split, label, name in ROWS:
            path = write(root / template.format(split=split, label=label, name=name), b"")
            columns = {"video": [name.encode()]} | ({} if "{label}" in template else {"label": [label]})
            pandas.DataFrame(columns).to_parquet(path)
        return root

    return make


def dataset_dict(root):
    import datasets

    parts = table(root).assign(file_name=lambda rows: f"{root}/" + rows["file_name"]).groupby("Split")
    return datasets.DatasetDict(
        {
            split: datasets.Dataset.from_dict(rows[["file_name", "label"]].to_dict("list"))
            for split, rows in parts
        }
    )


def csv_file(root):
    table(root).to_csv(root / "m.csv", index=False)
    return root / "m.csv"


FOLDERS = {
    "class folders": class_folders,
    "metadata in the root": metadata_in_root,
    "metadata in each split": metadata_in_splits,
    "shards": shards,
    "the Hub's Parquet": parquet("data/{split}-0000{name}-of-00002.parquet"),
    "Hive": parquet("split={split}/label={label}/part-{name}.parquet"),
    "DatasetDict": dataset_dict,
}


@pytest.mark.parametrize("form", [*FOLDERS, "CSV"])
def test_a_split_has_its_own_rows_and_the_classes_of_all(tmp_path, form):
    source = FOLDERS.get(form, csv_file)(tmp_path)
    train, test = (dataset_of(source, split=split) for split in ("train", "test"))
    assert train.classes == test.classes == ["ant", "cat", "dog"]
    assert (served(train), served(test)) == ([(b"a", 0), (b"b", 2)], [(b"c", 1), (b"d", 2)])
    assert train._packed_rows.skipped == {}
    whole = sorted(served(dataset_of(source, split="all", columns=["split"])))
    assert whole == [(b"a", 0, "train"), (b"b", 2, "train"), (b"c", 1, "test"), (b"d", 2, "test")]
    with pytest.raises(ValueError, match=r"split='dev' is not in .*\['test', 'train'\]"):
        dataset_of(source, split="dev")


@pytest.mark.parametrize(
    "make", [class_folders, metadata_in_splits, shards, parquet("{split}/{name}.parquet")]
)
def test_a_splits_own_folder_has_the_classes_of_the_splits_beside_it(tmp_path, make):
    make(tmp_path)
    train = dataset_of(tmp_path / "train")
    test = dataset_of(f"{tmp_path}/test/")
    assert train.classes == test.classes == ["ant", "cat", "dog"]
    assert served(train) == [(b"a", 0), (b"b", 2)]
    assert served(test) == [(b"c", 1), (b"d", 2)]


def test_a_split_with_metadata_shares_names_with_class_folders_but_not_numbers(tmp_path):
    class_folders(tmp_path)
    for split, label in (("val", "elk"), ("dev", "7")):
        write(tmp_path / split / "e.mp4", b"e")
        write(tmp_path / split / "metadata.csv", f"file_name,label\ne.mp4,{label}\n".encode())
    assert dataset_of(tmp_path / "train").classes == ["ant", "cat", "dog", "elk"]
    assert served(dataset_of(tmp_path / "dev")) == [(b"e", 7)]


def test_only_splits_lend_their_classes_to_a_split(tmp_path):
    class_folders(tmp_path)
    (tmp_path / "train" / "bee").mkdir()
    write(tmp_path / "dev" / "unlabelled.mp4", b"e")
    write(tmp_path / "downloads" / "cow" / "f.mp4", b"f")
    assert dataset_of(tmp_path / "test").classes == ["ant", "bee", "cat", "dog"]
    assert dataset_of(tmp_path / "downloads").classes == ["cow"]
    assert served(dataset_of(tmp_path / "test", classes=["dog", "cat"])) == [(b"c", 1), (b"d", 0)]


@pytest.mark.parametrize("form", [*FOLDERS, "CSV"])
def test_splits_are_not_mixed_unasked(tmp_path, form):
    with pytest.raises(ValueError, match=r"\['test', 'train'\]: choose one with split="):
        dataset_of(FOLDERS.get(form, csv_file)(tmp_path))


def test_splits_give_the_rows_and_classes_of_hugging_faces_videofolder(tmp_path):
    import datasets

    root = class_folders(tmp_path / "data")
    (root / "test").rename(root / "val")
    theirs = datasets.load_dataset("videofolder", data_dir=root, cache_dir=tmp_path / "cache")
    for split, rows in theirs.items():
        expected = [
            (os.path.basename(one["video"]["path"])[:1].encode(), one["label"])
            for one in rows.data.to_pylist()
        ]
        for dataset in (dataset_of(root, split=split), dataset_of(theirs, split=split)):
            assert (served(dataset), dataset.classes) == (expected, rows.features["label"].names)
    assert list(theirs) == ["train", "validation"]


@pytest.mark.parametrize(
    ("paths", "options", "classes", "count"),
    [
        (["train/a.mp4", "car/b.mp4"], {}, ["car", "train"], 2),
        (["train/a.mp4", "test/b.mp4"], {"label": "{folder}"}, ["test", "train"], 2),
        (["train/cat/a.mp4", "train/dog/b.mp4", "notes/a.txt"], {}, ["cat", "dog"], 2),
        (["train/cat/a.mp4", "test/b.mp4"], {"split": "test"}, ["cat"], 1),
        (["fold_a/cat/a.mp4", "fold_b/dog/b.mp4"], {"split": "fold_b"}, ["cat", "dog"], 1),
        (["Train_256/2/a.mp4", "val_256/10/b.mp4"], {"split": "train_256"}, ["10", "2"], 1),
    ],
)
def test_folders_are_told_to_be_classes_or_splits(tmp_path, paths, options, classes, count):
    for path in paths:
        write(tmp_path / path, b"")
    dataset = dataset_of(tmp_path, **options)
    assert (dataset.classes, len(dataset)) == (classes, count)


def test_a_folders_other_files_are_counted(tmp_path, events):
    for name in ("a.mp4", "b.webp", "c.WEBP", "d.apng", "a.txt", ".DS_Store"):
        write(tmp_path / "cat" / name, b"")
    assert len(dataset_of(tmp_path)) == 1
    assert [event["skipped"] for event in events("rows_skipped")] == [{".webp files": 2, ".apng files": 1}]
    (tmp_path / "cat" / "a.mp4").unlink()
    with pytest.raises(ValueError, match=r"has no videos \(skipped .webp files: 2"):
        dataset_of(tmp_path)


@pytest.mark.parametrize(
    ("source", "option"),
    [
        *(("videos", option) for option in ("path", "label", "start", "end", "format", "root", "split")),
        *(("videos/a.mp4", option) for option in ("label", "end", "split", "root")),
        ("s.tar", "root"),
        *((["videos/a.mp4"], option) for option in ("path", "label", "format", "split")),
        *((source, option) for source in ("m.csv", "s.tar") for option in ("format", "split")),
    ],
)
def test_an_option_that_cant_apply_is_refused(tmp_path, monkeypatch, source, option):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "videos" / "a.mp4", b"")
    write(tmp_path / "m.csv", b"path,label\na.mp4,1\n")
    write(tmp_path / "s.tar", tar_bytes([("a.mp4", b"")]))
    with pytest.raises(ValueError, match=f"{option}=.*can't be used"):
        sureframe.VideoDataset(source, 1, crop=8, **{option: "dali"})


def test_the_digest_shows_another_order_but_not_another_root():
    def digest(root, names):
        return dataset_of([f"{root}/{name}.mp4" for name in names])._packed_rows.digest()

    assert digest("/node0/data", "abc") == digest("/node1", "abc") != digest("/node1", "acb")


def test_a_split_column_needs_no_choice_if_it_is_asked_for_or_holds_folds():
    def rows(*names):
        return [{"path": f"{number}.mp4", "split": name} for number, name in enumerate(names)]

    assert len(dataset_of(rows("train", "test"), columns=["split"])) == 2
    assert len(dataset_of(rows(1, 2))) == len(dataset_of(rows("val", "validation"))) == 2


def test_a_parquet_file_beside_videos_is_counted(tmp_path):
    write(tmp_path / "preview.mp4", b"")
    write(tmp_path / "videos.parquet", b"")
    assert dataset_of(tmp_path).skipped == {".parquet files": 1}
