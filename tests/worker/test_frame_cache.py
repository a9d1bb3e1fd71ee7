"""The frame cache gives back the same bytes, or decodes again."""

import errno
import os
import threading
from pathlib import Path

import av
import pytest
import torch

import sureframe
from sureframe import FrameCache
from sureframe.media.index import cache as index_cache
from sureframe.storage.build import BUILD
from sureframe.worker import cached_frames
from sureframe.worker.frame_cache.folder import BoundedFolder

import numbered
from faults import Faulty
from servers import Server
from sounds import with_sound
from truth import DEGRADED, GOOD, numbers, python, run, shown, with_empty_sample, write, write_tar

VIDEO = GOOD / "h264.mp4"


def read(cache, source=VIDEO, sampler=4, **options):
    """The clip, and whether the cache gave it."""
    with sureframe.Decoder(
        **{"frame_cache": cache, "isolate": False, "backends": ["pyav"], **options}
    ) as decoder:
        return decoder.sample(source, sampler), bool(decoder.stats.samples["frame_cache"])


def entries(folder):
    return sorted(Path(folder).glob("*/*.frames"))


def facts(clip):
    tensors = clip.frames, clip.indices, clip.timestamps, clip.mask, clip.audio
    return [None if one is None else (one.dtype, one.tolist()) for one in tensors], clip.info, clip.backend


@pytest.mark.parametrize("part", [sureframe.__version__, av.__version__, av.ffmpeg_version_info])
def test_neither_cache_outlives_an_upgrade(tmp_path, monkeypatch, part):
    assert part in BUILD
    read(tmp_path / "frames", index_cache=tmp_path / "index")
    (index,) = tmp_path.rglob("*.index")
    before = index.read_bytes()
    monkeypatch.setattr(cached_frames, "_BUILD", BUILD.replace(part, "99"))
    monkeypatch.setattr(index_cache, "BUILD", BUILD.replace(part, "99"))
    # Under another name, the folder's entries are not in memory, as in a new process.
    (tmp_path / "link").symlink_to(tmp_path / "index")
    _, was_cached = read(tmp_path / "frames", index_cache=tmp_path / "link")
    assert not was_cached
    assert index.read_bytes() != before


def test_each_option_has_its_own_entry_with_what_decoding_gives(tmp_path):
    source = write(tmp_path / "a.mp4", with_sound("mp4", "aac"))
    changes = [
        {},
        {"size": 24},
        {"size": (24, 24)},
        {"size": (24, 24), "fit": "pad"},
        {"size": 24, "crop": 16},
        {"size": 24, "antialias": False},
        {"size": 24, "interpolation": "bicubic"},
        {"size": 24, "layout": "CTHW"},
        {"size": sureframe.PixelBudget(800)},
        {"size": lambda info: 20},
        {"size": lambda info: 22},
        {"dtype": torch.float32},
        {"audio": 4000},
        {"audio": 8000},
        {"tolerance": 0.5},
        {"sampler": [3, 1]},
        {"sampler": sureframe.Timestamps([1, 99])},
        {"sampler": sureframe.Timestamps([1, 99]), "short": "zeros"},
        {"sampler": sureframe.Views(sureframe.Uniform(2), 2)},
        {"sampler": lambda info: [7]},
        {"sampler": lambda info: [8]},
        {"source": VIDEO, "audio": 8000},
        {"source": VIDEO.read_bytes()},
    ]
    for change in changes:
        options = {"source": source, "sampler": 2, **change}
        expected = facts(read(None, **options)[0])
        for is_second in (False, True):
            clip, was_cached = read(tmp_path / "cache", **options)
            assert (was_cached, facts(clip) == expected) == (is_second, True), change
            clip.frames.zero_()


def test_a_loader_s_second_epoch_decodes_nothing_and_keeps_segments_apart(tmp_path):
    rows = [{"path": str(VIDEO), "start": start, "end": start + 0.5} for start in (0, 0.5, 1)]

    def epoch(decoded_by):
        with sureframe.VideoDataset(
            rows, 2, crop=32, start="start", end="end", frame_cache=tmp_path
        ) as dataset:
            batches = list(sureframe.VideoLoader(dataset, 2))
            assert dataset.decoder.stats.samples == {decoded_by: 3}
            return [(batch.indices.tolist(), batch.frames.tolist()) for batch in batches]

    assert epoch("pyav") == epoch("frame_cache")
    assert len(entries(tmp_path)) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": sureframe.Window(2)},
        {"sampler": sureframe.Window(2, seed=1)},
        {"sampler": lambda info: sureframe.Window(2)},
        {"sampler": lambda info, row, rng: [rng.integers(40)]},
        {"size": lambda info, row, rng: rng.integers(16, 32)},
        {"source": sorted(DEGRADED.iterdir())[0], "on_damage": "salvage", "sampler": 40},
    ],
)
def test_random_draws_and_damaged_files_are_not_kept(tmp_path, options):
    read(tmp_path, **options)
    assert entries(tmp_path) == []


