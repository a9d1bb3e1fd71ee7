"""Indexes are reused while a file is unchanged, and the cache's own faults fail nothing."""

import contextlib
import dataclasses
import os
import pickle
import random

import numpy as np
import pytest

import sureframe
from sureframe.media.container.demuxer import StreamLimits
from sureframe.media.container.packets import Packets
from sureframe.media.decode.video import Video
from sureframe.media.index import cache, eviction
from sureframe.media.index.differences import CHUNK
from sureframe.runtime import workers
from sureframe.storage.block_cache import BlockCache
from sureframe.storage.heartbeat import Heartbeat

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
    monkeypatch.setattr(workers._state, "indexes", cache.IndexCache())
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
    assert sureframe.probe(GOOD / "vp9.webm", index_cache=tmp_path, isolate=False).num_frames == 40
    assert (stored, builds) == ([1], [])


def on_disk(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*.index"))


@pytest.fixture
def index():
    data = (GOOD / "h264.mp4").read_bytes()
    content = BlockCache(lambda at, count: data[at : at + count], len(data), Heartbeat(), remote=False)
    with contextlib.closing(Video(content, StreamLimits())) as video:
        return video.index


def test_workers_keep_the_cache_within_the_bound_that_the_environment_gives(tmp_path, monkeypatch):
    monkeypatch.setenv(eviction.VARIABLE, "40kB")
    video, other = (GOOD / "vp9_two_frames.webm").read_bytes(), write(tmp_path / "ab" / "notes.index", b"")
    with sureframe.Decoder(index_cache=tmp_path, workers=2, backends="pyav") as decoder:
        assert decoder.sample_batch([video + bytes(number) for number in range(40)], 1).ok.all()
    assert 20_000 < on_disk(tmp_path) <= 40_000
    assert other.exists()


def test_the_entries_used_longest_ago_go_first(tmp_path, monkeypatch, index):
    for age, key in enumerate("dcba", 1):
        cache.IndexCache().put(tmp_path, key, "", index)
        os.utime(cache._path(tmp_path, key), (0, 10_000 - age))
    left = write(tmp_path / "00" / ".0123abcd.part", b"")
    os.utime(left, (0, 0))
    cache.IndexCache().get(tmp_path, "a", "")
    monkeypatch.setenv(eviction.VARIABLE, "16KiB")
    cache.IndexCache().put(tmp_path, "e", "", index)
    assert [key for key in "abcde" if cache.IndexCache().get(tmp_path, key, "")] == ["a", "d", "e"]
    assert not left.exists()


def test_a_cache_that_is_trimmed_in_parts_stays_near_its_bound(tmp_path, monkeypatch, index):
    monkeypatch.setattr(eviction, "_LEAST_SHARE", 1 << 19)
    monkeypatch.setattr(eviction, "_random", random.Random(0))
    monkeypatch.setenv(eviction.VARIABLE, "2MiB")
    indexes = cache.IndexCache()
    for number in range(800):
        indexes.put(tmp_path, str(number), "", index)
    assert 3 << 19 < on_disk(tmp_path) <= 2 << 20


@pytest.mark.parametrize(
    ("text", "size"), [("", 5 << 30), ("0", 0), ("1.5 GB", 15 * 10**8), ("2mib", 2 << 20)]
)
def test_the_bound_is_a_size(monkeypatch, text, size):
    monkeypatch.setenv(eviction.VARIABLE, text)
    assert eviction.bound() == size


def test_a_bound_that_is_no_size_is_refused_by_name(monkeypatch):
    monkeypatch.setenv(eviction.VARIABLE, "lots")
    with pytest.raises(ValueError, match="SUREFRAME_INDEX_CACHE_SIZE='lots'"):
        sureframe.Decoder()


def test_a_long_index_survives_the_cache_and_a_pickle(tmp_path, index):
    rng, count = np.random.default_rng(0), 2 * CHUNK + 1
    wide = rng.integers(-(2**63), 2**63 - 1, count)
    narrow = [np.cumsum(rng.integers(-limit, limit, count)) for limit in (129, 2**15 + 1, 2**31 + 1)]
    narrow[0][:2] = -(2**63)
    packets = Packets(wide, *narrow, np.zeros(count, np.int64))
    long = dataclasses.replace(index, packets=packets, state=np.full(CHUNK, 2), packet_of=np.arange(count))
    cache.IndexCache().put(tmp_path, "key", "", long)
    for found in (cache.IndexCache().get(tmp_path, "key", ""), pickle.loads(pickle.dumps(long))):
        np.testing.assert_equal(dataclasses.asdict(found), dataclasses.asdict(long))


@pytest.mark.parametrize("name", ["h264_open_gop.mp4", "vp9.webm", "h264_raw.h264"])
def test_an_index_built_in_small_pieces_is_the_same(monkeypatch, name):
    expected = sureframe.sample(GOOD / name, 13, index_cache=False, isolate=False, backends="pyav")
    for limit in (
        "media.container.column._MOST_LISTED",
        "media.container.packets._MOST_CELLS",
        "media.index.frame_index.CHUNK",
    ):
        monkeypatch.setattr(f"sureframe.{limit}", 3)
    monkeypatch.setattr("sureframe.media.index.packet_scan._KEPT_PACKETS", 3)
    found = sureframe.sample(GOOD / name, 13, index_cache=False, isolate=False, backends="pyav")
    assert (found.info, numbers(found.frames)) == (expected.info, found.indices.tolist())
