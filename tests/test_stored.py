"""What a release stored still opens whole. The files under tests/stored are never edited."""

import json
import re
import shutil
import zlib
from pathlib import Path

import av
import pytest

import sureframe

from truth import BROKEN, DEGRADED, GOOD, cli, numbers, write

STORED = Path(__file__).with_name("stored") / "0.1.0"
STORED_AV = "18.1.1"
DATASET = {
    "cat/sound.mp4": GOOD / "h264.mp4",
    "cat/page.mp4": BROKEN / "web_page.mp4",
    "dog/sound.webm": GOOD / "vp9.webm",
    "dog/cut.mp4": DEGRADED / "cut_off_h264.mp4",
}
INDEXED = [GOOD / "h264_open_gop.mp4", GOOD / "h264_raw.h264", DEGRADED / "lost_frame.mp4"]


def write_dataset(folder):
    for name, source in DATASET.items():
        write(folder / "in" / name, source)
    return folder / "in"


def restored(name, target, scratch):
    """A copy of stored records, as if this machine had written them of the files under ``scratch``."""
    for path in (STORED / name).rglob("*.jsonl"):
        text = path.read_text().replace('"/data/', f'"{scratch}/').replace(STORED_AV, av.__version__)
        records = [json.loads(line) for line in text.splitlines()]
        for record in records:
            if "ctime" in record and (source := Path(record["source"])).exists():
                record |= {"mtime": source.stat().st_mtime_ns, "ctime": source.stat().st_ctime_ns}
        lines = "".join(json.dumps(record) + "\n" for record in records)
        write(target / path.relative_to(STORED / name), lines.encode())
    return target


def test_a_stored_ledger_opens_whole(tmp_path):
    ledger = sureframe.Quarantine(shutil.copytree(STORED / "quarantine", tmp_path / "q"))
    found = [(re.sub(r":\w+", "", e.source), e.status, e.reason, e.salvageable) for e in ledger.entries(None)]
    assert sorted(found, key=str) == [
        ("/data/in/absent.mp4", "unreachable", "missing", False),
        ("/data/in/cat/page.mp4", "quarantined", "not_video", False),
        ("/data/in/dog/cut.mp4", "degraded", "truncated", False),
        ("sha256", "quarantined", "damaged", True),
        ("sha256", "quarantined", "not_video", False),
        ("sha256", "released", None, False),
    ]


def test_a_stored_verdict_still_skips_its_file(tmp_path, events):
    data = write_dataset(tmp_path)
    with sureframe.Decoder(quarantine=restored("quarantine", tmp_path / "q", tmp_path), crop=8) as decoder:
        decoder.sample_batch([b"<html>", data / "cat" / "page.mp4"], 1)
    assert len(events("skipped")) == 2
    assert events("quarantined") == []


def test_a_stored_scan_is_reported_and_resumed(tmp_path):
    data = write_dataset(tmp_path)
    folder = restored("quarantine", tmp_path / "q", tmp_path)
    report = json.loads(cli("report", folder, "--json", "--clean-manifest", tmp_path / "clean.csv").stdout)
    assert report["counts"] == {"ok": 2, "degraded": 1, "quarantined": 3, "unreachable": 1, "failed": 0}
    assert len((tmp_path / "clean.csv").read_text().splitlines()) == 1 + 3
    assert (report["duplicates"], report["flags"]["black"], report["flags"]["hdr"]) == (None, None, 0)
    examined = [sureframe.scan(data, folder).examined for _ in range(2)]
    assert examined == [3, 0], (
        "the usable files are examined once more, for the findings that their rows lack"
    )


def test_stored_records_of_prepare_are_resumed(tmp_path):
    data, out = write_dataset(tmp_path), tmp_path / "out"
    (records,) = restored("prepared", out / ".sureframe", tmp_path).iterdir()
    for record in map(json.loads, records.read_text().splitlines()):
        if "output_size" in record:
            write(out / record["output"], bytes(record["output_size"]))
    result = sureframe.prepare(data, out, size=32, fps=10)
    assert result.counts == {"ok": 2, "degraded": 1, "quarantined": 1, "unreachable": 0, "failed": 0}
    assert result.examined == 1, "only the file that gave no output is tried again"


def test_stored_records_of_the_sample_command_keep_their_file_names(tmp_path):
    restored("sampled", tmp_path / "out" / ".sureframe", tmp_path)
    owner = write_dataset(tmp_path) / "cat" / "sound.mp4"
    namesake = write(tmp_path / "other" / "sound.mp4", GOOD / "hevc.mp4")
    outputs = [
        json.loads(cli("sample", source, "--out", tmp_path / "out", "--json").stdout)["files"][0]["output"]
        for source in (namesake, owner)
    ]
    assert [Path(output).name == "sound.npz" for output in outputs] == [False, True]


@pytest.mark.parametrize("path", INDEXED, ids=lambda path: path.name)
def test_a_stored_index_is_rebuilt_in_place_since_it_was_made_with_fewer_checks(tmp_path, path):
    for entry in (STORED / "index").rglob("*.index"):
        magic, _, body = entry.read_bytes().partition(b"\n")
        body = zlib.decompress(body).replace(STORED_AV.encode(), av.__version__.encode(), 1)
        write(tmp_path / entry.relative_to(STORED / "index"), magic + b"\n" + zlib.compress(body))
    before = {entry: entry.read_bytes() for entry in tmp_path.rglob("*.index")}
    clip = sureframe.sample(path.read_bytes(), [3, 25], index_cache=tmp_path, backends="pyav", isolate=False)
    assert set(tmp_path.rglob("*.index")) == set(before)
    assert sum(entry.read_bytes() != data for entry, data in before.items()) == 1
    assert (clip.info, numbers(clip.frames)) == (sureframe.probe(path, index_cache=False), [3, 25])
