"""``quarantine rebase`` carries what is known of a dataset to its new place, and only for files that are the same."""

import csv
import functools
import http.server
import itertools
import json
import os
import re
import shutil
import tarfile
import threading
from pathlib import Path

import pytest
from commands import command

import sureframe
from sureframe.audit.rebase.job import rebase
from sureframe.audit.rebase.relocation import Relocation
from sureframe.audit.report.findings import Findings
from sureframe.audit.scan import examine_file
from sureframe.ledger import content_hash
from sureframe.ledger.journal import Journal
from sureframe.storage.sources import key_of

import numbered
from servers import Server
from truth import BROKEN, GOOD, write

COUNTS = {"ok": 2, "degraded": 0, "quarantined": 1, "unreachable": 0, "failed": 0}
PADDED = 300_000


def scan(source, folder, **options):
    return sureframe.scan(source, folder, isolate=False, index_cache=False, **options)


def found(result):
    return {match: count for match, count in result.counts.items() if count}


def counts(folder):
    return Findings(folder).summary()["counts"]


def copy(source, target):
    """The files get new times, as with ``cp -r``."""
    return Path(shutil.copytree(source, target, copy_function=shutil.copyfile))


def change_one_byte(path, at):
    """The file keeps its size and its mtime."""
    then, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))


def edit_rows(folder, change):
    for path in (folder / "scan").glob("rows-*.jsonl"):
        path.write_text(
            "".join(json.dumps(change(json.loads(line))) + "\n" for line in path.read_text().splitlines())
        )


@pytest.fixture
def data(tmp_path):
    padding = (PADDED).to_bytes(4) + b"free" + b"x" * (PADDED - 8)
    write(tmp_path / "a" / "cat" / "long.mp4", (GOOD / "h264.mp4").read_bytes() + padding)
    write(tmp_path / "a" / "cat" / "bad #1.mp4", b"<html>" + b" " * PADDED)
    write(tmp_path / "a" / "dog" / "short.webm", GOOD / "vp9_two_frames.webm")
    write(
        tmp_path / "a" / "all.csv", b"path,label\ncat/long.mp4,cat\ncat/bad #1.mp4,cat\ndog/short.webm,dog\n"
    )
    return tmp_path / "a"


def test_a_copied_dataset_is_reported_and_cleaned_at_its_new_place(tmp_path, data):
    folder = tmp_path / "q"
    scan(data, folder)
    new = copy(data, tmp_path / "b")
    shutil.rmtree(data)
    assert (
        json.loads(command("quarantine", "rebase", folder, f"{data}/", new, "--json").stdout)["counts"][
            "carried"
        ]
        == 3
    )
    report = json.loads(
        command("report", folder, "--json", "--clean-manifest", tmp_path / "clean.csv").stdout
    )
    assert report["counts"] == COUNTS
    kept = [row["path"] for row in csv.DictReader((tmp_path / "clean.csv").read_text().splitlines())]
    assert kept == [f"{new}/cat/long.mp4", f"{new}/dog/short.webm"]
    assert [entry.source for entry in sureframe.Quarantine(folder).entries()] == [f"{new}/cat/bad #1.mp4"]
    assert scan(new, folder).examined == 0


@pytest.mark.parametrize("how", [os.rename, copy, shutil.copytree])
def test_the_next_scan_examines_nothing_there_and_back(tmp_path, data, how):
    folder, new = tmp_path / "q", tmp_path / "b"
    scan(data / "all.csv", folder)
    edit_rows(folder, lambda row: row | {"of_a_later_version": [1]})
    how(data, new)
    result = rebase(str(folder), str(data), str(new))
    assert (found(result), result.stale_input, counts(folder)) == ({"carried": 3}, None, COUNTS)
    assert Findings(folder).manifest().path == str(new / "all.csv")
    assert [row.others["of_a_later_version"] for row in Findings(folder)] == [[1]] * 3
    assert found(rebase(str(folder), str(data), str(new))) == {}
    assert scan(new / "all.csv", folder).examined == 0
    shutil.rmtree(data, ignore_errors=True)
    how(new, data)
    rebase(str(folder), str(new), str(data))
    assert (counts(folder), scan(data / "all.csv", folder).examined) == (COUNTS, 0)


