"""Whatever goes wrong around an intact file, neither the ledger nor the index cache holds it against the file."""

import json
import os
import shutil
import sys
import zlib
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import sureframe
from sureframe.routing.grouping import RecentReads
from sureframe.worker.session import Session

import kinds
import numbered
from faults import Faulty
from servers import Server
from sounds import with_sound
from truth import BROKEN, GOOD, cli, numbers, python, run, shown, write

H264 = GOOD / "h264.mp4"
# Runs in each worker. It does what the script says at each of a stage's calls, and the last line repeats.
INJECTOR = """
import os, signal, sys, time, resource, errno
if "-P" in sys.orig_argv:
    sys.path[:] = __import__("json").loads(sys.orig_argv[4])
    import pkgutil
    folder = os.path.dirname(__file__)
    stage, *script = open(f"{folder}/script").read().split()
    owner, name = pkgutil.resolve_name(stage.rpartition(".")[0]), stage.rpartition(".")[2]
    real = getattr(owner, name)

    def faulty(*args, **options):
        with open(f"{folder}/calls", "ab") as calls:
            fault = script[min(calls.tell(), len(script) - 1)]
            calls.write(b".")
        if fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, fault))
        elif fault == "hang":
            time.sleep(999)
        elif fault == "slow":
            time.sleep(0.5)
        elif fault == "ulimit":
            resource.setrlimit(resource.RLIMIT_AS, (1, resource.RLIM_INFINITY))
        elif fault != "fine":
            raise {"EIO": OSError(errno.EIO, "injected"), "memory": MemoryError(), "bug": AttributeError()}[fault]
        return real(*args, **options)

    setattr(owner, name, faulty)
"""
STAGES = [
    "sureframe.storage.local_file:OpenFile.fetch",
    "sureframe.media.index.cache:IndexCache.get",
    "sureframe.media.index.cache:IndexCache.put",
    "sureframe.media.container.demuxer:Demuxer.read",
    "sureframe.media.index.counting.count",
    "sureframe.media.decode.packet_decoder:PacketDecoder._decode",
    "sureframe.media.picture.convert.to_rgb",
    "sureframe.worker.arena:Arena.array",
]


@pytest.fixture
def inject(tmp_path_factory, monkeypatch):
    def start(stage, *script):
        folder = write(tmp_path_factory.mktemp("inject") / "sitecustomize.py", INJECTOR.encode()).parent
        (folder / "script").write_text(" ".join((stage, *script)))
        monkeypatch.setenv("PYTHONPATH", str(folder))
        return folder

    return start


def held_against(folder):
    """The verdicts in a folder's ledger, and the damage in its cached indexes."""
    verdicts = sureframe.Quarantine(folder).entries(("quarantined", "degraded"))
    bodies = (zlib.decompress(path.read_bytes().partition(b"\n")[2]) for path in folder.rglob("*.index"))
    infos = [json.loads(body.partition(b"\n")[0])["info"] for body in bodies]
    return verdicts + [info for info in infos if info["damaged_frames"] or info["truncated"]]


@settings(max_examples=16)
@given(
    st.sampled_from(["h264.mp4", "h264_raw.h264", "vp9.webm"]),
    st.sampled_from(STAGES),
    st.lists(
        st.sampled_from(
            ["fine", "SIGKILL", "SIGTERM", "SIGBUS", "SIGSTOP", "ulimit", "EIO", "memory", "bug"]
        ),
        min_size=1,
        max_size=3,
    ),
)
@example("h264.mp4", STAGES[5], ["SIGKILL"])
@example("h264.mp4", STAGES[3], ["SIGKILL", "SIGSEGV"])
@example("h264.mp4", STAGES[5], ["SIGSEGV"])  # The installation is broken, and crashes on every file.
def test_no_fault_of_the_environment_is_stored_against_a_sound_file(inject, name, stage, script):
    folder = inject(stage, *script)
    options = {"quarantine": folder, "index_cache": folder, "timeout": 0.7, "retries": 1, "backends": "pyav"}
    with sureframe.Decoder(**options) as decoder:
        batch = decoder.sample_batch([GOOD / name], [3, 29])
    assert not isinstance(batch.errors[0], sureframe.VideoError)
    assert not batch.ok[0] or (numbers(batch.frames[0]), batch.mask.all()) == ([3, 29], True)
    assert held_against(folder) == []


