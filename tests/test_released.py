"""Programs written for a release keep working, and what they stored still opens.

tests/stored/0.1.0 was written by commit 1e95387, through released.py. Its files are never edited.
"""

import json
import re
import shutil
import zlib
from pathlib import Path

import av
import numpy as np
import pytest

import sureframe

import released
from own_backends import AcceleratedCounting, Counting, DerivedFromPyAV
from truth import GOOD, cli, difference, numbers, write

STORED = Path(__file__).with_name("stored") / "0.1.0"
STORED_AV = "18.1.1"


def stored(name):
    return json.loads((STORED / f"{name}.json").read_text())


# A sampler's pick method takes a type that was never exported, so no program could call it.
SIGNATURES = {name: then for name, then in stored("signatures").items() if not name.endswith(".pick")}


@pytest.mark.parametrize(("name", "then"), SIGNATURES.items(), ids=list(SIGNATURES))
def test_a_public_name_takes_what_it_took(name, then):
    now = released.signatures()[name]
    if then is None:
        return
    positional = [parameter for parameter in then if parameter[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in then if parameter not in now] == []
    added = [parameter for parameter in now if parameter not in then]
    assert [name for name, kind, default in added if default is None and not kind.startswith("VAR_")] == []


def test_every_flag_keeps_its_spelling_and_default():
    now, then = released.flags(), stored("flags")
    assert {flag: now.get(flag) for flag in then} == then
    commands = {flag.rpartition(" ")[0] for flag in then}
    added = [flag for flag in now if flag not in then and flag.rpartition(" ")[0] in commands]
    assert [flag for flag in added if now[flag]["required"]] == []


def test_seeds_draw_what_they_drew():
    assert released.draws() == stored("draws")


def test_pixels_are_what_they_were():
    """FFmpeg's scaler rounds differently on different CPUs, so the stored pixels may be a little off."""
    with np.load(STORED / "pictures.npz") as then:
        for name, frames in released.pictures().items():
            assert difference(frames, then[name]).mean() < 1, name


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize(
    "backend",
    [Counting(), AcceleratedCounting(), AcceleratedCounting, "own_backends:Counting", DerivedFromPyAV()],
    ids=["instance", "accelerated", "class", "name", "subclass"],
)
def test_a_users_own_backend_decodes_the_first_sample(backend, isolate):
    clip = sureframe.sample(GOOD / "h264.mp4", 4, backends=[backend, "pyav"], isolate=isolate)
    assert clip.backend == "counting"
    assert numbers(clip.frames) == [0, 13, 26, 39]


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
    data = released.write_dataset(tmp_path)
    with sureframe.Decoder(quarantine=restored("quarantine", tmp_path / "q", tmp_path), crop=8) as decoder:
        decoder.sample_batch([b"<html>", data / "cat" / "page.mp4"], 1)
    assert len(events("skipped")) == 2
    assert events("quarantined") == []


def test_a_stored_scan_is_reported_and_resumed(tmp_path):
    data = released.write_dataset(tmp_path)
    folder = restored("quarantine", tmp_path / "q", tmp_path)
    report = json.loads(cli("report", folder, "--json", "--clean-manifest", tmp_path / "clean.csv").stdout)
    assert report["counts"] == {"ok": 2, "degraded": 1, "quarantined": 3, "unreachable": 1}
    assert len((tmp_path / "clean.csv").read_text().splitlines()) == 1 + 3
    assert (report["duplicates"], report["flags"]["black"], report["flags"]["hdr"]) == (None, None, 0)
    examined = [sureframe.scan(data, folder).examined for _ in range(2)]
    assert examined == [3, 0], (
        "the usable files are examined once more, for the findings that their rows lack"
    )


def test_stored_records_of_prepare_are_resumed(tmp_path):
    data, out = released.write_dataset(tmp_path), tmp_path / "out"
    (records,) = restored("prepared", out / ".sureframe", tmp_path).iterdir()
    for record in map(json.loads, records.read_text().splitlines()):
        if "output_size" in record:
            write(out / record["output"], bytes(record["output_size"]))
    result = sureframe.prepare(data, out, size=32, fps=10)
    assert result.counts == {"ok": 2, "degraded": 1, "quarantined": 1, "unreachable": 0}
    assert result.examined == 1, "only the file that gave no output is tried again"


def test_stored_records_of_the_sample_command_keep_their_file_names(tmp_path):
    restored("sampled", tmp_path / "out" / ".sureframe", tmp_path)
    owner = released.write_dataset(tmp_path) / "cat" / "sound.mp4"
    namesake = write(tmp_path / "other" / "sound.mp4", GOOD / "hevc.mp4")
    outputs = [
        json.loads(cli("sample", source, "--out", tmp_path / "out", "--json").stdout)["files"][0]["output"]
        for source in (namesake, owner)
    ]
    assert [Path(output).name == "sound.npz" for output in outputs] == [False, True]


@pytest.mark.parametrize("path", released.INDEXED, ids=lambda path: path.name)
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


def test_a_stored_loader_state_resumes_where_it_stopped():
    with released.loader() as loader:
        loader.load_state_dict(stored("loader_state"))
        assert released.epoch(loader) == stored("draws")["loader, epoch 2"][1:]
