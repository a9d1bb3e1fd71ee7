"""The quarantine ledger: shared, durable, and quick to forgive a file that changes."""

import io
import json
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import av
import pytest

import sureframe
from sureframe.audit.report.findings import Findings
from sureframe.ledger import entry as entry_module
from sureframe.reading.video_read import VideoRead

from truth import BROKEN, GOOD, cli, python, write

STORED = Path(__file__).parents[1] / "stored"
OTHER_AV = entry_module.DECODER.replace(f"av {av.__version__}", "av 1.0")
SECOND_RELEASE = f"sureframe 0.1.0, av {av.__version__}, ffmpeg {av.ffmpeg_version_info}, rules 2"


def reason(source, folder, **options):
    with sureframe.Decoder(quarantine=folder, crop=8, **options) as decoder:
        (error,) = decoder.sample_batch([source], 1).errors
    return error and error.reason


@pytest.fixture
def opened(monkeypatch):
    """A list that grows by one whenever a worker is asked to open a file."""
    calls, begin = [], VideoRead.begin
    monkeypatch.setattr(VideoRead, "begin", lambda *given: calls.append(1) or begin(*given))
    return calls


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_known_bad_file_is_skipped_unopened_by_later_runs(tmp_path, opened, events, as_bytes):
    source = (BROKEN / "zeros.mp4").read_bytes() if as_bytes else BROKEN / "zeros.mp4"
    watching = sureframe.Quarantine(tmp_path)
    assert source not in watching
    assert [reason(source, tmp_path) for _ in range(3)] == ["not_video"] * 3
    assert (len(opened), len(events("quarantined")), source in watching) == (1, 1, True)
    (entry,) = watching.entries()
    assert (entry.status, entry.reason, entry.source in watching) == ("quarantined", "not_video", True)


def test_a_relative_path_and_an_absolute_one_share_a_verdict(tmp_path, monkeypatch):
    monkeypatch.chdir(BROKEN)
    reason("./empty.mp4", tmp_path)
    assert BROKEN / "empty.mp4" in sureframe.Quarantine(tmp_path)


def test_a_changed_file_is_tried_again_even_with_its_old_size_and_mtime(tmp_path, opened):
    video = (GOOD / "h264.mp4").read_bytes()
    path, ledger = write(tmp_path / "a.mp4", bytes(len(video))), sureframe.Quarantine(tmp_path / "q")
    assert reason(path, ledger) == "not_video"
    path.chmod(0o600)
    assert (reason(path, ledger), len(opened)) == ("not_video", 1), "its content is the same"
    then = path.stat()
    path.write_bytes(video)
    os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))
    assert path not in ledger
    assert (reason(path, ledger), ledger.entries()) == (None, [])


def test_a_verdict_lapses_with_the_decoders_version_and_on_release(tmp_path, opened, monkeypatch):
    path, ledger = BROKEN / "unknown_codec.mkv", sureframe.Quarantine(tmp_path)
    reason(path, tmp_path)
    assert (ledger.release(path), ledger.release(path), path in sureframe.Quarantine(tmp_path)) == (
        True,
        False,
        False,
    )
    reason(path, tmp_path)
    monkeypatch.setattr(entry_module, "DECODER", "a later one")
    reason(path, tmp_path)
    assert len(opened) == 3


def test_a_release_outranks_a_verdict_from_a_fast_clock(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() + 3600)
        reason(b"", tmp_path)
    sureframe.Quarantine(tmp_path).release(b"")
    assert sureframe.Quarantine(tmp_path).entries() == []


def test_eight_writers_killed_at_random_lose_no_acknowledged_record(tmp_path):
    code = """
        import itertools, os
        from sureframe.ledger.ledger import Entry, Quarantine
        ledger = Quarantine(sys.argv[1])
        for number in itertools.count():
            name = f"/{os.getpid()}/{number}"
            ledger.record(Entry(source=name, status="quarantined", reason="empty"))
            os.write(1, f"{name}\\n".encode())
    """
    writers = [subprocess.Popen(python(code, tmp_path), stdout=subprocess.PIPE, text=True) for _ in range(8)]
    acknowledged, rng = set(), random.Random(0)
    for writer in writers:
        acknowledged.update(writer.stdout.readline() for _ in range(rng.randint(1, 300)))
        writer.kill()
        acknowledged.update(writer.stdout)
        writer.communicate()
    assert {name.strip() for name in acknowledged} <= {
        entry.source for entry in sureframe.Quarantine(tmp_path).entries()
    }


