"""A remote file is fetched in few requests, which overlap and hold little more than the frames need."""

import functools
import io
import threading
import zipfile

import av
import fsspec
import numpy as np
import pytest
from fsspec.spec import AbstractBufferedFile

import sureframe

import numbered
from servers import S3Server, Server
from truth import numbers

FRAMES = [33, 70, 111, 155, 199, 232, 277, 319]
read = functools.partial(sureframe.sample, layout="THWC", backends=["pyav"], isolate=False)


@functools.cache
def large(container="mp4", *, faststart=False):
    """19 MB, most of it filler NAL units."""

    def padded(packet, _):
        other = av.Packet(bytes(packet) + (60_002).to_bytes(4) + b"\x0c" + b"\xff" * 60_000 + b"\x80")
        other.pts, other.dts, other.duration = packet.pts, packet.dts, packet.duration
        other.time_base, other.is_keyframe = packet.time_base, packet.is_keyframe
        return other

    return numbered.remux(
        numbered.encode(frames=320), container, padded, {"movflags": "faststart"} if faststart else None
    )


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.mark.parametrize("faststart", [False, True])
def test_eight_frames_take_at_most_twelve_requests(server, tmp_path, faststart):
    url = server.add("a.mp4", data := large(faststart=faststart))
    for _ in ("cold", "indexed"):
        server.requests = server.sent = 0
        assert numbers(read(url, FRAMES, index_cache=tmp_path).frames) == FRAMES
        assert server.requests <= 12
        assert server.sent < 0.4 * len(data)


@pytest.mark.parametrize("isolate", [False, True])
def test_the_requests_for_the_runs_overlap(server, tmp_path, isolate):
    url, together = server.add("a.mp4", large()), threading.Barrier(4, timeout=20)
    sureframe.probe(url, index_cache=tmp_path)

    def wait_for_others(method, number):
        if 4 <= number < 8:
            together.wait()

    server.requests, server.fault = 0, wait_for_others
    assert numbers(read(url, FRAMES, index_cache=tmp_path, isolate=isolate, retries=0).frames) == FRAMES
    assert not together.broken


def test_an_indexed_matroska_file_is_read_by_its_runs(server, tmp_path):
    url = server.add("a.mkv", data := large("matroska"))
    sureframe.probe(url, index_cache=tmp_path)
    assert server.requests <= 6
    server.requests = server.sent = 0
    assert numbers(read(url, FRAMES, index_cache=tmp_path).frames) == FRAMES
    assert server.requests <= 14
    assert server.sent < 0.4 * len(data)


@pytest.mark.parametrize("fault", [503, "drop"])
def test_one_failed_request_among_several_is_tried_again(server, fault):
    server.fault = lambda method, number: fault if number == 8 else None
    assert numbers(read(server.add("a.mp4", large()), FRAMES, index_cache=False).frames) == FRAMES


def test_a_lasting_failure_among_them_blames_no_file(server, tmp_path):
    server.fault = lambda method, number: 403 if number >= 8 else None
    with pytest.raises(sureframe.StorageError):
        read(server.add("a.mp4", large()), FRAMES, index_cache=False, quarantine=tmp_path)
    assert sureframe.Quarantine(tmp_path).entries() == []


def test_a_stored_zip_member_costs_about_the_bytes_of_the_loose_file(server):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("other.mp4", large()[:999_999])
        archive.writestr("a.mp4", large())
    read(server.add("a.mp4", large()), FRAMES, index_cache=False)
    loose, server.sent = server.sent, 0
    clip = read(f"zip://a.mp4::{server.add('a.zip', packed.getvalue())}", FRAMES, index_cache=False)
    assert numbers(clip.frames) == FRAMES
    assert server.sent <= 1.1 * loose


def test_a_file_system_s_own_read_ahead_is_off():
    fetched = []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(len(data := large()[start:end]))
            return data

    class ReadingAhead(fsspec.AbstractFileSystem):
        def info(self, path):
            return {"name": path, "size": len(large()), "type": "file"}

        def _open(self, path, mode="rb", **_):
            return File(self, path, mode)

    fsspec.register_implementation("ahead", ReadingAhead)
    assert numbers(read("ahead://a.mp4", FRAMES).frames) == FRAMES
    assert np.sum(fetched) < 0.4 * len(large())


def test_a_server_may_limit_the_size_of_a_range(server):
    server.longest_range = 3_000_000
    assert (
        numbers(read(server.add("a.mkv", large("matroska")), FRAMES, index_cache=False, retries=0).frames)
        == FRAMES
    )


def test_a_slow_s3_server_gets_as_few_requests():
    with S3Server() as s3:
        bucket = fsspec.filesystem("s3", skip_instance_cache=True, **s3.access)
        bucket.mkdir("slow")
        bucket.pipe("slow/a.mp4", large())
        s3.requests, s3.latency = 0, 0.02
        assert numbers(read("s3://slow/a.mp4", FRAMES, storage_options=s3.access).frames) == FRAMES
        assert s3.requests <= 12
