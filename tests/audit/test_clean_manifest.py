"""Each input keeps its own rows, and a clean manifest has only rows that were checked, under paths that work."""

import json
import re

import av
import pyarrow.parquet
import pytest
from commands import command

import sureframe

import numbered
from servers import Server
from truth import BROKEN, shown, write, write_tar


def clip(number):
    return numbered.encode(frames=3, size=(48, 64), clip=number)


@pytest.fixture(scope="module")
def clips():
    return [clip(number) for number in range(4)]


@pytest.fixture
def data(tmp_path, clips):
    for number, video in enumerate(clips):
        write(tmp_path / "data" / f"{number}.mp4", video)
    write(tmp_path / "data" / "bad.mp4", BROKEN / "noise.mp4")
    return tmp_path / "data"


def scan(source, folder, **options):
    return sureframe.scan(source, folder, isolate=False, index_cache=False, **options)


def report(folder, *flags):
    return json.loads(command("report", folder, "--json", *flags).stdout)


def served(manifest, *columns, **options):
    """The id in each row's pixels, with its class and those columns."""
    with sureframe.VideoDataset(
        manifest, [0], size=(48, 64), columns=columns, isolate=False, **options
    ) as dataset:
        items = [dataset[row] for row in range(len(dataset))]
        assert all(item["ok"] for item in items)
        return [
            (shown(item["frames"])[0][1], dataset.classes[item["label"]], *(item[name] for name in columns))
            for item in items
        ]


@pytest.mark.parametrize("edited", ["a.csv", "b.csv"])
def test_a_file_that_one_input_drops_stays_bad_for_the_other(tmp_path, data, edited):
    other = "b.csv" if edited == "a.csv" else "a.csv"
    for name in ("a.csv", "b.csv"):
        scan(write(data / name, b"path,label\n0.mp4,cat\nbad.mp4,cat\n"), tmp_path / "q")
    scan(write(data / edited, b"path,label\n0.mp4,cat\n"), tmp_path / "q")
    found = report(tmp_path / "q", "--input", data / other, "--clean-manifest", data / "clean.csv")
    assert (found["counts"]["quarantined"], served(data / "clean.csv")) == (1, [(0, "cat")])
    whole = report(tmp_path / "q")
    assert (whole["files"], whole["rows"]["ok"], whole["rows"]["quarantined"]) == (2, 2, 1)
    assert whole["duplicates"] == []
    scan(write(data / other, b"path,label\n0.mp4,cat\n"), tmp_path / "q")
    assert report(tmp_path / "q")["files"] == 1


def test_with_several_inputs_one_must_be_named_and_it_is_read_as_it_was_scanned(tmp_path, data):
    scan(write(data / "a.csv", b"id,kind\n0,cat\nbad,cat\n"), tmp_path / "q", path="{id}.mp4", label="kind")
    scan(write(data / "b.csv", b"path\n1.mp4\n"), tmp_path / "q")
    with pytest.raises(ValueError, match="--input"):
        report(tmp_path / "q", "--clean-manifest", data / "clean.csv")
    assert not (data / "clean.csv").exists()
    report(tmp_path / "q", "--input", data / "a.csv", "--clean-manifest", data / "clean.csv")
    assert (data / "clean.csv").read_text() == "id,kind\n0,cat\n"


def test_each_split_is_an_input_of_its_own(tmp_path, clips):
    for number, name in enumerate(["train/cat/a.mp4", "train/dog/b.mp4", "val/dog/c.mp4"]):
        write(tmp_path / "data" / name, clips[number])
    for split in ("train", "val"):
        scan(tmp_path / "data", tmp_path / "q", split=split)
    assert report(tmp_path / "q")["counts"]["ok"] == 3
    report(
        tmp_path / "q",
        "--input",
        tmp_path / "data",
        "--split",
        "train",
        "--clean-manifest",
        tmp_path / "c.csv",
    )
    assert served(tmp_path / "c.csv") == [(0, "cat"), (1, "dog")]


RECORDS = [
    {"video": "0.mp4", "label": "cat", "caption": "0.mp4, of a cat"},
    {"video": "bad.mp4", "label": "cat", "caption": "none"},
    {"video": "./1.mp4", "label": "dog", "caption": "a dog"},
]


@pytest.mark.parametrize("form", ["csv", "jsonl", "json", "parquet", "txt"])
def test_a_clean_manifest_works_in_any_folder(tmp_path, data, form):
    manifest = data / f"m.{form}"
    columns = () if form == "txt" else ("caption",)
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), manifest, row_group_size=2)
    elif form == "json":
        manifest.write_text(json.dumps(RECORDS))
    elif form == "jsonl":
        manifest.write_text("\n".join(map(json.dumps, RECORDS)))
    elif form == "csv":
        manifest.write_text(
            "video,label,caption\n" + "".join('{},{},"{}"\n'.format(*r.values()) for r in RECORDS)
        )
    else:
        manifest.write_text("".join(f"{record['video']} {record['label']}\n" for record in RECORDS))
    scan(manifest, tmp_path / "q")
    expected = [(0, "cat", "0.mp4, of a cat"), (1, "dog", "a dog")]
    for folder in (data, tmp_path / "some where" / "else"):
        report(tmp_path / "q", "--clean-manifest", folder / f"clean.{form}")
        assert served(folder / f"clean.{form}", *columns) == [row[: 2 + len(columns)] for row in expected]


