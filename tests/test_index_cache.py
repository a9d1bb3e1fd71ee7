"""Indexes are reused while a file is unchanged, and the cache's own faults fail nothing."""

import contextlib
import os

import pytest

import sureframe
from sureframe.decode.video import Video
from sureframe.engine import workers
from sureframe.index import cache

import kinds
from truth import DEGRADED, GOOD, needs_dali, numbers, shown, write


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


@pytest.mark.parametrize("change", [-1, 1])
def test_an_entry_with_other_rules_is_rebuilt(tmp_path, monkeypatch, builds, change):
    with monkeypatch.context() as other:
        other.setattr(cache, "_RULES", cache._RULES + change)
        expected = sureframe.probe(GOOD / "h264.mp4", index_cache=tmp_path, isolate=False)
    monkeypatch.setattr(workers._state, "indexes", cache.IndexCache())
    builds.clear()
    assert sureframe.probe(GOOD / "h264.mp4", index_cache=tmp_path, isolate=False) == expected
    assert builds == [1]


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
