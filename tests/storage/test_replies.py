"""Only a complete, successful reply is a file's content, and a reply's length and slowness have limits."""

import gzip
import io
import itertools
import time

import fsspec
import pytest

import sureframe
from sureframe.storage import retry
from sureframe.storage.network import replies

import numbered
from servers import S3Server, Server
from truth import GOOD, numbers, python, run, shown

H264 = (GOOD / "h264.mp4").read_bytes()
LONG = {kind: numbered.encode(kind, frames=60) for kind in ("mp4", "matroska")}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retry, "_sleep", lambda seconds: None)
    with Server() as running:
        yield running


@pytest.fixture
def decoder(tmp_path):
    options = {"index_cache": tmp_path / "index", "quarantine": tmp_path / "q"}
    with sureframe.Decoder(isolate=False, retries=1, timeout=1, backends="pyav", **options) as running:
        yield running


def refusal(decoder, url):
    """The message of the error, which must blame the storage and not the file."""
    with pytest.raises(sureframe.StorageError) as caught:
        decoder.sample(url, 2)
    assert caught.value.reason == "unreachable"
    assert [entry.status for entry in decoder.quarantine.entries(None)] == ["unreachable"]
    return caught.value.message


def chunked(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@pytest.mark.parametrize("status", [201, 202, 203, 204, 205, 206, 300, 302, 304])
@pytest.mark.parametrize("methods", [["HEAD", "GET"], ["GET"]])
def test_a_reply_that_is_no_error_and_not_the_file_is_tried_again(server, decoder, status, methods):
    body = b"" if status in (204, 205, 304) else b'{"state": "pending"}'
    url = server.add("a.mp4", H264)
    server.fault = lambda method, _: (
        (status, {"Content-Length": len(body)}, [body]) if method in methods else None
    )
    assert "tried 2 times" in refusal(decoder, url)
    server.fault = lambda *_: None
    assert numbers(decoder.sample(url, 2).frames) == [0, 39]


@pytest.mark.parametrize("kind", LONG)
@pytest.mark.parametrize("share", [0, 0.7])
@pytest.mark.parametrize("framing", ["closed", "chunked", "gzip"])
def test_a_reply_with_no_length_counts_only_if_it_is_whole(server, decoder, kind, share, framing):
    data = LONG[kind]
    headers = {}
    if framing == "chunked":
        data = chunked(data) + chunked(b"")
        headers = {"Transfer-Encoding": "chunked"}
    if framing == "gzip":
        data = gzip.compress(data)
        headers = {"Content-Encoding": "gzip", "Content-Length": len(data)}
    url = server.add("a", None)
    server.fault = lambda *_: (200, headers, [data[: int(share * len(data))]])
    refusal(decoder, url)
    server.fault = lambda *_: (200, headers, [data])
    assert numbers(decoder.sample(url, 2).frames) == [0, 59]


def test_a_reply_with_no_length_that_is_cut_once_is_fetched_again(server, decoder):
    data = numbered.encode("mpegts", frames=60)
    cut = data[: len(data) // 376 * 188]  # It looks like a whole, shorter video.
    server.fault = lambda _, number: (200, {}, [cut if number <= 4 else data])
    assert numbers(decoder.sample(server.add("a", None), 2).frames) == [0, 59]


def test_a_bad_file_is_still_quarantined_if_its_reply_is_known_to_be_whole(server, decoder):
    whole = {
        "/chunked": (200, {"Transfer-Encoding": "chunked"}, [chunked(b"<html>"), chunked(b"")]),
        "/empty": (200, {"Content-Length": 0}, []),
    }
    server.fault = lambda *_: whole[server.targets[-1]]
    for name in ("chunked", "empty"):
        with pytest.raises(sureframe.VideoError):
            decoder.probe(server.add(name, None))
    assert [entry.reason for entry in decoder.quarantine.entries()] == ["not_video", "empty"]


@pytest.mark.parametrize("length", [20, len(H264) // 2, len(H264) - 1, len(H264) + 1, 10**6])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_wrong_length_from_head_blames_the_server(server, decoder, length, ranges):
    server.ranges = ranges
    server.fault = lambda method, _: (200, {"Content-Length": length}) if method == "HEAD" else None
    assert f"length as {length} bytes" in refusal(decoder, server.add("a.mp4", H264))


def test_a_length_that_was_wrong_only_once_costs_nothing(server, decoder):
    server.fault = lambda _, number: (200, {"Content-Length": 99}) if number == 1 else None
    assert numbers(decoder.sample(server.add("a.mp4", H264), 2).frames) == [0, 39]


def test_a_range_from_another_place_is_not_the_files_content(server, decoder):
    headers = {"Content-Length": len(H264), "Content-Range": f"bytes 1-{len(H264)}/{len(H264)}"}
    server.fault = lambda method, _: (206, headers, [H264[1:] + b"\0"]) if method == "GET" else None
    assert "from byte 1" in refusal(decoder, server.add("a.mp4", H264))


def drip():
    while True:
        time.sleep(0.02)
        yield b"\0"


@pytest.mark.parametrize("headers", [{}, {"Content-Length": 10**6}])
def test_a_server_that_drips_is_refused(server, decoder, headers):
    server.fault = lambda *_: (200, headers, drip())
    assert "limit of 1 KiB a second" in refusal(decoder, server.add("a.mp4", None))


def test_ranges_of_one_byte_are_a_drip_too(server, decoder):
    server.longest_range = 1
    server.latency = 0.02
    assert "limit of 1 KiB a second" in refusal(decoder, server.add("a.mp4", H264))


def test_an_endless_reply_is_refused_under_a_cap_on_memory_and_time(server, tmp_path):
    code = """
        import resource, signal
        import sureframe
        signal.alarm(100)
        resource.setrlimit(resource.RLIMIT_DATA, (800 << 20, 800 << 20))
        try:
            sureframe.probe(sys.argv[1], isolate=False)
        except sureframe.StorageError as error:
            print(error)
    """
    server.fault = lambda *_: (200, {}, itertools.repeat(bytes(1 << 20)))
    assert "limit of 1 GiB" in run(python(code, server.add("a.mp4", None))).stdout


@pytest.mark.parametrize(
    ("prefix", "status", "headers", "limits", "said"),
    [
        ("", 200, {"Content-Length": 1 << 40}, {}, "limit of 64 GiB"),
        ("", 200, {}, {"unstated_seconds": 0.1}, "limit of 0.1 s"),
        ("", 200, {"Transfer-Encoding": "chunked"}, {"unstated_bytes": 1 << 23}, "states no length"),
        ("simplecache::", 200, {}, {"unstated_bytes": 1 << 23}, "states no length"),
    ],
)
def test_other_replies_with_no_end(server, decoder, monkeypatch, prefix, status, headers, limits, said):
    monkeypatch.setattr(replies, "LIMITS", replies.ReplyLimits(**limits))
    server.fault = lambda *_: (status, headers, itertools.repeat(chunked(bytes(1 << 16))))
    assert said in refusal(decoder, prefix + server.add("a.mp4", None))


@pytest.mark.parametrize("status", [200, 206])
def test_a_reply_is_read_no_further_than_the_files_length(server, decoder, status):
    server.fault = lambda method, _: (status, {}, itertools.repeat(H264)) if method == "GET" else None
    refusal(decoder, server.add("a.mp4", H264))


class Listed(fsspec.AbstractFileSystem):
    """Answers from the listing that it has kept, as most file systems do."""

    protocol = "listed"
    data = b""
    sent = slice(None)

    def ls(self, path, **_):
        found = {"name": "clips/a.mp4", "type": "file", "size": len(self.data), "etag": hash(self.data)}
        return self.dircache.setdefault("clips", [found])

    def _open(self, path, mode="rb", **_):
        return io.BytesIO(self.data[self.sent])


def test_a_short_read_from_another_file_system_is_not_the_files_end(decoder, monkeypatch):
    fsspec.register_implementation("listed", Listed, clobber=True)
    monkeypatch.setattr(Listed, "data", H264)
    monkeypatch.setattr(Listed, "sent", slice(1000))
    assert "sent 1000 bytes" in refusal(decoder, "listed://clips/a.mp4")


def replaced_after_a_listing(url, put, listing, tmp_path, **options):
    """The clip id and last frame number read after each of several videos has taken the object's place."""
    found = []
    caches = {"frame_cache": tmp_path / "frames", "index_cache": tmp_path / "index"}
    with sureframe.Decoder(isolate=False, **caches, **options) as decoder:
        for clip, frames in enumerate((20, 40, 10)):
            put(numbered.encode(frames=frames, clip=clip))
            found.append(shown(decoder.sample(url, 2).frames)[1])
            listing()
        assert decoder.quarantine.entries(None) == []
    return found


def test_an_object_that_is_replaced_after_a_listing_is_read_as_it_now_is(tmp_path, monkeypatch):
    fsspec.register_implementation("listed", Listed, clobber=True)
    found = replaced_after_a_listing(
        "listed://clips/a.mp4",
        lambda data: monkeypatch.setattr(Listed, "data", data),
        lambda: fsspec.filesystem("listed").ls("clips"),
        tmp_path,
    )
    assert found == [(19, 0), (39, 1), (9, 2)]


def test_so_is_one_in_s3(tmp_path, monkeypatch):
    with S3Server() as s3:
        writer = fsspec.filesystem("s3", skip_instance_cache=True, **s3.access)
        writer.mkdir("listed")
        shared = fsspec.filesystem("s3", **s3.access)
        monkeypatch.setattr(fsspec.core, "url_to_fs", lambda url, **_: (shared, url.removeprefix("s3://")))
        found = replaced_after_a_listing(
            "s3://listed/a.mp4",
            lambda data: writer.pipe("listed/a.mp4", data),
            lambda: shared.ls("listed"),
            tmp_path,
        )
    assert found == [(19, 0), (39, 1), (9, 2)]