def test_parquet_files_that_number_their_classes_differently_keep_their_labels(tmp_path, clips):
    for part, names in enumerate([["cat", "dog"], ["dog", "cat"]]):
        features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
        table = pyarrow.table(
            {"video": [clips[2 * part], b"<html>", clips[2 * part + 1]], "label": [0, 0, 1]}
        )
        table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
        (tmp_path / "data").mkdir(exist_ok=True)
        pyarrow.parquet.write_table(table, tmp_path / "data" / f"{part}.parquet")
    scan(tmp_path / "data", tmp_path / "q")
    report(tmp_path / "q", "--clean-manifest", tmp_path / "clean.parquet")
    sureframe.prepare(tmp_path / "data", tmp_path / "out", isolate=False)
    expected = [(0, "cat"), (1, "dog"), (2, "dog"), (3, "cat")]
    assert served(tmp_path / "clean.parquet") == served(tmp_path / "out" / "manifest.parquet") == expected


def test_the_spans_in_a_folders_metadata_are_scanned(tmp_path, data):
    write(data / "metadata.csv", b"file_name,label,start,end\n0.mp4,cat,0,0.1\n0.mp4,dog,7,8\n")
    result = scan(data, tmp_path / "q")
    assert (result.rows["ok"], sum(result.skipped.values())) == (2, 4)
    found = report(tmp_path / "q", "--clean-manifest", data / "clean.csv", "--drop", "out_of_range")
    assert (found["flags"]["out_of_range"], served(data / "clean.csv")) == (1, [(0, "cat")])


def under_another_decoder(folder):
    for path in folder.rglob("*.jsonl"):
        path.write_text(path.read_text().replace(f"av {av.__version__}", "av 12.0.0"))


@pytest.mark.parametrize("why", ["decoder", "changed", "added", "released", "failed", "shallow", "training"])
def test_no_manifest_is_called_clean_while_a_row_is_unchecked(tmp_path, data, clips, why):
    folder = tmp_path / "q"
    manifest = write(data / "m.csv", b"path,label\n0.mp4,cat\nbad.mp4,cat\n")
    flags = ["--input", manifest, "--clean-manifest", data / "clean.csv"]
    if why == "training":
        sureframe.Decoder(quarantine=folder, isolate=False, crop=8).sample_batch([data / "bad.mp4"], 1)
    else:
        options = {"failed": {"max_output_bytes": 1}, "shallow": {"depth": "index"}}
        scan(manifest, folder, **options.get(why, {}))
    if why in ("decoder", "training"):
        under_another_decoder(folder)
    elif why == "changed":
        write(data / "0.mp4", b"")
    elif why == "added":
        write(manifest, manifest.read_bytes() + b"absent.mp4,cat\n")
    elif why == "released":
        sureframe.Quarantine(folder).release(data / "bad.mp4")
    elif why == "shallow":
        flags += ["--drop", "frozen"]
    with pytest.raises(ValueError, match="not every row has been checked"):
        report(folder, *flags)
    assert not (data / "clean.csv").exists()

    def kept(policy):
        printed = command("report", folder, *flags, "--unchecked", policy).stderr
        return int(re.search(r"(\d+) rows kept", printed)[1])

    assert kept("drop") < kept("keep")
    scan(manifest, folder)
    report(folder, *flags)
    assert "bad.mp4" not in (data / "clean.csv").read_text()


def test_the_credentials_of_signed_shards_reach_no_file(tmp_path, clips):
    shard = write_tar(tmp_path / "s.tar", {"a.mp4": clips[0], "a.jpg": b"x", "b.mp4": b"", "c.json": b"{}"})
    out = tmp_path / "out"
    with Server() as server:
        url = server.add("s.tar", shard.read_bytes()) + "?token=hunter2"
        scan(url, out / "q")
        with pytest.raises(ValueError, match="--input"):
            report(out / "q", "--clean-manifest", out / "clean.csv")
        printed = command(
            "report",
            out / "q",
            "--input",
            url,
            "--clean-manifest",
            out / "clean.csv",
            "--html",
            out / "a.html",
        )
        assert sureframe.prepare(url, out / "prepared", isolate=False).counts["ok"] == 1
    assert "1 rows kept, 2 dropped" in printed.stderr
    files = [path for path in out.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert "hunter2" not in printed.output
