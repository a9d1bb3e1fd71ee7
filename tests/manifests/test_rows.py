"""Rows and their columns come from tables, folders, shards and objects, for datasets and for jobs."""

import array
import json
import os
import pickle
import tarfile

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import torch

import sureframe
from sureframe.audit.report.clean_manifest import write_clean_manifest
from sureframe.audit.report.findings import Findings
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions

import numbered
from servers import Server
from truth import shown, write, write_tar

VIDEOS = [numbered.encode(frames=6, clip=clip, size=(48, 64)) for clip in range(3)]
CAPTIONS = ['a "cat", é', "=1+1", "two\nlines"]
LABELS = ["dog", "cat", "dog"]


def records(folder, **extra):
    paths = [str(write(folder / f"{n}.mp4", data)) for n, data in enumerate(VIDEOS)]
    return [{"path": paths[n], "label": LABELS[n], "txt": CAPTIONS[n], **extra} for n in range(3)]


def embedded(folder):
    rows = records(folder)
    return [
        {"video": {"bytes": VIDEOS[n] if n else None, "path": row.pop("path")}, **row}
        for n, row in enumerate(rows)
    ]


def parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=2)
    return path


def shards(folder):
    for shard, rows in enumerate(([0, 1], [2])):
        parts = (("mp4", VIDEOS), ("txt", [text.encode() for text in CAPTIONS]), ("cls", [b"1", b"0", b"1"]))
        write_tar(
            folder / f"s-{shard:02}.tar", {f"d/{n}.{kind}": data[n] for n in rows for kind, data in parts}
        )
    return str(folder / "s-{00..01}.tar")


def videofolder(folder):
    rows = [{"file_name": os.path.basename(row.pop("path")), **row} for row in records(folder / "train")]
    write(folder / "train" / "metadata.jsonl", "\n".join(map(json.dumps, rows)).encode())
    return folder