def test_a_changed_or_missing_file_is_not_served(tmp_path):
    old, new = (numbered.encode("mov", "v210", clip=clip, pix_fmt="yuv422p10le", frames=2) for clip in (1, 2))
    path = write(tmp_path / "a.mov", old)
    before = path.stat()
    read(tmp_path, path, [1], layout="THWC")
    os.utime(write(path, new), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shown(read(tmp_path, path, [1], layout="THWC")[0].frames) == [(1, 2)]
    path.unlink()
    with pytest.raises(sureframe.StorageError):
        read(tmp_path, path, [1], layout="THWC")


def test_a_torn_or_damaged_entry_is_decoded_again(tmp_path):
    expected = facts(read(tmp_path, size=16)[0])
    (path,) = entries(tmp_path)
    read(tmp_path, size=16, sampler=[1, 2, 3, 4])
    whole, other = path.read_bytes(), next(one for one in entries(tmp_path) if one != path).read_bytes()
    flipped = [
        numbered.overwrite(whole, at, bytes([whole[at] ^ 1])) for at in (3, 17, 20, 100, len(whole) - 1)
    ]
    for data in (b"", whole[:19], whole[:23], whole[:-1], whole + b"\0", bytes(len(whole)), other, *flipped):
        path.write_bytes(data)
        clip, was_cached = read(tmp_path, size=16)
        assert (was_cached, facts(clip) == expected) == (False, True)
        assert path.read_bytes() == whole


def test_a_full_or_read_only_disk_costs_one_warning_and_leaves_nothing(tmp_path, monkeypatch, events):
    def half(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", half)
    with sureframe.Decoder(frame_cache=tmp_path, isolate=False, index_cache=False, layout="THWC") as decoder:
        assert [shown(decoder.sample(VIDEO, [frame]).frames)[0][0] for frame in (1, 2)] == [1, 2]
    assert len(events("frame_cache_unwritable")) == 1
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["usage"]


def test_a_folder_that_stalls_is_left_alone(tmp_path, monkeypatch, events):
    ended = threading.Event()
    monkeypatch.setattr(BoundedFolder, "get", lambda *_: ended.wait() and None)
    try:
        assert read(tmp_path, timeout=0.1)[0].mask.all()
    finally:
        ended.set()
    assert len(events("frame_cache_stalled")) == 1


def test_a_cache_too_small_for_an_epoch_keeps_a_steady_part_and_follows_a_new_dataset(tmp_path):
    folder = BoundedFolder(str(tmp_path), 500)

    def hits(numbers):
        names = [f"{number:040x}" for number in numbers]
        return sum(bool(folder.get(name) or folder.put(name, bytes(100))) for name in names)

    assert [hits(range(10)) for _ in range(3)] == [0, 5, 5]
    assert [hits(range(20, 24)) for _ in range(3)] == [0, 0, 4]
    assert len(entries(tmp_path)) == 5


def test_processes_that_fill_one_folder_keep_to_its_bound_and_to_their_own_files(tmp_path):
    theirs = write(tmp_path / "00" / "notes.txt", bytes(5000))
    command = python(
        """
        import os, sys
        from sureframe.worker.frame_cache.folder import BoundedFolder

        children = []
        for rank in range(4):
            if not (child := os.fork()):
                for number in range(60):
                    BoundedFolder(sys.argv[1], 2000).put(f"{rank * 30 + number:040x}", bytes(100 + number))
                os._exit(0)
            children.append(child)
        assert not any(os.waitpid(child, 0)[1] for child in children)
        """,
        tmp_path,
    )
    run(command)
    assert 1700 < sum(path.stat().st_size for path in entries(tmp_path)) <= 2000
    assert theirs.exists()


@pytest.mark.parametrize("arguments", [("",), (True,), ("s3://bucket/a",), ("a", 0), ("a", "1 GB")])
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match="max_bytes" if len(arguments) > 1 else "frame_cache"):
        FrameCache(*arguments)


def test_an_entry_is_dropped_once_any_reader_has_renumbered_its_file(tmp_path):
    path = write(tmp_path / "a.mp4", with_empty_sample())
    assert read(tmp_path, path, [2000])[0].info.num_frames == 3010
    read(None, path, [1009])
    found = [read(tmp_path, path, [2000]) for _ in range(2)]
    assert [(clip.info.num_frames, was_cached) for clip, was_cached in found] == [(3009, False), (3009, True)]


def test_members_of_archives_and_urls_are_kept(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"a.mp4": VIDEO.read_bytes()})
    with Server() as server:
        remote = server.add("a.tar", shard.read_bytes())
        for source in (
            f"tar://a.mp4::{shard}",
            f"tar://a.mp4::{remote}",
            server.add("a.mp4", VIDEO.read_bytes()),
        ):
            assert [read(tmp_path, source, size=16)[1] for _ in range(2)] == [False, True]


def test_a_devices_wrong_frames_are_never_stored(tmp_path):
    # After its first few samples, a device is only checked now and then.
    gpu = Faulty(tmp_path, *["fine"] * 10, "next_frame", name="gpu", accelerated=True)
    options = {"backends": (gpu, "pyav"), "frame_cache": tmp_path / "frames", "isolate": False}
    with sureframe.Decoder(**options) as decoder:
        for frame in [*range(12), *range(12)]:
            assert numbers(decoder.sample(VIDEO, [frame]).frames) == [frame]
        assert decoder.stats.samples == {"gpu": 10, "pyav": 2, "frame_cache": 12}
