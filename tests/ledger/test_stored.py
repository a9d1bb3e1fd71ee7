"""What a release stored still opens whole. The files under tests/stored are never edited."""

import json
import re
import shutil
import tarfile
import zlib
from pathlib import Path

import av
import pytest

import sureframe
from sureframe.worker.frame_cache import entries

from stored_data import INDEXED, LARGE_LEDGER_LINES, URLS, write_dataset, write_url_list
from truth import GOOD, cli, numbers, write

STORED = Path(__file__).parents[1] / "stored"
SECOND = STORED / "0.2.0"


@pytest.fixture(params=["0.1.0", "0.2.0"])
def release(request):
    return STORED / request.param


def as_of_this_decoder(text):
    return text.replace("18.1.1", av.__version__).replace("ffmpeg 8.1.3", f"ffmpeg {av.ffmpeg_version_info}")


def restored(folder, target, scratch):
    """A copy of stored records, as if this machine had written them of the files under ``scratch``."""
    for path in folder.rglob("*.jsonl"):
        text = as_of_this_decoder(path.read_text()).replace('"/data/', f'"{scratch}/')
        records = [json.loads(line) for line in text.splitlines()]
        for record in records:
            source = Path(record["source"])
            if "ctime" in record and source.exists():
                record |= {"mtime": source.stat().st_mtime_ns, "ctime": source.stat().st_ctime_ns}
        lines = "".join(json.dumps(record) + "\n" for record in records)
        write(target / path.relative_to(folder), lines.encode())
    return target


def with_outputs(records, out, scratch):
    """``out`` as ``prepare`` left it, but with zeros for the videos."""
    (file,) = restored(records, out / ".sureframe", scratch).iterdir()
    for record in map(json.loads, file.read_text().splitlines()):
        if "output_size" in record:
            write(out / record["output"], bytes(record["output_size"]))
    return out


def test_a_stored_ledger_opens_whole(release, tmp_path):
    ledger = sureframe.Quarantine(restored(release / "quarantine", tmp_path / "q", "/data"))
    found = [(re.sub(r":\w+", "", e.source), e.status, e.reason, e.salvageable) for e in ledger.entries(None)]
    assert sorted(found, key=str) == [
        ("/data/in/absent.mp4", "unreachable", "missing", False),
        ("/data/in/cat/page.mp4", "quarantined", "not_video", False),
        ("/data/in/dog/cut.mp4", "degraded", "truncated", False),
        ("sha256", "quarantined", "damaged", True),
        ("sha256", "quarantined", "not_video", False),
        ("sha256", "released", None, False),
    ]
    assert [entry for entry in ledger.entries(None) if ledger.has_lapsed(entry)] == []


