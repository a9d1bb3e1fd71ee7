"""Describes and reads one object of an fsspec file system. Each method makes one try."""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import AsyncIterable
from typing import Any
from urllib.parse import quote, urlsplit

from sureframe.errors import Reason, StorageError
from sureframe.storage.local_file import FileVersion
from sureframe.storage.retry import changed
from sureframe.storage.stalls import StallTimer

_VERSION_FIELDS = (
    "ETag",
    "etag",
    "generation",
    "mtime",
    "LastModified",
    "Last-Modified",
    "updated",
    "created",
)
_CHUNK = 1 << 20
_LONGEST_SILENT_READ = 4 << 20
_MOST_VALIDATORS = 4
_READING_AHEAD = ("readahead", "bytes", "blockcache", "background")
_BINARY = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]|^YUV4MPEG")

Span = tuple[int, int] | None
"""The start and end of a range of bytes, or None for all of them."""


def reader_for(filesystem: Any, path: str) -> RemoteReader:
    kinds = {"HTTPFileSystem": _HttpReader, "S3FileSystem": _S3Reader}
    return kinds.get(type(filesystem).__name__, RemoteReader)(filesystem, path)


class RemoteReader:
    """For any file system. Its reads show no progress, so each counts as stalled unless it ends in time."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem, self._path = filesystem, path
        # A caching layer passes on attributes that it lacks, so the class is asked and not the object.
        self.is_async: bool = type(filesystem).async_impl and filesystem.loop is not None

    def describe(self, timer: StallTimer) -> FileVersion:
        """The size is 0 if the server doesn't give it."""
        try:
            info = self._call("info", timer)
        except FileNotFoundError:
            if not self._filesystem.dircache:
                raise
            # A listing may be old, or have been cut short by a page that failed.
            self.forget()
            info = self._call("info", timer)
        if info.get("type") == "directory":
            raise StorageError(Reason.MISSING, "there is no such file: the path is a folder")
        tag = next((str(info[field]) for field in _VERSION_FIELDS if info.get(field) is not None), None)
        return FileVersion(info.get("size") or 0, tag)

    def read(self, span: Span, timer: StallTimer) -> bytes:
        """A server that ignores ranges gives the whole object."""
        if span is None:
            return bytes(self._call("cat_file", timer))
        parts = []
        for start in range(span[0], span[1], _LONGEST_SILENT_READ):
            end = min(span[1], start + _LONGEST_SILENT_READ)
            if len(part := self._read_range(start, end, timer)) != end - start:
                return part
            parts.append(part)
        return b"".join(parts)

    def forget(self) -> None:
        """Drop the listings that the file system has cached."""
        self._filesystem.invalidate_cache()
        self._filesystem.dircache.clear()

    def _read_range(self, start: int, end: int, timer: StallTimer) -> bytes:
        import fsspec

        system = self._filesystem
        if self.is_async or type(system).cat_file is not fsspec.AbstractFileSystem.cat_file:
            return bytes(self._call("cat_file", timer, start=start, end=end))

        def read() -> bytes:
            with system.open(self._path, "rb") as file:
                # Such a file would read megabytes ahead. Not every file system takes cache_type, which turns that off.
                if getattr(getattr(file, "cache", None), "name", None) in _READING_AHEAD:
                    file.cache = fsspec.caching.BaseCache(file.blocksize, file.cache.fetcher, file.size)
                file.seek(start)
                return bytes(file.read(end - start))

        return timer.call(read)

    def _call(self, method: str, timer: StallTimer, **options: Any) -> Any:
        system = self._filesystem
        if self.is_async:
            return timer.run(getattr(system, f"_{method}")(self._path, **options), system.loop)
        return timer.call(lambda: getattr(system, method)(self._path, **options))


class _S3Reader(RemoteReader):
    _tag: str | None = None

    def read(self, span: Span, timer: StallTimer) -> bytes:
        return timer.run(self._read(span, timer), self._filesystem.loop)

    async def _read(self, span: Span, timer: StallTimer) -> bytes:
        system = self._filesystem
        bucket, key, version = system.split_path(self._path)
        options = {**system.req_kw, **_range_header(span), **({"VersionId": version} if version else {})}
        reply = await system._call_s3("get_object", Bucket=bucket, Key=key, **options)
        try:
            tag, self._tag = self._tag, reply.get("ETag")
            if tag not in (None, self._tag):
                raise changed()
            return await _collect(reply["Body"].iter_chunks(_CHUNK), timer)
        finally:
            reply["Body"].close()

    def forget(self) -> None:
        self._tag = None
        self._filesystem.invalidate_cache(self._path)