def in_one_request(folder, monkeypatch, **options):
    """A batch of three clips, which share their first request."""
    monkeypatch.setattr(RecentReads, "reads_in", lambda *_: 3)
    paths = [write(folder / f"{clip}.mp4", numbered.encode(clip=clip, frames=4)) for clip in range(3)]
    with sureframe.Decoder(backends="pyav", workers=1, quarantine=folder, **options) as decoder:
        return decoder.sample_batch(paths, [2])


@pytest.mark.parametrize(
    ("alone", "ok"),
    [("fine fine fine", True), ("fine SIGSEGV fine fine", True), ("fine SIGSEGV SIGSEGV fine", False)],
)
def test_a_lost_request_is_held_against_none_of_its_reads(inject, monkeypatch, alone, ok):
    script = ["fine", "SIGSEGV", *alone.split()]
    folder = inject("sureframe.worker.decoding:PlanDecoder.decode", *script)
    batch = in_one_request(folder, monkeypatch)
    assert batch.ok.tolist() == [True, ok, True]
    assert shown(batch.frames[batch.ok, 0]) == [(2, clip) for clip in range(3) if batch.ok[clip]]
    assert [entry.source for entry in held_against(folder)] == ([] if ok else [str(folder / "1.mp4")])
    assert len((folder / "calls").read_text()) == len(script)


def test_each_read_of_a_request_has_its_own_deadline(inject, monkeypatch, events):
    folder = inject("sureframe.worker.decoding:PlanDecoder.decode", "slow")
    assert in_one_request(folder, monkeypatch, timeout=1.2).ok.all()
    assert events("worker_lost") == []


def test_audio_that_crashes_every_worker_costs_no_frame(inject, tmp_path):
    folder = inject("sureframe.media.audio.decoding.decode", "SIGSEGV")
    with sureframe.Decoder(audio=4000, quarantine=folder) as decoder:
        clip = decoder.sample(write(tmp_path / "a.mp4", with_sound("mp4", "aac")), [3, 29])
    assert (numbers(clip.frames), clip.audio.any().item()) == ([3, 29], False)
    assert "SIGSEGV" in clip.warnings[0]
    assert held_against(folder) == []


@pytest.mark.parametrize("container", ["mp4", "h264"])
def test_an_allocation_that_fails_inside_ffmpeg_is_not_damage(tmp_path, container):
    large = numbered.encode(container, frames=3, size=(2160, 3840), options={"preset": "ultrafast"})
    code = """
        import resource, psutil, structlog, sureframe
        from truth import GOOD
        for spare in (5, 20, 35, 50, 900):
            limit = psutil.Process().memory_info().vms + (spare << 20)
            sureframe.probe(GOOD / "h264.mp4", isolate=False, index_cache=False)
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
            try:
                print(sureframe.probe(sys.argv[1], isolate=False, on_damage="reject", quarantine=sys.argv[2],
                                      index_cache=sys.argv[2]).num_frames)
            except sureframe.SureframeError as error:
                print(error.reason)
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    """
    found = run(python(code, write(tmp_path / "a", large), tmp_path)).stdout.split()
    assert (set(found), held_against(tmp_path)) == ({"out_of_memory", "3"}, [])


@pytest.mark.parametrize("stage", STAGES[1:3])
def test_a_sample_goes_on_without_an_index_cache_that_hangs(inject, events, stage):
    folder = inject(stage, "hang")
    with sureframe.Decoder(quarantine=folder, index_cache=folder, timeout=1, workers=1) as decoder:
        assert [numbers(decoder.sample(H264, [number]).frames) for number in (3, 4)] == [[3], [4]]
    assert (len(events("index_cache_stalled")), (folder / "calls").read_text(), held_against(folder)) == (
        1,
        ".",
        [],
    )