@pytest.mark.parametrize("name", ["long.mp4", "bad #1.mp4"])
@pytest.mark.parametrize("evidence", ["hash", "original"])
def test_a_file_that_differs_in_one_byte_is_examined_afresh(tmp_path, data, monkeypatch, name, evidence):
    folder = tmp_path / "q"
    if evidence == "original":
        monkeypatch.setattr(content_hash, "_LOCAL", (1000, 2))
        monkeypatch.setattr(examine_file, "_is_cheap_to_hash_file", lambda *_: False)
    scan(data, folder)
    new = Path(shutil.copytree(data, tmp_path / "b"))
    change_one_byte(new / "cat" / name, PADDED // 2)
    if evidence == "hash":
        shutil.rmtree(data)
    assert found(rebase(str(folder), str(data), str(new))) == {"carried": 2, "different": 1}
    assert (new / "cat" / "bad #1.mp4" in sureframe.Quarantine(folder)) == (name == "long.mp4")
    assert (scan(new, folder).examined, counts(folder)) == (1, COUNTS)


@pytest.mark.parametrize(
    ("how", "is_removed", "unproven"), [(shutil.copytree, True, 0), (copy, False, 0), (copy, True, 3)]
)
def test_rows_without_a_hash_need_their_times_or_the_original(tmp_path, data, how, is_removed, unproven):
    folder = tmp_path / "q"
    scan(data, folder)
    edit_rows(folder, lambda row: {k: v for k, v in row.items() if k not in ("content_hash", "fingerprint")})
    how(data, tmp_path / "b")
    if is_removed:
        shutil.rmtree(data)
    assert rebase(str(folder), str(data), str(tmp_path / "b")).counts["unproven"] == unproven
    assert scan(tmp_path / "b", folder).examined == unproven


def test_a_training_runs_ledger_moves_and_gains_no_scan(tmp_path, data):
    ledger = sureframe.Quarantine(tmp_path / "q")
    with pytest.raises(sureframe.VideoError):
        sureframe.probe(data / "cat" / "bad #1.mp4", quarantine=tmp_path / "q", isolate=False)
    new = copy(data, tmp_path / "b")
    rebase(ledger.folder, str(data), str(new), keep=True)
    assert [place / "cat" / "bad #1.mp4" in ledger for place in (data, new)] == [True, True]
    assert not (tmp_path / "q" / "scan").exists()


def test_a_dataset_restored_in_place_is_recognised(tmp_path, data):
    scan(data, tmp_path / "q")
    copy(data.rename(tmp_path / "backup"), data)
    rebase(str(tmp_path / "q"), str(data), str(data))
    assert (counts(tmp_path / "q"), scan(data, tmp_path / "q").examined) == (COUNTS, 0)


def test_members_follow_their_archive(tmp_path, data):
    (tmp_path / "shards").mkdir()
    with tarfile.open(tmp_path / "shards" / "s-0.tar", "w") as tar:
        for number, path in enumerate(sorted(data.glob("*/*"))):
            tar.add(path, f"{number}{path.suffix}")
    scan(tmp_path / "shards" / "s-{0..0}.tar", tmp_path / "q")
    new = copy(tmp_path / "shards", tmp_path / "b")
    change_one_byte(new / "s-0.tar", PADDED * 3 // 2)
    shutil.rmtree(tmp_path / "shards")
    assert found(rebase(str(tmp_path / "q"), str(tmp_path / "shards"), str(new))) == {
        "carried": 2,
        "different": 1,
    }
    assert f"tar://0.mp4::{new}/s-0.tar" in sureframe.Quarantine(tmp_path / "q")
    assert (scan(new / "s-{0..0}.tar", tmp_path / "q").examined, counts(tmp_path / "q")) == (1, COUNTS)


def test_a_dataset_goes_to_a_server_and_back(tmp_path, data):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    folder, manifest = tmp_path / "q", shutil.copy(data / "all.csv", tmp_path)
    scan(manifest, folder, root=data)
    handler = functools.partial(Quiet, directory=data.rename(tmp_path / "served"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert found(rebase(str(folder), str(data), f"{url}/?sig=hunter2")) == {"carried": 3}
            assert scan(manifest, folder, root=f"{url}/?sig=hunter2").examined == 0
        finally:
            server.shutdown()
    assert found(rebase(str(folder), url, str(copy(tmp_path / "served", data)))) == {"carried": 3}
    assert (counts(folder), Findings(folder).manifest().root) == (COUNTS, str(data))
    assert scan(manifest, folder, root=data).examined == 0
    assert not any(b"hunter2" in path.read_bytes() for path in folder.rglob("*.jsonl"))


def test_files_that_were_not_copied_yet_keep_their_records_for_the_next_run(tmp_path, data):
    folder, new = tmp_path / "q", tmp_path / "b"
    scan(data, folder)
    copy(data / "dog", new / "dog")
    assert (found(rebase(str(folder), str(data), str(new))), counts(folder)) == (
        {"carried": 1, "absent": 2},
        COUNTS,
    )
    copy(data / "cat", new / "cat")
    assert (found(rebase(str(folder), str(data), str(new))), scan(new, folder).examined) == (
        {"carried": 2},
        0,
    )


def test_a_run_stopped_before_any_write_is_finished_by_the_next(tmp_path, data, monkeypatch):
    scan(data, tmp_path / "q")
    new, write_lines = copy(data, tmp_path / "b"), Journal.write
    shutil.rmtree(data)
    for allowed in range(1, 5):
        folder, calls = shutil.copytree(tmp_path / "q", tmp_path / f"q{allowed}"), itertools.count()

        def write_or_stop(journal, lines, calls=calls, allowed=allowed):
            if next(calls) == allowed:
                raise KeyboardInterrupt
            return write_lines(journal, lines)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Journal, "write", write_or_stop)
            rebase(str(folder), str(data), str(new))
        rebase(str(folder), str(data), str(new))
        assert (counts(folder), len(sureframe.Quarantine(folder).entries())) == (COUNTS, 1)
        assert scan(new, folder).examined == 0


def test_a_manifest_that_still_names_the_old_place_is_pointed_out(tmp_path, data):
    manifest = write(tmp_path / "absolute.csv", f"path\n{data}/dog/short.webm\n".encode())
    scan(manifest, tmp_path / "q")
    assert rebase(str(tmp_path / "q"), str(data), str(data.rename(tmp_path / "b"))).stale_input == str(
        manifest
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ab", "a", "no verdict or scan row under"),
        ("a", "absent", "no such folder"),
        ("a", "other", "none of the files"),
    ],
)
def test_a_mistyped_place_changes_nothing(tmp_path, data, old, new, message):
    folder = tmp_path / "q"
    scan(data, folder)
    write(tmp_path / "other" / "x.mp4", BROKEN / "empty.mp4")
    before = {path: path.read_bytes() for path in folder.rglob("*.jsonl")}
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        rebase(str(folder), str(tmp_path / old), str(tmp_path / (new if old == "a" else "other")))
    assert {path: path.read_bytes() for path in folder.rglob("*.jsonl")} == before


@pytest.mark.parametrize(
    ("old", "new", "key", "location"),
    [
        ("/data/a", "/n", "/data/a/1.mp4", "/n/1.mp4"),
        ("/data/a", "/n", "/data/ab/1.mp4", None),
        ("/data/a", "/n", "/x/data/a/1.mp4", None),
        ("/data/a", "/n", "/x/b::/data/a/1.mp4", None),
        ("/data/a", "/data/ab", "/data/a/1.mp4", "/data/ab/1.mp4"),
        ("/data", "/data/v2", "/data/1.mp4", "/data/v2/1.mp4"),
        ("/data", "/data/v2", "/data/v2/1.mp4", None),
        ("/data/v2", "/data", "/data/v2/1.mp4", "/data/1.mp4"),
        ("/", "/mnt", "/1.mp4", "/mnt/1.mp4"),
        ("file:///data", "/", "/data/1.mp4", "/1.mp4"),
        ("/d/s.tar", "/n/t.tar", "tar://1.mp4::/d/s.tar", "tar://1.mp4::/n/t.tar"),
        ("/d", "s3://b/p/", "zip://d/1.mp4::/d/s.zip", "zip://d/1.mp4::s3://b/p/s.zip"),
        ("/d", "/n", "parquet://video/3::/d/t.parquet", "parquet://video/3::/n/t.parquet"),
        ("s3://b", "s3://c", "simplecache::s3://b/1.mp4", "simplecache::s3://c/1.mp4"),
        ("simplecache::s3://b", "/n", "simplecache::s3://b/1.mp4", "/n/1.mp4"),
        ("s3://b", "/n", "s3://b2/1.mp4", None),
        ("https://u:pw@h/v", "/n", key_of("https://u:other@h/v/a%20b.mp4?sig=1"), "/n/a b.mp4"),
        (key_of("https://u:pw@h/v"), "/n", key_of("https://u:pw@h/v/a.mp4"), "/n/a.mp4"),
        ("https://h", "https://g/v", "https://h/get?id=3", "https://g/v/get?id=3"),
        ("https://h", "https://g?sig=1", "https://h/a%20b.mp4?sig=***", "https://g/a%20b.mp4?sig=1"),
        ("/", "/n", "sha256:00", None),
    ],
)
def test_a_key_moves_only_if_it_is_under_the_old_place(old, new, key, location):
    assert Relocation(old, new).location(key) == location


@pytest.mark.parametrize(
    ("how", "is_removed", "quick", "match"),
    [
        (copy, True, False, "unproven"),
        (copy, False, True, "unproven"),
        (copy, False, False, "different"),
        (shutil.copytree, True, False, "unproven"),
    ],
)
def test_a_large_copy_that_was_damaged_is_never_carried(tmp_path, how, is_removed, quick, match):
    """A scan hashes only a small file whole, so nothing that is stored shows this change."""
    size = 3 << 20
    video = (GOOD / "h264.mp4").read_bytes() + size.to_bytes(4) + b"free" + b"x" * (size - 8)
    scan(old := write(tmp_path / "a" / "v.mp4", video).parent, tmp_path / "q")
    new = Path(how(old, tmp_path / "b"))
    write(new / "v.mp4", numbered.overwrite(video, 50_000, b"damage"))
    if is_removed:
        shutil.rmtree(old)
    assert found(rebase(str(tmp_path / "q"), str(old), str(new), quick=quick)) == {match: 1}
    assert scan(new, tmp_path / "q").examined == 1


def test_each_input_keeps_its_rows_at_the_new_place(tmp_path, data):
    outside = write(tmp_path / "outside.webm", GOOD / "vp9_two_frames.webm")
    write(data / "some.csv", f"path,label\ncat/bad #1.mp4,other\n{outside},other\n".encode())
    for name in ("all.csv", "some.csv"):
        scan(data / name, tmp_path / "q")
    rebase(str(tmp_path / "q"), str(data), str(new := data.rename(tmp_path / "b")))
    with pytest.raises(ValueError, match=re.escape(f"({new}/all.csv, {new}/some.csv)")):
        Findings(tmp_path / "q").manifest()
    rows = Findings(tmp_path / "q").summary()["rows"]
    assert (rows["ok"], rows["quarantined"], sum(rows.values())) == (3, 2, 5)


def test_storage_options_reach_both_places(tmp_path):
    video = (GOOD / "h264.mp4").read_bytes() + (2 << 20).to_bytes(4) + b"free" + b"x" * ((2 << 20) - 8)
    options = {"params": {"mine": "1"}}
    with Server() as server:
        old, new = (server.add(f"{place}/v.mp4", video).removesuffix("/v.mp4") for place in ("old", "new"))
        scan([f"{old}/v.mp4"], tmp_path, storage_options=options)
        server.targets.clear()
        done = command(
            "quarantine", "rebase", tmp_path, old, new, "--json", "--storage-options", json.dumps(options)
        )
    assert json.loads(done.stdout)["counts"]["carried"] == 1
    assert set(server.targets) == {"/old/v.mp4?mine=1", "/new/v.mp4?mine=1"}


def test_a_folder_of_other_files_with_the_same_names_takes_no_record(tmp_path, data):
    scan(data, folder := tmp_path / "q")
    for path in (other := copy(data, tmp_path / "b")).glob("*/*"):
        path.write_bytes(b"other")
    with pytest.raises(ValueError, match="is another file"):
        rebase(str(folder), str(data), str(other))
    assert scan(data, folder).examined == 0


def test_an_original_keeps_a_verdict_that_its_unfinished_copy_does_not_get(tmp_path, data):
    scan(data, folder := tmp_path / "q")
    os.truncate(copy(data, tmp_path / "b") / "cat" / "bad #1.mp4", 9)
    rebase(str(folder), str(data), str(tmp_path / "b"))
    assert data / "cat" / "bad #1.mp4" in sureframe.Quarantine(folder)


def test_damage_that_training_met_is_carried_past_a_shallow_scan_of_the_copy(tmp_path):
    sound = numbered.encode()
    at, size = numbered.packet_spans(sound)[25]
    path = write(tmp_path / "a" / "d.mp4", numbered.overwrite(sound, at + size // 2, bytes(16)))
    with pytest.raises(sureframe.VideoError):
        sureframe.sample(path, 1, on_damage="reject", quarantine=tmp_path / "q", isolate=False)
    scan(new := copy(path.parent, tmp_path / "b"), tmp_path / "q", depth="index")
    rebase(str(tmp_path / "q"), str(path.parent), str(new))
    assert new / "d.mp4" in sureframe.Quarantine(tmp_path / "q")