class _HttpReader(RemoteReader):
    """fsspec's own methods hide redirects, take every failure for a missing file, and requote the URL."""

    _first: tuple[Span, int] | None = None
    """The first range that was read, and its checksum."""
    _validators: set[tuple[str, str]]
    """The ETags and dates that the server has given for those same bytes."""

    def describe(self, timer: StallTimer) -> FileVersion:
        return timer.run(self._describe(timer), self._filesystem.loop)

    def read(self, span: Span, timer: StallTimer) -> bytes:
        return timer.run(self._read(span, timer), self._filesystem.loop)

    def forget(self) -> None:
        self._first = None

    async def _describe(self, timer: StallTimer) -> FileVersion:
        import aiohttp

        # A signed URL may allow GET alone, and some servers know no HEAD.
        with contextlib.suppress(
            aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.TooManyRedirects
        ):
            async with await self._request("HEAD", None) as reply:
                if reply.status == 429 or "Retry-After" in reply.headers:
                    reply.raise_for_status()
                if reply.ok and (version := _version_in(reply.headers)).size:
                    return version
        timer.reset()
        async with await self._request("GET", None) as reply:
            reply.raise_for_status()
            return _version_in(reply.headers)

    async def _read(self, span: Span, timer: StallTimer) -> bytes:
        """A server may limit the size of a range, so the rest is asked for."""
        data, is_range = await self._read_once(span, timer)
        while span and is_range and 0 < len(data) < span[1] - span[0]:
            more, is_range = await self._read_once((span[0] + len(data), span[1]), timer)
            if not (more and is_range):
                break
            data += more
        return data

    async def _read_once(self, span: Span, timer: StallTimer) -> tuple[bytes, bool]:
        data, validators, is_range = await self._get(span, timer)
        if self._first is None:
            self._first, self._validators = (span, zlib.crc32(data)), {validators}
        elif validators not in self._validators and len(self._validators) < _MOST_VALIDATORS:
            # Replicas may differ in their ETags, and a script may give the present time, so the bytes decide.
            if zlib.crc32((await self._get(self._first[0], timer))[0]) != self._first[1]:
                raise changed()
            self._validators.add(validators)
        return data, is_range

    async def _get(self, span: Span, timer: StallTimer) -> tuple[bytes, tuple[str, str], bool]:
        """The bytes, their validators, and whether they are known to start where the span does."""
        async with await self._request("GET", span) as reply:
            reply.raise_for_status()
            timer.reset()
            data = await _collect(reply.content.iter_any(), timer)
        tag, date = reply.headers.get("ETag", ""), reply.headers.get("Last-Modified", "")
        is_start = span is None or not span[0] or reply.status != 206
        # A stored file has a date or a strong ETag.
        is_generated = reply.content_type == "text/html" and not date and tag[:2] in ("", "W/")
        if is_start and (reply.history or is_generated) and not _BINARY.search(data[:1024]):
            how = "redirected to" if reply.history else "answered with"
            raise StorageError(Reason.UNREACHABLE, f"the server {how} a page of text, such as a login page")
        starts_right = span is not None and reply.headers.get("Content-Range", "").startswith(
            f"bytes {span[0]}-"
        )
        return data, (tag, date), reply.status == 206 and starts_right

    async def _request(self, method: str, span: Span) -> Any:
        import aiohttp

        system = self._filesystem
        options = {"allow_redirects": True, **system.kwargs}
        options["headers"] = {
            **options.get("headers", {}),
            "Accept-Encoding": "identity",
            **_range_header(span),
        }
        if "timeout" not in system.client_kwargs:
            options.setdefault("timeout", aiohttp.ClientTimeout())  # The stall timer is the only limit.
        return await (await system.set_session()).request(method, self._exact_url(), **options)

    def _exact_url(self) -> Any:
        """A signature covers the URL as it was quoted, so escapes are sent as they are."""
        import yarl

        url = self._filesystem.encode_url(self._path)
        if "%" not in self._path:
            return url
        parts = urlsplit(re.sub("%(?![0-9a-fA-F]{2})", "%25", self._path))
        target = quote(parts.path + "?" * bool(parts.query) + parts.query, "%/?:@!$&'()*+,;=[]")
        return yarl.URL(f"{url.scheme}://{url.raw_authority}{target}", encoded=True)


def _version_in(headers: Any) -> FileVersion:
    is_plain = headers.get("Content-Encoding", "identity") in ("identity", "")
    size = int(headers.get("Content-Length", 0)) if is_plain else 0
    return FileVersion(size, headers.get("ETag") or headers.get("Last-Modified"))


def _range_header(span: Span) -> dict[str, str]:
    return {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}


async def _collect(chunks: AsyncIterable[bytes], timer: StallTimer) -> bytes:
    parts = []
    async for chunk in chunks:
        parts.append(chunk)
        timer.reset()
    return b"".join(parts)