def test_a_pipe_in_the_index_cache_is_replaced(tmp_path):
    sureframe.probe(H264, index_cache=tmp_path)
    (entry,) = tmp_path.rglob("*.index")
    entry.unlink()
    os.mkfifo(entry)
    assert (sureframe.probe(H264, index_cache=tmp_path, isolate=False).num_frames, entry.is_file()) == (
        40,
        True,
    )


def test_an_output_that_hangs_is_not_the_sources_fault(inject, tmp_path):
    folder = inject("av.open", "fine", "hang")  # The source is opened first, and then the output.
    result = sureframe.prepare(H264, tmp_path, timeout=1, quarantine=folder, index_cache=False)
    assert (result.counts["failed"], result.reasons) == (1, {"unreachable": 1})
    assert sureframe.Quarantine(folder).entries(None) == []


def test_an_upgrade_under_a_running_job_is_named_and_blames_no_file(tmp_path):
    package = shutil.copytree(Path(sureframe.__file__).parent, tmp_path / "site" / "sureframe")
    code = """
        import pathlib, sureframe
        from truth import GOOD
        decoder = sureframe.Decoder(quarantine=sys.argv[1])
        decoder.probe(GOOD / "h264.mp4")
        (pathlib.Path(sureframe.__file__).parent / "version.py").write_text("__version__ = '99.0'")
        decoder.close()
        try:
            decoder.probe(GOOD / "h264.mp4")
        except sureframe.BackendError as error:
            print(error)
    """
    said = run(python(code, tmp_path), env={**os.environ, "PYTHONPATH": str(package.parent)}).stdout
    assert "sureframe 99.0" in said
    assert "restart the job" in said
    assert held_against(tmp_path) == []


@pytest.mark.parametrize("zeros_from", [0, 3000])
def test_half_a_download_in_a_caching_layer_is_no_evidence(tmp_path, zeros_from):
    data = (GOOD / "h264_gop_2.mkv").read_bytes()
    options = {"storage_options": {"simplecache": {"cache_storage": str(tmp_path / "copies")}}}
    with Server() as server:
        url = "simplecache::" + server.add("a.mkv", data)
        sureframe.probe(url, index_cache=False, **options)
        (copy,) = (tmp_path / "copies").iterdir()
        copy.write_bytes(data[:zeros_from].ljust(len(data), b"\0"))
        clip = sureframe.sample(url, 40, quarantine=tmp_path, index_cache=tmp_path, **options)
        assert (numbers(clip.frames), clip.warnings, held_against(tmp_path)) == (list(range(40)), (), [])
        with pytest.raises(sureframe.VideoError, match="zeros"):
            sureframe.probe("simplecache::" + server.add("b.mkv", bytes(99)), quarantine=tmp_path, **options)
        assert len(held_against(tmp_path)) == 1


def test_a_verdict_is_for_the_file_that_a_link_led_to_when_it_was_opened(tmp_path, monkeypatch):
    link, handle = tmp_path / "a.mp4", Session.handle
    link.symlink_to(BROKEN / "zeros.mp4")

    def then_repoint(*args):
        answer = handle(*args)
        link.unlink()
        link.symlink_to(H264)
        return answer

    monkeypatch.setattr(Session, "handle", then_repoint)
    with pytest.raises(sureframe.VideoError):
        sureframe.probe(link, quarantine=tmp_path, isolate=False)
    assert held_against(tmp_path) == []