def hugging_face(folder):
    import datasets

    rows = [row | {"label": ["cat", "dog"].index(row["label"])} for row in embedded(folder)]
    features = {
        "video": datasets.Video(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "txt": datasets.Value("string"),
    }
    return (
        datasets.Dataset(pyarrow.Table.from_pylist(rows[::-1]))
        .cast(datasets.Features(features))
        .select([2, 1, 0])
    )


FORMS = {
    "dicts": records,
    "dicts of bytes": embedded,
    "generator": lambda folder: iter(records(folder)),
    "DataFrame": lambda folder: pandas.DataFrame(records(folder, start=np.nan), index=[7, 5, 3]),
    "Arrow": lambda folder: pyarrow.Table.from_pylist(records(folder)),
    "CSV": lambda folder: pandas.DataFrame(records(folder)).to_csv(folder / "a.csv") or folder / "a.csv",
    "JSON": lambda folder: write(folder / "a.json", json.dumps(records(folder), indent=1).encode()),
    "Parquet": lambda folder: parquet(folder / "a.parquet", records(folder)),
    "Parquet of bytes": lambda folder: parquet(folder / "a.parquet", embedded(folder)),
    "Parquet files": lambda folder: [
        parquet(folder / f"{n}.parquet", [row]) for n, row in enumerate(embedded(folder))
    ],
    "shards": shards,
    "folder of shards": lambda folder: shards(folder) and folder,
    "videofolder": videofolder,
    "Hugging Face": hugging_face,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_each_clip_with_its_label_and_caption(tmp_path, form):
    dataset = sureframe.VideoDataset(
        FORMS[form](tmp_path), [3], columns=["txt"], size=(48, 64), isolate=False
    )
    dataset = pickle.loads(pickle.dumps(dataset))
    (batch,) = sureframe.VideoLoader(dataset, 3)
    assert shown(batch.frames[:, 0]) == [(3, 0), (3, 1), (3, 2)]
    assert (batch.columns, batch.labels.tolist(), dataset[1]["txt"]) == (
        {"txt": CAPTIONS},
        [1, 0, 1],
        CAPTIONS[1],
    )
    assert dataset.classes == ([] if "shards" in form else ["cat", "dog"])
    assert [info.num_frames for info in batch.infos] == [6] * 3


@pytest.mark.parametrize("form", ["dicts of bytes", "Parquet of bytes", "shards", "Hugging Face"])
def test_the_jobs_take_the_same_forms(tmp_path, form):
    (tmp_path / "in").mkdir()
    rows = FORMS[form](tmp_path / "in")
    assert [sureframe.scan(rows, tmp_path / "q", isolate=False).examined for _ in range(2)] == [3, 0]
    assert sureframe.prepare(rows, tmp_path / "out", isolate=False).counts["ok"] == 3
    prepared = sureframe.VideoDataset(tmp_path / "out" / "manifest.csv", [3], size=(48, 64), isolate=False)
    assert [shown(item["frames"]) for item in prepared] == [[(3, 0)], [(3, 1)], [(3, 2)]]


@pytest.mark.parametrize("form", ["JSON", "Parquet", "Parquet of bytes"])
def test_a_clean_manifest_keeps_the_format_and_the_columns(tmp_path, form):
    path = FORMS[form](tmp_path)
    write(tmp_path / "0.mp4", b"")
    sureframe.scan(path, tmp_path / "q", isolate=False)
    clean = str(path.with_stem("clean"))
    written = write_clean_manifest(Findings(str(tmp_path / "q")), clean)
    assert (written.kept, written.dropped.total()) == (2, 1)
    dataset = sureframe.VideoDataset(clean, 1, columns=["txt"], crop=8, isolate=False)
    assert [(item["txt"], item["ok"]) for item in dataset] == [(caption, True) for caption in CAPTIONS[1:]]


@pytest.mark.parametrize(
    ("form", "place"),
    [
        ("dicts", "item 0"),
        ("CSV", "a.csv, line 2"),
        ("JSON", "a.json, row 0"),
        ("Parquet", "a.parquet, row 0"),
        ("shards", "s-00.tar, row 0: 'd/0'"),
    ],
)
def test_a_missing_column_is_named_with_its_file_and_row(tmp_path, form, place):
    with pytest.raises(ValueError, match=f"{place}.*'caption'"):
        sureframe.VideoDataset(FORMS[form](tmp_path), 1, crop=8, columns=["caption"])


def test_a_row_with_no_video_fails_under_the_name_of_its_file_and_row(tmp_path):
    table = parquet(tmp_path / "a.parquet", [records(tmp_path)[0], {"path": None}, records(tmp_path)[1]])
    shard = write_tar(tmp_path / "a.tar", {"a.mp4": VIDEOS[0], "b.txt": b"alone", "c.mp4": VIDEOS[1]})
    for path in (table, shard):
        dataset = sureframe.VideoDataset(path, 1, crop=8, isolate=False)
        (batch,) = sureframe.VideoLoader(dataset, 3, max_failures=1)
        assert batch.ok.tolist() == [True, False, True]
        assert (batch.errors[1].source, batch.errors[1].reason) == (f"row 1 of {path}", "missing")
        assert dataset.decoder.quarantine.entries() == []


@pytest.mark.parametrize(
    ("before", "shift", "oks"), [(b"1.mp4", 900, [1, 0]), (b"1.txt", 100, [1, 0]), (b"2.mp4", 0, [1, 1])]
)
def test_a_cut_off_shard_loses_only_what_is_past_the_cut(tmp_path, events, before, shift, oks):
    members = {f"{n}.{kind}": data for n in range(3) for kind, data in (("mp4", VIDEOS[n]), ("txt", b"a"))}
    whole = write_tar(tmp_path / "a.tar", members).read_bytes()
    cut = write(tmp_path / "a.tar", whole[: whole.index(before) + shift])
    dataset = sureframe.VideoDataset(cut, 1, crop=8, columns=["txt"], isolate=False)
    (batch,) = sureframe.VideoLoader(dataset, 9, max_failures=1)
    assert (batch.ok.tolist(), len(events("shard_cut_off"))) == (oks, 1)
    assert all(error.reason == "truncated" and "cut off" in str(error) for error in batch.errors if error)


def test_a_member_is_read_in_place_and_blamed_by_its_own_name(tmp_path):
    path = write_tar(
        tmp_path / "a.tar", {"a.mp4": VIDEOS[0], "b.mp4": bytes(len(VIDEOS[1])), "b.npy": b"\1\2"}
    )
    (first, _) = Manifest(path, ManifestOptions())
    assert sureframe.storage.sources.resolve(first.source, None).local.offset == 512
    with sureframe.VideoDataset(path, 1, crop=8, quarantine=tmp_path / "q") as dataset:
        assert [item["ok"] for item in dataset] == [True, False]
        ledger, name = dataset.decoder.quarantine, f"tar://b.mp4::{path}"
        assert ([entry.source for entry in ledger.entries()], name in ledger) == ([name], True)
        write_tar(path, {"0.mp4": VIDEOS[2], "b.mp4": VIDEOS[1]})
        assert (dataset[0]["ok"], name in ledger) == (False, False), (
            "another video is never given in its place"
        )


def test_sidecars_of_a_remote_shard_are_columns_and_reach_a_sampler(tmp_path):
    members = {"a.json": b'{"at": 4, "kind": "cat"}', "a.npy": b"\1\2", "a.mp4": VIDEOS[1]}
    with Server() as server:
        url = server.add("a.tar", write_tar(tmp_path / "a.tar", members).read_bytes())
        options = {
            "columns": ["npy", "json.kind"],
            "label": "json.kind",
            "on_error": "raise",
            "isolate": False,
        }
        item = sureframe.VideoDataset(url, lambda info, row: [row["json"]["at"]], **options)[0]
    assert (shown(item["frames"]), item["npy"], item["json.kind"], item["label"]) == (
        [(4, 1)],
        b"\1\2",
        "cat",
        0,
    )


@pytest.mark.parametrize("columns", [[], ["TXT"]])
def test_a_folders_metadata_is_its_manifest_whatever_is_asked_for(tmp_path, columns):
    for name in ("b/0.mp4", "a/1.mp4", "a/unnamed.mp4"):
        write(tmp_path / name, b"")
    write(tmp_path / "metadata.csv", b"file_name,label,txt,end\nb/0.mp4,,x,1\nb/0.mp4,7,y,2\na/1.mp4,5,z,\n")
    rows = sureframe.VideoDataset(tmp_path, 1, crop=8, columns=columns)._packed_rows
    assert rows.labels.tolist() == [-1, 7, 5]
    assert [rows.segment(row) for row in range(3)] == [(0, 1, False), (0, 2, False), None]
    assert rows.skipped == {"videos that no row of the metadata names": 1}
    assert dict(rows.values(1, {})) == dict.fromkeys(columns, "y")
    write(tmp_path / "metadata.csv", b"file_name,txt\nb/0.mp4,x\na/1.mp4,y\n")
    assert sureframe.VideoDataset(tmp_path, 1, crop=8, columns=columns).labels.tolist() == [1, 0]


def test_the_ids_of_a_class_label_are_not_taken_for_its_names():
    import datasets

    features = datasets.Features(
        path=datasets.Value("string"), label=datasets.ClassLabel(names=["1", "2", "3"])
    )
    dataset = sureframe.VideoDataset(
        datasets.Dataset.from_dict({"path": ["a"] * 3, "label": [0, 1, 2]}, features), 1, crop=8
    )
    assert (dataset.labels.tolist(), dataset.classes) == ([0, 1, 2], ["1", "2", "3"])


def test_members_that_cant_be_told_apart_are_refused(tmp_path):
    with tarfile.open(repeats := write_tar(tmp_path / "a.tar", {"0.mp4": VIDEOS[0]}), "a") as tar:
        tar.add(write(tmp_path / "0.mp4", VIDEOS[1]), "0.mp4")
    for path in (repeats, write_tar(tmp_path / "b.tar", {"yt_1.5.mp4": VIDEOS[0], "yt_1.9.mp4": VIDEOS[1]})):
        with pytest.raises(ValueError, match=f"{path.name}.*several"):
            sureframe.VideoDataset(path, 1, crop=8)


def test_nulls_and_lost_sidecars_dont_stop_default_collation(tmp_path):
    nulls = sureframe.VideoDataset(
        [{"video": VIDEOS[0], "txt": text} for text in (None, "a")], 1, crop=8, columns=["txt"]
    )
    assert next(iter(torch.utils.data.DataLoader(nulls, 2)))["txt"] == ["", "a"]
    paths = [write_tar(tmp_path / f"{n}.tar", {"0.mp4": VIDEOS[n], "0.npy": b"\1"}) for n in range(2)]
    dataset = sureframe.VideoDataset(paths, 1, crop=8, columns=["npy"], retries=0)
    paths[0].unlink()
    (batch,) = torch.utils.data.DataLoader(dataset, 2)
    assert (batch["ok"].tolist(), batch["npy"]) == ([False, True], [b"", b"\1"])


def test_arrays_and_named_bytes_are_sources(tmp_path):
    data, values = VIDEOS[1], np.frombuffer(VIDEOS[1], np.uint8).copy()
    path = str(write(tmp_path / "a.mp4", data))
    sources = [values, torch.from_numpy(values), array.array("B", data), sureframe.Named(values, "a")]
    sources += [{"bytes": data, "path": "x.mp4"}, {"bytes": None, "path": path}]
    with sureframe.Decoder(isolate=False) as decoder:
        assert shown(decoder.sample_batch(sources, [2]).frames[:, 0]) == [(2, 1)] * 6
        assert decoder.sample_batch([sureframe.Named(bytes(len(data)), "b")], 1).errors[0].source == "b"
        assert ([entry.source for entry in decoder.quarantine.entries()], "b" in decoder.quarantine) == (
            ["b"],
            True,
        )
        assert decoder.probe(sureframe.Named(data, "b")).num_frames == 6
        with pytest.raises(ValueError, match="float32"):
            decoder.probe(values.astype(np.float32))


def test_a_row_that_lacks_what_the_sampler_reads_fails_alone(tmp_path):
    members = {"a.mp4": VIDEOS[0], "a.json": b'{"at": 4}', "b.mp4": VIDEOS[1]}
    path = write_tar(tmp_path / "a.tar", members)

    def batch(sampler):
        dataset = sureframe.VideoDataset(path, sampler, size=(48, 64), on_error="replace", isolate=False)
        return next(iter(sureframe.VideoLoader(dataset, 2, on_error="mask", collate="list", max_failures=1)))

    assert batch(lambda info, row: [row["json.at"]]).errors[1].reason == "bad_row"
    assert batch(lambda info, row: [row.get("json.at", 0)]).ok.tolist() == [True, True]
    with pytest.raises(KeyError, match="typo"):
        batch(lambda info, row: [row["typo"]])
