"""Sources of every kind, and storage that fails: it is retried, and never blamed on the file."""

import errno
import io
import os
import socket
import tarfile

import fsspec
import numpy as np
import pytest

import sureframe
from sureframe.storage import retry
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import LocalFile

import kinds
import numbered
from servers import S3Server, Server
from truth import BROKEN, GOOD, numbers, python, run, shown, write

H264 = (GOOD / "h264.mp4").read_bytes()


@pytest.fixture(scope="module")
def large():
    noise = np.random.default_rng(0).integers(0, 255, (36, 256, 3), np.uint8)

    def picture(number):
        return np.vstack((numbered.draw(number)[:108], np.roll(noise, 77 * number**2)))

    return numbered.encode(frames=900, picture=picture, options={"preset": "ultrafast", "crf": "10"})


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(retry, "_sleep", lambda seconds: None)


@pytest.fixture
def server():
    with Server() as running:
        yield running


class Flaky(io.RawIOBase):
    """Fails ``times`` times, on reading past the first block."""

    def __init__(self, data, times, code=errno.EIO):
        self._file, self.times, self._code = io.BytesIO(data), times, code
        self.seek, self.tell, self.seekable = self._file.seek, self._file.tell, self._file.seekable

    def read(self, count):
        if self.tell() > 100_000 and self.times:
            self.times -= 1
            raise OSError(self._code, os.strerror(self._code))
        return self._file.read(min(count, 50_000))


@pytest.mark.parametrize("isolate", [True, False])
def test_every_kind_of_source_gives_the_same_frames(server, isolate):
    path = GOOD / "h264.mp4"
    fsspec.filesystem("memory").pipe("/a.mp4", H264)
    reading, writing = os.pipe()
    os.write(writing, H264)
    os.close(writing)
    with path.open("rb") as file, open(reading, "rb") as pipe, sureframe.Decoder(isolate=isolate) as decoder:
        flaky = Flaky(H264, 0)
        flaky.seek(11)
        sources = [str(path), H264, bytearray(H264), io.BytesIO(H264), file, pipe, flaky, flaky]
        batch = decoder.sample_batch(
            [*sources, f"file://{path}", "memory://a.mp4", server.add("a", H264)], [3, 38]
        )
    assert [numbers(frames) for frames in batch.frames] == [[3, 38]] * 11
    assert flaky.tell() == 11


def test_a_url_is_read_by_range(server, large):
    assert numbers(sureframe.sample(server.add("a.mp4", large), 2).frames) == [0, 899]
    assert server.sent < len(large) / 4


def test_a_server_that_ignores_ranges_is_read_once(server, large):
    server.ranges = False
    assert numbers(sureframe.sample(server.add("a.mp4", large), 2).frames) == [0, 899]
    assert server.sent == len(large)


@pytest.mark.parametrize("fault", [500, 503, 429, "drop", "stall"])
@pytest.mark.parametrize("requests", [(1, 2), (3,)])
def test_passing_http_faults_are_retried(server, large, fault, requests):
    server.fault = lambda method, number: fault if number in requests else None
    clip = sureframe.sample(server.add("a.mp4", large), 3, timeout=1, index_cache=False, isolate=False)
    assert (numbers(clip.frames), clip.warnings) == ([0, 449, 899], ())


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_read_that_fails_midway_is_not_a_truncated_file(server, large, tmp_path, container):
    url = server.add("a", numbered.remux(large, container))
    server.fault = lambda method, number: 503 if number > 2 else None
    options = {"retries": 1, "quarantine": tmp_path / "q", "index_cache": tmp_path / "cache"}
    with pytest.raises(sureframe.StorageError, match=r"HTTP 503 \(tried 2 times\)"):
        sureframe.sample(url, 8, **options)
    ledger = sureframe.Quarantine(tmp_path / "q")
    assert [(entry.status, entry.reason) for entry in ledger.entries(None)] == [
        ("unreachable", "unreachable")
    ]
    server.fault = lambda method, number: None
    assert sureframe.sample(url, 8, **options).info.num_frames == 900
    assert ledger.entries("unreachable") == []


@pytest.mark.parametrize(("status", "reason"), [(404, "missing"), (403, "unreachable")])
def test_a_lasting_refusal_is_not_retried(server, events, status, reason):
    server.fault = lambda method, number: status
    with pytest.raises(sureframe.StorageError) as caught:
        sureframe.sample(server.add("a.mp4", H264), 1)
    assert (caught.value.reason, events("storage_retry")) == (reason, [])


def test_a_refused_connection_is_unreachable_not_missing():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    with socket.socket() as bound:  # Ours, and not listening.
        bound.bind(("127.0.0.1", port))
        with pytest.raises(sureframe.StorageError, match=r"tried 2 times.*unreachable"):
            sureframe.probe(f"http://127.0.0.1:{port}/a.mp4", retries=1)


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
def test_a_file_objects_errors_are_retried_and_then_reported(large, code):
    assert numbers(sureframe.sample(Flaky(large, 2, code), 2).frames) == [0, 899]
    with pytest.raises(sureframe.StorageError, match=os.strerror(code)):
        sureframe.sample(Flaky(large, 99, code), 2, retries=1)