@pytest.mark.parametrize("in_place", [True, False])
def test_a_file_replaced_between_indexing_and_decoding_is_read_anew(tmp_path, in_place):
    path, other = write(tmp_path / "a.mp4", H264), GOOD / "hevc.mp4"

    def replace_once(info):
        if info.codec == "h264":
            write(path if in_place else tmp_path / "new", other).replace(path)
        return [3, 29]

    backend = Faulty(tmp_path, *(["fine"] if in_place else ["killed", "fine"]))
    clip = sureframe.sample(path, replace_once, backends=[backend], quarantine=tmp_path, index_cache=tmp_path)
    assert shown(clip.frames) == [(3, kinds.clip_id(other.name)), (29, kinds.clip_id(other.name))]
    assert (clip.info.codec, held_against(tmp_path)) == ("hevc", [])


def test_windows_never_mix_two_versions_of_a_file(tmp_path):
    one, other = (
        numbered.encode("avi", "huffyuv", 150, clip=n, size=(48, 64), pix_fmt="yuv422p") for n in (1, 2)
    )
    path = write(tmp_path / "a.avi", one)
    with sureframe.Decoder(backends=[backend := Faulty(tmp_path, "fine")]) as decoder:
        windows = decoder.windows(path, 4)
        next(windows)
        write(tmp_path / "new", other).replace(path)
        os.kill(backend.calls[0], 9)
        with pytest.raises(sureframe.StorageError, match="changed"):
            for clip in windows:
                assert {clip_id for _, clip_id in shown(clip.frames)} == {1}


def test_a_file_that_grows_while_it_is_read_is_still_sampled(tmp_path):
    path = write(tmp_path / "a.ts", GOOD / "hevc.ts")

    def append(info):
        with path.open("ab") as file:
            file.write(b"\x47\x1f\xff\x10".ljust(188, b"\xff"))
        return [3, 29]

    assert numbers(sureframe.sample(path, append).frames) == [3, 29]


@pytest.mark.parametrize("fault", ["profile", "killed", "bad_alloc"])
def test_a_scan_keeps_a_file_that_a_backend_or_the_machine_failed_on(tmp_path, fault):
    data = write(tmp_path / "data" / "a.mp4", H264).parent
    counts = sureframe.scan(data, tmp_path / "q", backends=[Faulty(tmp_path, fault)]).counts
    assert (counts["failed"], counts["quarantined"], held_against(tmp_path / "q")) == (1, 0, [])
    if fault == "profile":
        flags = ["--clean-manifest", tmp_path / "clean.csv", "--html", tmp_path / "a.html"]
        cli("report", tmp_path / "q", *flags, "--unchecked", "keep")
        assert "a.mp4" in (tmp_path / "clean.csv").read_text()
        assert sureframe.scan(data, tmp_path / "q").counts["ok"] == 1


def test_a_limit_typed_as_a_pixel_budget_blames_no_file(tmp_path):
    with pytest.raises(sureframe.VideoError, match="size=PixelBudget"):
        sureframe.sample(H264, 1, max_pixels=16 * 28 * 28, quarantine=tmp_path)
    assert held_against(tmp_path) == []


@pytest.mark.parametrize("page", [b"<html>Sign in", b'{"login": true}', b""])
def test_a_redirect_to_a_login_page_is_storages_fault(tmp_path, page):
    with Server() as server:
        url, target = server.add("a.mp4", b""), server.add("login", page)
        server.fault = lambda *_: (302, {"Location": target}) if server.targets[-1] == "/a.mp4" else None
        with pytest.raises(sureframe.StorageError, match=r"redirected.*unreachable"):
            sureframe.probe(url, quarantine=tmp_path)
        server.add("login", H264.read_bytes())
        assert (sureframe.probe(url, quarantine=tmp_path).num_frames, held_against(tmp_path)) == (40, [])


def test_workers_that_are_killed_as_they_start_are_started_again(tmp_path, monkeypatch):
    script = f"""#!/bin/sh
        printf . >> "$0.tries"
        [ $(wc -c < "$0.tries") -gt 4 ] || kill -9 $$
        exec {sys.executable} "$@"
    """
    write(tmp_path / "python", script.encode()).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with sureframe.Decoder() as decoder:
        assert numbers(decoder.sample(H264, [5]).frames) == [5]
