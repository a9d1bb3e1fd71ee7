"""Scanning a dataset: one row a file, at each depth, and safe to kill."""

import json
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

import sureframe
from sureframe.audit.report.findings import Findings
from sureframe.audit.scan.row import ScanRow

import kinds
import numbered
from truth import DEGRADED, GOOD, REPO, VIDEOS, class_folders, eventually, python, run, write

STORED = REPO / "tests" / "stored"


def rows(folder):
    with closing(Findings(folder)) as findings:
        return {row.source.rpartition("/")[2]: row.to_record() for row in findings}


def lines(folder):
    return [line for path in folder.glob("scan/rows-*") for line in path.read_bytes().splitlines()]


def test_a_scan_keeps_one_row_a_file_and_feeds_the_ledger(tmp_path):
    result = sureframe.scan(VIDEOS, tmp_path)
    assert result.counts == {
        "ok": len(kinds.GOOD),
        "degraded": 5,
        "quarantined": len(kinds.BROKEN),
        "unreachable": 0,
        "failed": 0,
    }
    found = rows(tmp_path)
    assert {name: found[name]["reason"] for name in kinds.BROKEN} == {
        name: why for name, (why, _) in kinds.BROKEN.items()
    }
    facts = {
        "codec": "h264",
        "width": 256,
        "fps": 25,
        "header_num_frames": 40,
        "num_frames": 25,
        "longest_gop": 10,
    }
    facts |= {"status": "degraded", "depth": "sample", "label": "degraded", "nvdec": False}
    assert facts.items() <= found["cut_off_h264.mp4"].items()
    assert (found["h264.mp4"]["nvdec"], found["h264_444.mp4"]["nvdec_reason"]) == (True, "unsupported_format")
    ledger = sureframe.Quarantine(tmp_path)
    assert len(ledger.entries(None)) == 5 + len(kinds.BROKEN), "good files are not in the ledger"
    assert VIDEOS / "broken" / "zeros.mp4" in ledger


def test_a_deeper_scan_looks_again_and_finds_more(tmp_path):
    video = numbered.encode(frames=200, bframes=0)
    write(tmp_path / "data" / "met.mp4", kinds.damaged(video, 190))
    write(tmp_path / "data" / "unmet.mp4", kinds.damaged(video, 10))
    found = []
    for depth in ("index", "sample", "full", "index"):
        result = sureframe.scan(
            tmp_path / "data", tmp_path / "q", depth=depth, index_cache=False, isolate=False
        )
        found.append((result.counts["degraded"], result.examined))
    assert found == [(0, 2), (1, 2), (2, 2), (2, 0)]
    assert {row["depth"] for row in rows(tmp_path / "q").values()} == {"full"}


def test_a_second_scan_looks_only_at_what_is_new_changed_or_released(tmp_path):
    data, folder = class_folders(tmp_path / "data", 6, bad={0, 1}), tmp_path / "q"
    assert [sureframe.scan(data, folder, isolate=False).examined for _ in range(2)] == [8, 0]
    shutil.copy(GOOD / "h264.mp4", data / "cat" / "000.mp4")
    write(data / "dog" / "new.mp4", DEGRADED / "lost_frame.mp4")
    (data / "dog" / "007.mp4").unlink()
    sureframe.Quarantine(folder).release(data / "cat" / "001.mp4")
    result = sureframe.scan(data, folder, isolate=False)
    assert (result.examined, result.counts) == (
        3,
        {"ok": 6, "degraded": 1, "quarantined": 1, "unreachable": 0, "failed": 0},
    )
    assert Findings(folder).summary()["counts"] == result.counts


def test_a_file_that_training_could_not_reach_is_good_again_after_a_scan(tmp_path):
    path = write(tmp_path / "data" / "a.mp4", GOOD / "vp9_two_frames.webm")
    sureframe.scan(path.parent, tmp_path / "q", isolate=False)
    away = path.parent.rename(tmp_path / "away")
    sureframe.Decoder(quarantine=tmp_path / "q", isolate=False, crop=8).sample_batch([path], 1)
    away.rename(path.parent)
    sureframe.scan(path.parent, tmp_path / "q", isolate=False)
    path.unlink()
    assert rows(tmp_path / "q")["a.mp4"]["status"] == "ok"


def test_a_manifests_missing_and_repeated_files(tmp_path):
    manifest = write(tmp_path / "m.txt", f"{GOOD}/h264.mp4 0\nabsent.mp4 1\n{GOOD}/h264.mp4 0\n".encode())
    assert sureframe.scan(manifest, tmp_path / "q", isolate=False).counts == {
        "ok": 1,
        "degraded": 0,
        "quarantined": 0,
        "unreachable": 1,
        "failed": 0,
    }
    write(tmp_path / "absent.mp4", GOOD / "hevc.mp4")
    assert sureframe.scan(manifest, tmp_path / "q", isolate=False).counts["ok"] == 2


def test_a_killed_scan_resumes_with_nothing_lost_or_counted_twice(tmp_path):
    data, folder = tmp_path / "data", tmp_path / "q"
    for number in range(400):
        write(data / f"{number}.mp4", GOOD / "h264.mp4" if number % 10 else b"")
    for enough in (30, 120):
        with subprocess.Popen(
            [sys.executable, "-m", "sureframe", "scan", data, "--quarantine", folder]
        ) as scanner:
            eventually(lambda enough=enough: len(lines(folder)) >= enough)
            scanner.kill()
    done = len(rows(folder))
    result = sureframe.scan(data, folder)
    assert (result.counts["ok"], result.counts["quarantined"], result.examined) == (360, 40, 400 - done)
    assert (len(rows(folder)), len(sureframe.Quarantine(folder).entries())) == (400, 40)


@pytest.mark.parametrize("path", sorted(STORED.rglob("rows-*.jsonl")), ids=lambda path: path.parts[-4])
def test_a_stored_row_is_written_again_as_it_was(path):
    for line in map(json.loads, path.read_text().splitlines()):
        again = json.loads(json.dumps(ScanRow.from_record(line).to_record()))
        assert again | {"version": 1} == line


def test_shards_split_the_files_between_them(tmp_path):
    data = class_folders(tmp_path / "data", 10, bad={3})
    examined = [
        sureframe.scan(data, tmp_path / "q", shard=(part, 3), isolate=False).examined for part in range(3)
    ]
    assert (sum(examined), max(examined) < 11, len(rows(tmp_path / "q"))) == (11, True, 11)


def test_a_scan_loads_no_torch_and_warms_the_index_cache(tmp_path):
    code = """
        import psutil, sureframe, sureframe.cli.app
        def look(done, total):
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)] if done else []:
                assert not any("libtorch" in part.path for part in process.memory_maps())
        sureframe.scan(sys.argv[1], sys.argv[2], index_cache=sys.argv[3], progress=look)
    """
    run(python(code, class_folders(tmp_path / "data", 3), tmp_path / "q", tmp_path / "cache"))
    assert len(list((tmp_path / "cache").rglob("*.index"))) == 3
    assert {json.loads(line)["version"] for line in lines(tmp_path / "q")} == {1}


def test_a_bad_manifest_or_folder_stops_the_scan_before_any_work(tmp_path):
    manifest = write(tmp_path / "m.csv", b"path,start\na.mp4,soon\n")
    with pytest.raises(ValueError, match="line 2"):
        sureframe.scan(manifest, tmp_path / "q")
    with pytest.raises(OSError, match="can't write"):
        sureframe.scan(GOOD, manifest)
    assert not (tmp_path / "q").exists()