def test_torn_foreign_and_newer_lines_harm_nothing(tmp_path, events):
    reason(BROKEN / "empty.mp4", tmp_path)
    (file,) = tmp_path.iterdir()
    line = file.read_bytes()
    newer = json.dumps(json.loads(line) | {"version": 99, "status": "ok", "time": 9e9}).encode()
    later = line.replace(b"empty.mp4", b"later.mp4")
    file.write_bytes(b"\xff\0junk\n[]\n" + b'{"version":1}\n' + newer + b"\n" + line + later[:50])
    ledger = sureframe.Quarantine(tmp_path)
    assert (len(ledger.entries()), len(events("newer_format_skipped"))) == (1, 1)
    with file.open("ab") as rest:
        rest.write(later[50:])
    assert len(ledger.entries()) == 2


@pytest.mark.parametrize("fault", ["blocked", "full"])
def test_an_unwritable_ledger_gives_one_warning_and_the_job_goes_on(
    tmp_path, events, opened, monkeypatch, fault
):
    folder = write(tmp_path / "file", b"") / "q" if fault == "blocked" else tmp_path
    if fault == "full":
        monkeypatch.setattr(
            "sureframe.ledger.journal.open", lambda *_: io.FileIO("/dev/full", "a"), raising=False
        )
    sources = [BROKEN / "empty.mp4", BROKEN / "zeros.mp4", GOOD / "h264.mp4"]
    with sureframe.Decoder(quarantine=folder, index_cache=False) as decoder:
        for _ in range(2):
            assert decoder.sample_batch(sources, 1).ok.tolist() == [False, False, True]
    assert (len(events("ledger_unwritable")), len(opened)) == (1, 4)


def test_a_running_reader_sees_what_another_process_finds(tmp_path):
    ledger = sureframe.Quarantine(tmp_path)
    for name in ("empty.mp4", "zeros.mp4"):
        assert BROKEN / name not in ledger
        subprocess.run(
            python(
                "import sureframe; sureframe.probe(sys.argv[1], quarantine=sys.argv[2])",
                BROKEN / name,
                tmp_path,
            ),
            capture_output=True,
        )
        assert BROKEN / name in ledger


def test_version_1_ledgers_and_scans_open_whole(tmp_path):
    """tests/stored holds what released versions wrote. Its files are never edited."""
    folder = shutil.copytree(STORED / "v1", tmp_path / "q")
    entries = sureframe.Quarantine(folder).entries(None)
    assert [(entry.source, entry.status, entry.reason) for entry in entries] == [
        ("/data/cat/cut.mp4", "degraded", "truncated"),
        ("/data/cat/page.mp4", "quarantined", "not_video"),
        ("/data/dog/absent.mp4", "unreachable", "missing"),
    ]
    assert Findings(folder).summary()["counts"] == {
        "ok": 1,
        "degraded": 1,
        "quarantined": 1,
        "unreachable": 1,
        "failed": 0,
    }


def test_a_relative_path_that_looks_like_a_file_objects_name_is_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "<b>.mp4").write_bytes(b"")
    with sureframe.Decoder(isolate=False) as decoder:
        with pytest.raises(sureframe.VideoError):
            decoder.probe("<b>.mp4")
        assert "<b>.mp4" in decoder.quarantine


def stored_as(folder, change):
    for path in folder.glob("ledger-*.jsonl"):
        path.write_text(
            "".join(json.dumps(change(json.loads(line))) + "\n" for line in path.read_text().splitlines())
        )


@pytest.mark.parametrize(
    ("decoder", "name", "holds"),
    [
        (entry_module.DECODER.replace(sureframe.__version__, "9.9", 1), "unknown_codec.mkv", True),
        (OTHER_AV, "unknown_codec.mkv", False),
        (entry_module.DECODER.replace("ffmpeg ", "ffmpeg 0."), "unknown_codec.mkv", False),
        *(
            (OTHER_AV, name, True)
            for name in ("empty.mp4", "zeros.mp4", "web_page.mp4", "cut_before_index.mp4")
        ),
        (SECOND_RELEASE, "unknown_codec.mkv", True),
        (entry_module.DECODER + "9", "zeros.mp4", False),
        (f"sureframe 0.1.0, av {av.__version__}", "zeros.mp4", True),
        (f"sureframe 0.1.0, av {av.__version__}", "unknown_codec.mkv", True),
    ],
)
def test_a_verdict_lapses_with_the_decoder_or_its_rules_alone(tmp_path, opened, decoder, name, holds):
    reason(BROKEN / name, tmp_path, isolate=False)
    stored_as(tmp_path, lambda record: record | {"decoder": decoder})
    ledger = sureframe.Quarantine(tmp_path)
    assert (BROKEN / name in ledger, ledger.has_lapsed(ledger.entries()[0])) == (holds, not holds)
    reason(BROKEN / name, tmp_path, isolate=False)
    assert (len(opened), BROKEN / name in ledger) == (2 - holds, True)


