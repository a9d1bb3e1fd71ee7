"""URLs: their quoting, archives, and servers that are slow or busy."""

import functools
import io
import tarfile
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import sureframe
from sureframe.storage import retry

import numbered
from servers import Server
from truth import GOOD, eventually, numbers, shown, write

H264, HEVC = ((GOOD / name).read_bytes() for name in ("h264.mp4", "hevc.mp4"))


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.mark.parametrize("name", ["a b.mp4", "a%20b.mp4", "é#?.mp4"])
def test_a_file_uri_may_be_quoted_or_not(tmp_path, name):
    path = write(tmp_path / name, H264)
    assert {sureframe.probe(url).num_frames for url in (path.as_uri(), f"file://{path}")} == {40}


def test_names_under_an_http_root_and_signatures_reach_the_server_as_they_are(server):
    targets = {
        "a#1.mp4": "a%231.mp4",
        "why?.mp4": "why%3F.mp4",
        "b%26c.mp4?s=x%26y%2F%3A": "b%26c.mp4?s=x%26y%2F%3A",
    }
    for target in targets.values():
        server.add(target, H264)
    with sureframe.VideoDataset(
        list(targets), 1, root=server.add("", b""), crop=8, on_error="raise"
    ) as dataset:
        assert [dataset[row]["ok"] for row in range(3)] == [True] * 3


def test_a_stalled_request_is_cancelled(server):
    server.fault = lambda *_: "stall"
    with pytest.raises(sureframe.StorageError, match="gave nothing"):
        sureframe.probe(server.add("a.mp4", H264), timeout=1, retries=0)
    assert eventually(lambda: not server.stalled)


def test_a_slow_reply_that_keeps_coming_is_no_stall(server):
    server.fault = lambda *_: "trickle"  # It takes 1.6 s.
    assert sureframe.probe(server.add("a.mp4", H264), timeout=1, retries=0).num_frames == 40


@pytest.mark.parametrize("failing", [1, 2])
def test_retry_after_is_honoured(server, monkeypatch, failing):
    monkeypatch.setattr(retry, "_sleep", (waits := []).append)
    server.fault = lambda method, number: (429, {"Retry-After": 7}) if number == failing else None
    assert sureframe.probe(server.add("a.mp4", H264), index_cache=False).num_frames == 40
    assert [int(wait) for wait in waits] == [7]


def archive(kind):
    data = io.BytesIO()
    if kind.startswith("zip"):
        with zipfile.ZipFile(
            data, "w", zipfile.ZIP_DEFLATED if "deflated" in kind else zipfile.ZIP_STORED
        ) as file:
            file.writestr("filler", bytes(range(256)) * 8000)
            file.writestr("in/a.mp4", H264)
    else:
        with tarfile.open(fileobj=data, mode="w:gz" if "gz" in kind else "w") as file:
            for name, content in (("filler", bytes(2_000_000)), ("in/a.mp4", H264)):
                (member := tarfile.TarInfo(name)).size = len(content)
                file.addfile(member, io.BytesIO(content))
    return data.getvalue()


@pytest.mark.parametrize("kind", ["zip", "zip deflated", "tar", "tar gz"])
def test_a_member_of_an_archive_is_read_without_the_rest(server, tmp_path, kind):
    for place in (server.add("v", archive(kind)), write(tmp_path / "v", archive(kind))):
        assert numbers(sureframe.sample(f"{kind[:3]}://in/a.mp4::{place}", 2).frames) == [0, 39]
        with pytest.raises(sureframe.StorageError, match="missing"):
            sureframe.probe(f"{kind[:3]}://b.mp4::{place}")
    assert server.sent < 400_000


def test_a_stalled_archive_times_out_and_holds_up_no_other_url(server):
    server.fault = lambda *_: "stall" if server.targets[-1] == "/v.zip" else None
    with ThreadPoolExecutor(1) as thread:
        stalled = thread.submit(
            sureframe.probe, f"zip://a.mp4::{server.add('v.zip', b'')}", timeout=1, retries=0
        )
        eventually(lambda: server.stalled)
        assert sureframe.probe(server.add("a.mp4", H264)).num_frames == 40
        assert "gave nothing" in str(stalled.exception())


class Paged(MemoryFileSystem):
    """Caches its listing page by page, and fails once between the pages."""

    protocol, has_failed = "paged", False

    def info(self, path, **_):
        if "listing" not in self.dircache:
            self.dircache["listing"] = []
            if not self.has_failed:
                self.has_failed = True
                raise ConnectionError("the second page failed")
            self.dircache["listing"] = [path]
        if path not in self.dircache["listing"]:
            raise FileNotFoundError(path)
        return {"size": len(H264), "type": "file"}

    def cat_file(self, path, start, end):
        return H264[start:end]


def test_half_a_listing_does_not_make_a_file_missing():
    fsspec.register_implementation("paged", Paged)
    assert sureframe.probe("paged://a.mp4").num_frames == 40


def test_an_etag_that_varies_is_a_change_only_if_the_bytes_differ(server):
    # A smaller file would come in one request.
    encode = functools.partial(numbered.encode, "mpegts", frames=300, muxing={"muxrate": "2000000"})
    url = server.add("a.ts", encode())
    server.tag = lambda data: server.requests
    assert numbers(sureframe.sample(url, 2, index_cache=False).frames) == [0, 299]
    server.tag, other = zlib.crc32, encode(clip=1)
    start = server.requests
    server.fault = lambda _, number: None if number != start + 3 else server.files.update({"/a.ts": other})
    assert shown(sureframe.sample(url, 2, index_cache=False).frames) == [(0, 1), (299, 1)]


def test_links_in_a_tar_lead_to_their_members(tmp_path):
    with tarfile.open(path := tmp_path / "v.tar", "w") as tar:
        tar.add(GOOD / "h264.mp4", "in/a.mp4")
        for name, kind, target in (
            ("in/b.mp4", tarfile.SYMTYPE, "a.mp4"),
            ("c.mp4", tarfile.LNKTYPE, "in/a.mp4"),
        ):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            tar.addfile(link)
    assert [sureframe.probe(f"tar://{name}::{path}").num_frames for name in ("in/b.mp4", "c.mp4")] == [40, 40]


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_half_a_copy_of_an_archive_is_passed_over(server, tmp_path, kind):
    url, options = (
        f"{kind}://in/a.mp4::simplecache::{server.add('v', archive(kind))}",
        {"cache_storage": str(tmp_path)},
    )
    sureframe.probe(url, storage_options={"simplecache": options}, index_cache=False)
    (copy,) = tmp_path.iterdir()
    copy.write_bytes(bytes(copy.stat().st_size))
    assert sureframe.probe(url, storage_options={"simplecache": options}, index_cache=False).num_frames == 40