def test_a_ledger_with_a_stored_index_opens_whole(tmp_path):
    with tarfile.open(SECOND / "large_ledger.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    for _ in ("with the stored index", "with today's"):
        ledger = sureframe.Quarantine(tmp_path)
        assert ledger.latest("/1234").status == "quarantined"
        assert len(ledger.entries()) == LARGE_LEDGER_LINES


def test_a_stored_verdict_still_skips_its_file(release, tmp_path, events):
    data = write_dataset(tmp_path)
    folder = restored(release / "quarantine", tmp_path / "q", tmp_path)
    with sureframe.Decoder(quarantine=folder, crop=8, isolate=False) as decoder:
        decoder.sample_batch([b"<html>", data / "cat" / "page.mp4"], 1)
    assert len(events("skipped")) == 2
    assert events("quarantined") == []


def test_a_stored_scan_is_reported_and_resumed(release, tmp_path):
    data = write_dataset(tmp_path)
    folder = restored(release / "quarantine", tmp_path / "q", tmp_path)
    report = json.loads(cli("report", folder, "--json", "--clean-manifest", tmp_path / "clean.csv").stdout)
    assert report["counts"] == {"ok": 2, "degraded": 1, "quarantined": 3, "unreachable": 1, "failed": 0}
    assert len((tmp_path / "clean.csv").read_text().splitlines()) == 1 + 3
    examined = [sureframe.scan(data, folder, isolate=False).examined for _ in range(2)]
    found_before = ([], 0) if release == SECOND else (None, None)
    assert (report["duplicates"], report["flags"]["black"]) == found_before
    assert (report["near_duplicates"], report["flags"]["mostly_black"]) == (None, None)
    assert report["needs_scan"]["near_duplicates"] == 3
    # The usable files are examined once more, for the findings that their rows lack.
    assert examined == [3, 0]


def test_stored_records_of_prepare_are_resumed(release, tmp_path):
    data = write_dataset(tmp_path)
    out = with_outputs(release / "prepared", tmp_path / "out", tmp_path)
    result = sureframe.prepare(data, out, size=32, fps=10, isolate=False)
    assert result.counts == {"ok": 2, "degraded": 1, "quarantined": 1, "unreachable": 0, "failed": 0}
    assert result.examined == 1, "only the file that gave no output is tried again"


def test_stored_records_of_the_sample_command_keep_their_file_names(release, tmp_path):
    restored(release / "sampled", tmp_path / "out" / ".sureframe", tmp_path)
    owner = write_dataset(tmp_path) / "cat" / "sound.mp4"
    namesake = write(tmp_path / "other" / "sound.mp4", GOOD / "hevc.mp4")
    (found,) = json.loads(cli("sample", namesake, "--out", tmp_path / "out", "--json").stdout)["files"]
    assert Path(found["output"]).name != "sound.npz"
    (found,) = json.loads(cli("sample", owner, "--out", tmp_path / "out", "--json").stdout)["files"]
    assert Path(found["output"]).name == "sound.npz"


def test_a_stored_verdict_under_a_shared_key_skips_only_its_own_url(tmp_path, events):
    folder = restored(SECOND / "quarantine_of_urls", tmp_path / "q", tmp_path)
    urls = [f"served://host/page.mp4?token={token}" for token in (1, 2)]
    with sureframe.Decoder(quarantine=folder, crop=8, isolate=False) as decoder:
        assert decoder.sample_batch(urls, 1).ok.tolist() == [False, True]
    assert len(events("skipped")) == 1


def test_stored_scan_rows_under_shared_keys_are_resumed_for_their_own_urls(tmp_path):
    folder = restored(SECOND / "quarantine_of_urls", tmp_path / "q", tmp_path)
    result = sureframe.scan(write_url_list(tmp_path, [*URLS, "served://host/page.mp4?token=2"]), folder)
    # The stored quarantine holds. The usable files lack their signatures.
    assert (result.counts["ok"], result.counts["quarantined"], result.examined) == (2, 1, 2)


def test_a_stored_output_under_a_former_key_is_kept(tmp_path):
    out = with_outputs(SECOND / "prepared_urls", tmp_path / "out", tmp_path)
    result = sureframe.prepare(write_url_list(tmp_path), out, size=32, fps=10, isolate=False)
    assert (result.counts["ok"], result.examined) == (1, 1)


@pytest.mark.parametrize("path", INDEXED, ids=lambda path: path.name)
def test_a_stored_index_is_rebuilt_in_place_since_it_was_made_with_fewer_checks(release, tmp_path, path):
    for entry in (release / "index").rglob("*.index"):
        magic, _, body = entry.read_bytes().partition(b"\n")
        body = zlib.decompress(body).replace(b"18.1.1", av.__version__.encode(), 1)
        write(tmp_path / entry.relative_to(release / "index"), magic + b"\n" + zlib.compress(body))
    before = {entry: entry.read_bytes() for entry in tmp_path.rglob("*.index")}
    clip = sureframe.sample(path.read_bytes(), [3, 25], index_cache=tmp_path, backends="pyav", isolate=False)
    assert set(tmp_path.rglob("*.index")) == set(before)
    assert sum(entry.read_bytes() != data for entry, data in before.items()) == 1
    assert numbers(clip.frames) == [3, 25]
    assert clip.info == sureframe.probe(path, index_cache=False, isolate=False)


def test_a_stored_frame_cache_opens_but_serves_no_later_release(tmp_path):
    folder = shutil.copytree(SECOND / "frames", tmp_path / "frames")
    (stored,) = folder.rglob("*.frames")
    entry = entries.parse(stored.stem, stored.read_bytes())
    assert (entry.indices.tolist(), entry.pixels.shape) == ([3, 25], (2, 3, 8, 8))
    for expected in ("decoded", "cached"):
        with sureframe.Decoder(size=(8, 8), frame_cache=folder, index_cache=False, isolate=False) as decoder:
            assert decoder.sample(INDEXED[0].read_bytes(), [3, 25]).indices.tolist() == [3, 25]
        assert len(list(folder.rglob("*.frames"))) == 2, expected
