"""Indexes are reused while a file is unchanged, and the cache's own faults fail nothing."""

import contextlib
import os
import zlib
from pathlib import Path

import pytest

import sureframe
from sureframe.decode.video import Video
from sureframe.engine import workers
from sureframe.index import cache, counting

import kinds
from truth import DEGRADED, GOOD, needs_dali, numbers, shown, with_false_keyframe, write


@pytest.fixture
def builds(monkeypatch):
    """A list that grows by one whenever an index is built in this process."""
    built, build = [], Video._build
    monkeypatch.setattr(Video, "_build", lambda video, **options: built.append(1) or build(video, **options))
    monkeypatch.setattr(workers._state, "indexes", cache.IndexCache())
    return built


@pytest.mark.parametrize(
    "path", [GOOD / "h264_open_gop.mp4", GOOD / "h264_raw.h264", DEGRADED / "lost_frame.mp4"]
)
def test_an_index_built_by_one_process_serves_another(tmp_path, builds, path):
    first = sureframe.sample(path, 13, index_cache=tmp_path)
    second = sureframe.sample(path, 13, index_cache=tmp_path, isolate=False)
    assert builds == []
    assert (second.info, second.mask.tolist()) == (first.info, first.mask.tolist())
    assert second.frames.equal(first.frames)


def test_a_replaced_file_is_indexed_again_even_with_its_old_size_and_mtime(tmp_path):
    one, other = (
        (GOOD / name).read_bytes().ljust(30000, b"\0") for name in ("h264.mp4", "h264_edit_list.mp4")
    )
    path = write(tmp_path / "a.mp4", one)
    assert sureframe.probe(path).num_frames == 40
    then = path.stat()
    path.write_bytes(other)
    os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))
    assert shown(sureframe.sample(path, [0]).frames) == [(13, kinds.clip_id("h264_edit_list.mp4"))]


@pytest.mark.parametrize(
    "spoil", [lambda data: b"", lambda data: data[:-9], lambda data: data[:60] + b"x" + data[61:]]
)
def test_a_damaged_entry_is_rebuilt(tmp_path, builds, spoil):
    sureframe.probe(GOOD / "hevc.mp4", index_cache=tmp_path)
    (entry,) = tmp_path.rglob("*.index")
    sound = entry.read_bytes()
    entry.write_bytes(spoil(sound))
    assert numbers(sureframe.sample(GOOD / "hevc.mp4", [33], index_cache=tmp_path, isolate=False).frames) == [
        33
    ]
    assert (builds, entry.read_bytes()) == ([1], sound)


def test_a_version_1_entry_opens_whole(monkeypatch):
    monkeypatch.setattr(cache.av, "__version__", "18.1.1")
    index = cache._parse((Path(__file__).with_name("stored") / "v1.index").read_bytes(), "stamp")
    assert (index.info.num_frames, index.info.codec, len(index.checksums)) == (40, "h264", 40)
    assert index.state.nonzero()[0].tolist() == list(range(14, 20))
    assert index.timeline.seconds(index.packet_of).tolist() == [number / 25 for number in range(40)]


def as_by_rules(folder, rules):
    (entry,) = folder.rglob("*.index")
    magic, _, body = entry.read_bytes().partition(b"\n")
    entry.write_bytes(magic + b"\n" + zlib.compress(zlib.decompress(body).replace(b'"rules": 4, ', rules)))


@pytest.mark.parametrize("has_placeholder", [False, True])
def test_an_entry_from_the_second_rules_is_rebuilt_only_if_it_lists_a_false_keyframe(
    tmp_path, monkeypatch, builds, has_placeholder
):
    path = write(tmp_path / "a", with_false_keyframe()) if has_placeholder else GOOD / "h264_mid_gop.ts"
    with monkeypatch.context() as earlier:
        earlier.setattr(counting, "_unconfirmed", lambda *_: [])
        sureframe.probe(path, index_cache=tmp_path, isolate=False)
    as_by_rules(tmp_path, b'"rules": 2, ')
    monkeypatch.setattr(workers._state, "indexes", cache.IndexCache())
    sureframe.probe(path, index_cache=tmp_path, isolate=False)
    assert len(builds) == 1 + has_placeholder


@pytest.mark.parametrize(
    ("rules", "name", "rebuilt"),
    [
        (None, "h264.mp4", 0),
        (None, "h264_raw.h264", 0),
        (None, "h264_mid_gop.ts", 1),  # A packet gave no frame.
        (3, "h264_mid_gop.ts", 0),
        (3, "mjpeg.avi", 1),
        (3, "mpeg4_b_frames.mp4", 1),
        (3, "h264_open_gop.mp4", 1),
        (3, "mpeg4.avi", 0),
        (3, "h264.mp4", 0),
        (3, "hevc_open_gop.mkv", 0),
    ],
)
def test_an_entry_from_earlier_rules_is_rebuilt_only_if_they_may_have_missed_something(
    tmp_path, builds, rules, name, rebuilt
):
    expected = sureframe.probe(GOOD / name, index_cache=tmp_path)
    as_by_rules(tmp_path, b'"rules": %d, ' % rules if rules else b"")
    assert sureframe.probe(GOOD / name, index_cache=tmp_path, isolate=False) == expected
    assert len(builds) == rebuilt


def test_an_unwritable_cache_still_serves_from_memory(tmp_path, builds):
    blocked = write(tmp_path / "file", b"") / "cache"
    for _ in range(2):
        assert numbers(
            sureframe.sample(GOOD / "hevc.mp4", [33], index_cache=blocked, isolate=False).frames
        ) == [33]
    assert builds == [1]


def test_memory_holds_only_the_latest_indexes(tmp_path, builds, monkeypatch):
    monkeypatch.setattr(cache, "_MEMORY_ROWS", 200)
    blocked = write(tmp_path / "file", b"") / "cache"
    for name in ("h264.mp4", "hevc.mp4", "vp9.webm", "vp9.webm", "h264.mp4"):
        sureframe.probe(GOOD / name, index_cache=blocked, isolate=False)
    assert len(builds) == 4


@pytest.mark.parametrize("request_", [[33], [400]])
@pytest.mark.parametrize("first", ["pyav", pytest.param("dali-cpu", marks=needs_dali)])
def test_a_sample_stores_its_index_once_whoever_decodes_and_even_if_nobody_does(
    tmp_path, builds, monkeypatch, request_, first
):
    stored, serialise = [], cache._serialise
    monkeypatch.setattr(cache, "_serialise", lambda *args: stored.append(1) or serialise(*args))
    options = {"index_cache": tmp_path, "isolate": False, "backends": first}
    with contextlib.suppress(IndexError):
        sureframe.sample(GOOD / "vp9.webm", request_, **options)
    monkeypatch.setattr(workers._state, "indexes", cache.IndexCache())
    builds.clear()
    assert sureframe.probe(GOOD / "vp9.webm", **options).num_frames == 40
    assert (stored, builds) == ([1], [])