def test_a_local_files_errors_are_retried(large, tmp_path, monkeypatch, events):
    failures, pread = [errno.EIO, errno.ESTALE], os.pread

    def flaky(descriptor, count, at):
        if at > 100_000 and failures:
            raise OSError(failures.pop(), "injected")
        return pread(descriptor, count, at)

    monkeypatch.setattr(os, "pread", flaky)
    clip = sureframe.sample(write(tmp_path / "a.mp4", large), 2, isolate=False)
    assert (numbers(clip.frames), clip.warnings, len(events("storage_retry"))) == ([0, 899], (), 2)


def test_a_stalled_local_read_is_storages_fault(tmp_path):
    stall = b"import os, sys, time\nif '-P' in sys.orig_argv: os.pread = lambda *_: time.sleep(999)\n"
    code = """
        import sureframe
        try:
            sureframe.probe(sys.argv[1], timeout=0.5, retries=0, index_cache=False)
        except sureframe.SureframeError as error:
            print(type(error).__name__, error.reason)
    """
    environment = {**os.environ, "PYTHONPATH": str(write(tmp_path / "sitecustomize.py", stall).parent)}
    assert run(python(code, GOOD / "h264.mp4"), env=environment).stdout.split() == [
        "StorageError",
        "unreachable",
    ]


def test_missing_paths_are_reported_but_not_quarantined(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    with sureframe.Decoder(quarantine=tmp_path / "q", crop=8) as decoder:
        errors = decoder.sample_batch([tmp_path / "absent.mp4", tmp_path, tmp_path / "pipe.mp4"], 1).errors
        assert {(type(error), error.reason) for error in errors} == {(sureframe.StorageError, "missing")}
        assert (len(decoder.quarantine.entries("unreachable")), decoder.quarantine.entries()) == (3, [])


def test_credentials_reach_neither_logs_nor_errors_nor_the_ledger(server, tmp_path, events):
    server.add("bad.mp4", (BROKEN / "zeros.mp4").read_bytes())
    base = f"http://alice:hunter2@127.0.0.1:{server.server_port}"
    urls = [f"{base}/{name}?v=1&X-Amz-Signature=hunter3&token=hunter4" for name in ("bad.mp4", "absent.mp4")]
    with sureframe.Decoder(quarantine=tmp_path, crop=8) as decoder:
        errors = decoder.sample_batch(urls, 1).errors
        assert ([error.reason for error in errors], urls[0] in decoder.quarantine) == (
            ["not_video", "missing"],
            True,
        )
    said = f"{errors}{list(map(str, errors))}{events('quarantined')}{events('unreachable')}"
    said += "".join(path.read_text() for path in tmp_path.iterdir())
    assert ("hunter" in said, "alice" in said, "bad.mp4?v=1" in said) == (False, False, True)


def test_s3(large, tmp_path):
    with S3Server() as s3:
        access = s3.access
        bucket = fsspec.filesystem("s3", skip_instance_cache=True, **access)
        bucket.mkdir("videos")
        bucket.pipe({"videos/a.mp4": large, "videos/b.mp4": b"<html>"})
        urls = [f"s3://videos/{name}.mp4" for name in "abc"]
        with sureframe.Decoder(storage_options=access, quarantine=tmp_path) as decoder:
            batch = decoder.sample_batch(urls, 2)
            assert [error and error.reason for error in batch.errors] == [None, "not_video", "missing"]
            assert numbers(batch.frames[0]) == [0, 899]
            bucket.pipe("videos/b.mp4", H264)
            assert numbers(decoder.sample(urls[1], 2).frames) == [0, 39], (
                "a changed object gets a new attempt"
            )


def test_a_worker_reads_a_byte_range_of_a_file_and_blames_only_that_range(tmp_path):
    with tarfile.open(archive := tmp_path / "shard.tar", "w") as tar:
        for path in (GOOD / "h264.mp4", BROKEN / "zeros.mp4", GOOD / "hevc.mp4"):
            tar.add(path, path.name)
    with tarfile.open(archive) as tar:
        members = [LocalFile(str(archive), RetryPolicy(), one.offset_data, one.size) for one in tar]
    with sureframe.Decoder(size=(72, 128)) as decoder:
        batch = decoder.sample_batch(members, [7])
        assert [entry.source for entry in decoder.quarantine.entries()] == [members[1].key]
    assert shown(batch.frames[batch.ok][:, 0]) == [(7, kinds.clip_id(n)) for n in ("h264.mp4", "hevc.mp4")]
    assert batch.errors[1].source == f"{archive} at byte {members[1].local.offset}"