@pytest.mark.parametrize(
    ("cause", "message", "holds"),
    [
        ("crash", "the decoder was killed by SIGKILL", False),
        ("crash", "the decoder was killed by SIGSEGV", True),
        ("timeout", "the decoder made no progress for 60 s", False),
        (
            "damaged",
            "no frame can be decoded: the h264 decoder says: Invalid data found when processing input",
            False,
        ),
        ("damaged", "the MP4's structure breaks off before its index (moov)", True),
        ("unsupported_codec", "this FFmpeg build has no decoder for the video's codec", False),
        ("too_large", "frames of 1280x720 are over max_pixels=200704", False),
        ("too_large", "frames of 16384x8704 are over max_pixels=67108864", False),
        ("too_large", "frames of 9000x9000 are over max_pixels=67108864", True),
    ],
)
def test_only_those_verdicts_of_the_release_lapse_that_it_also_gave_to_good_files(
    tmp_path, cause, message, holds
):
    reason(BROKEN / "zeros.mp4", tmp_path, isolate=False)
    then = {"decoder": f"sureframe 0.1.0, av {av.__version__}", "reason": cause, "message": message}
    stored_as(tmp_path, lambda record: record | then)
    assert (BROKEN / "zeros.mp4" in sureframe.Quarantine(tmp_path)) == holds


@pytest.mark.parametrize(
    ("verdict", "holds"),
    [
        ({"status": "quarantined", "reason": "too_large", "message": "over max_pixels=1000000"}, False),
        (
            {"status": "quarantined", "reason": "too_large", "message": "more than max_frames=900 frames"},
            False,
        ),
        ({"status": "quarantined", "reason": "too_large", "message": "over max_pixels=67108864"}, True),
        ({"status": "quarantined", "reason": "timeout"}, True),
        ({"status": "degraded", "reason": "damaged", "terms": {"max_pixels": 5000}}, False),
        ({"status": "degraded", "reason": "damaged", "terms": {"max_pixels": 67108864}}, True),
        ({"status": "degraded", "reason": "truncated", "container": "asf"}, True),
        ({"status": "ok", "container": "asf"}, False),
        ({"status": "ok", "container": "mpegts"}, False),
        ({"status": "ok", "container": "mov"}, True),
    ],
)
def test_the_second_releases_verdicts_hold_unless_it_could_be_wrong_in_them(verdict, holds):
    assert entry_module.same_rules(verdict | {"decoder": SECOND_RELEASE}) == holds


def test_a_change_in_the_middle_ends_a_verdict_even_with_the_old_mtime(tmp_path):
    path = write(tmp_path / "a.mp4", bytes(100_000))
    reason(path, tmp_path / "q", isolate=False)
    then = path.stat()
    path.write_bytes(bytes(50_000) + b"x" + bytes(49_999))
    os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))
    assert path not in sureframe.Quarantine(tmp_path / "q")


def test_the_commands_leave_out_verdicts_that_have_lapsed(tmp_path):
    paths = {name: write(tmp_path / f"{name}.mp4", b"<html>") for name in ("same", "mended", "deleted")}
    for path in (*paths.values(), tmp_path / "arrived.mp4"):
        reason(path, tmp_path / "q", isolate=False)
    paths["deleted"].unlink()
    for name in ("mended", "arrived"):
        write(tmp_path / f"{name}.mp4", GOOD / "h264.mp4")
    holding = [str(paths["deleted"]), str(paths["same"])]
    listed = cli("quarantine", "list", tmp_path / "q", "--status", "all", "--json")
    assert [entry["source"] for entry in json.loads(listed.stdout)] == holding
    assert "2 with a lapsed verdict" in listed.stderr
    assert json.loads(cli("quarantine", "release", tmp_path / "q", "--all", "--json").stdout) == {
        "released": holding
    }
