"""An indexed file is read without opening its container. The truth is a plain sequential decode."""

import contextlib
import os

import av
import numpy as np
import pytest

import sureframe
from sureframe.media.container import sample_table
from sureframe.media.container.demuxer import Demuxer
from sureframe.storage.local_file import OpenFile

import kinds
import numbered
from truth import DEGRADED, GOOD, REAL, rgb, sequential, shown, write, write_tar

OPTIONS = {"layout": "THWC", "backends": ["pyav"], "isolate": False, "workers": 1}
FORMATS = [
    ("mp4", "libx264"),
    ("mp4", "libx265"),
    ("mp4", "libsvtav1"),
    ("mp4", "libvpx-vp9"),
    ("matroska", "libx264"),
    ("matroska", "libsvtav1"),
    ("webm", "libvpx"),
    ("webm", "libvpx-vp9"),
    ("avi", "mpeg4"),
    ("avi", "libx264"),
]
IN_THIN_CONTAINERS = [
    path
    for folder in (GOOD, DEGRADED, REAL)
    for path in sorted(folder.glob("*"))
    if path.suffix in (".mp4", ".mov", ".mkv", ".webm", ".avi") and path.stat().st_size < 120_000
]


@contextlib.contextmanager
def no_container(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(av, "open", lambda *_, **__: pytest.fail("a container was opened"))
        yield


def read(source, frames, folder, **options):
    """A new decoder keeps nothing open, and loads the index from the folder."""
    with sureframe.Decoder(index_cache=folder / "index", **OPTIONS, **options) as decoder:
        return decoder.sample(source, frames)


def pixels_of(data):
    return np.stack([rgb(frame) for frame in sequential(data)])


@pytest.mark.parametrize(("container", "codec"), FORMATS)
def test_an_indexed_file_is_read_without_its_container(tmp_path, monkeypatch, container, codec):
    data = numbered.encode(container, codec, 24, gop=8, bframes=2, size=(72, 128))
    truth = pixels_of(data)
    path = write(tmp_path / "video", data)
    read(path, [0], tmp_path)
    with no_container(monkeypatch):
        for frames in ([23], [15, 7, 8], [0], list(range(24))):
            assert np.array_equal(read(path, frames, tmp_path).frames, truth[frames])


def test_a_member_of_a_tar_is_read_without_its_container(tmp_path, monkeypatch):
    members = {f"{clip}.mp4": numbered.encode(clip=clip, size=(72, 128)) for clip in range(2)}
    shard = write_tar(tmp_path / "a.tar", members)
    with sureframe.VideoDataset(str(shard), [33], index_cache=tmp_path / "index", **OPTIONS) as dataset:
        dataset[1]
        with no_container(monkeypatch):
            assert shown(dataset[1]["frames"]) == [(33, 1)]


@pytest.mark.parametrize("path", IN_THIN_CONTAINERS, ids=lambda path: path.name)
def test_scaled_pixels_and_masks_are_those_that_demuxing_gives(tmp_path, monkeypatch, path):
    """Scaling depends on tags that may be only in the container, such as the matrix and the chroma siting."""
    with monkeypatch.context() as patch:
        patch.setattr(Demuxer, "setup", lambda demuxer: None)
        try:
            demuxed = read(path, 5, tmp_path / "demuxed", size=40)
        except sureframe.VideoError:
            pytest.skip("it holds no video")
    for _ in ("cold", "warm"):
        clip = read(path, 5, tmp_path, size=40)
        assert (clip.info, clip.warnings) == (demuxed.info, demuxed.warnings)
        assert clip.mask.equal(demuxed.mask)
        assert clip.frames[clip.mask].equal(demuxed.frames[clip.mask])


@pytest.mark.parametrize("by_table", [False, True])
@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9", "libsvtav1"])
def test_a_zeroed_sector_is_masked_and_the_other_gops_are_exact(tmp_path, monkeypatch, codec, by_table):
    noise = np.random.default_rng(0).integers(256, size=(40, 64, 64, 3), dtype=np.uint8)
    data = numbered.encode("mp4", codec, bframes=0, size=(64, 64), picture=noise.__getitem__)
    at, size = numbered.packet_spans(data)[30]
    assert size > 1024
    path = write(tmp_path / "a.mp4", numbered.overwrite(data, at + 256, bytes(512)))
    monkeypatch.setattr(sample_table, "is_worthwhile", lambda demuxer: by_table)
    truth = pixels_of(data)
    assert np.array_equal(read(path, [12], tmp_path).frames, truth[[12]])
    for _ in ("finding the damage", "knowing it"):
        clip = read(path, [5, 25, 30, 35], tmp_path)
        assert clip.mask.tolist() == [True, True, False, False]
        assert np.array_equal(clip.frames[:2], truth[[5, 25]])
        assert clip.warnings


@pytest.mark.parametrize(
    ("container", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")]
)
class TestAFileThatChanges:
    @pytest.fixture
    def versions(self, tmp_path, container, codec):
        """The path of an indexed file, and the bytes of another video."""
        old = numbered.encode(container, codec, 30, clip=1, size=(72, 128), muxing=kinds.FASTSTART)
        new = numbered.encode(container, codec, 36, clip=2, size=(72, 128), gop=7, muxing=kinds.FASTSTART)
        path = write(tmp_path / "video", old)
        assert shown(read(path, [25], tmp_path).frames) == [(25, 1)]
        return path, new

    def test_is_indexed_again_though_it_has_its_old_date(self, tmp_path, versions):
        path, new = versions
        before = path.stat()
        path.write_bytes(new)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert shown(read(path, [25, 35], tmp_path).frames) == [(25, 2), (35, 2)]

    def test_gives_the_frames_that_remain_after_a_cut(self, tmp_path, versions):
        path, _ = versions
        path.write_bytes(kinds.cut(path.read_bytes(), 22))
        clip = read(path, [15, 28], tmp_path)
        assert (clip.mask.tolist(), clip.info.truncated) == ([True, False], True)
        assert shown(clip.frames[:1]) == [(15, 1)]

    def test_in_the_middle_of_a_read_is_read_again_and_not_blamed(self, tmp_path, monkeypatch, versions):
        path, new = versions
        fetch = OpenFile.fetch
        pending = [new]

        def rewriting(file, at, count):
            if at > 0 and pending:
                path.write_bytes(pending.pop())
            return fetch(file, at, count)

        monkeypatch.setattr(OpenFile, "fetch", rewriting)
        with sureframe.Decoder(index_cache=tmp_path / "index", **OPTIONS) as decoder:
            clip = decoder.sample(path, [5, 25])
            assert (shown(clip.frames), clip.warnings) == ([(5, 2), (25, 2)], ())
            assert decoder.quarantine.entries(None) == []
