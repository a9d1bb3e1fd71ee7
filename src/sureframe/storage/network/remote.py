"""Describes and reads one object of an fsspec file system. Each method makes one try."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sureframe.errors import Reason, StorageError
from sureframe.storage.local_file import FileVersion
from sureframe.storage.network.replies import ContentRange, WholeObject, collect, range_header, wrong_length
from sureframe.storage.retry import changed, transient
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
_READING_AHEAD = ("readahead", "bytes", "blockcache", "background")


class RemoteReader:
    """For any file system. Its reads show no progress, so each counts as stalled unless it ends in time."""

    expects_text = False
    """Whether the object is a manifest. Otherwise text that comes after a redirect is taken for a login page."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem = filesystem
        self._path = path
        # A caching layer passes on attributes that it lacks, so the class is asked and not the object.
        self.is_async: bool = type(filesystem).async_impl and filesystem.loop is not None

    def describe(self, timer: StallTimer) -> FileVersion:
        """The size is 0 if the server doesn't give it."""
        # fsspec shares a file system with the caller's own code, and answers from any listing that it has kept.
        self.forget()
        return _version_in(self._call("info", timer))

    def entries(self, timer: StallTimer) -> dict[str, FileVersion]:
        """The files in a folder, by their paths. A size is 0 if the listing doesn't give it."""
        RemoteReader.forget(self)
        listed = self._call("ls", timer, detail=True)
        return {info["name"]: _version_in(info) for info in listed if info.get("type") != "directory"}

    def beside(self, path: str) -> RemoteReader:
        """The reader of another object in the same file system."""
        return type(self)(self._filesystem, path)

    def read(self, start: int, end: int, size: int, timer: StallTimer) -> bytes | WholeObject:
        """A range of an object that has ``size`` bytes. A server that ignores ranges gives the whole object."""
        parts = []
        for first in range(start, end, _LONGEST_SILENT_READ):
            last = min(end, first + _LONGEST_SILENT_READ)
            part = self._read_range(first, last, timer)
            if len(part) == size and len(part) != last - first:
                whole = WholeObject(size)
                whole.add(part)
                return whole
            if len(part) != last - first:
                raise transient(f"the server sent {len(part)} bytes for a range of {last - first}")
            parts.append(part)
        return b"".join(parts)

    def read_whole(self, timer: StallTimer) -> WholeObject:
        """For an object whose size is unknown."""
        whole = WholeObject(0)
        if not self._reads_by_opening():
            whole.add(bytes(self._call("cat_file", timer)))
            return whole

        def read() -> None:
            with self._filesystem.open(self._path, "rb") as file:
                for chunk in iter(lambda: file.read(_CHUNK), b""):
                    timer.received(len(chunk))
                    whole.add(chunk)

        timer.call(read)
        return whole

    def forget(self) -> None:
        """Drop the listings that the file system has cached."""
        for system in _layers(self._filesystem):
            system.invalidate_cache(self._path)
            system.dircache.clear()

    def _reads_by_opening(self) -> bool:
        import fsspec

        return not self.is_async and type(self._filesystem).cat_file is fsspec.AbstractFileSystem.cat_file

    def _read_range(self, start: int, end: int, timer: StallTimer) -> bytes:
        import fsspec

        if not self._reads_by_opening():
            return bytes(self._call("cat_file", timer, start=start, end=end))

        def read() -> bytes:
            with self._filesystem.open(self._path, "rb") as file:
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


class S3Reader(RemoteReader):
    """Asks the service itself, and leaves the listings of the caller's own code alone."""

    _tag: str | None = None

    def describe(self, timer: StallTimer) -> FileVersion:
        return _version_in(self._call("info", timer, refresh=True))

    def read(self, start: int, end: int, size: int, timer: StallTimer) -> bytes | WholeObject:
        return timer.run(self._read(start, end, size, timer), self._filesystem.loop)

    def forget(self) -> None:
        self._tag = None

    async def _read(self, start: int, end: int, size: int, timer: StallTimer) -> bytes | WholeObject:
        system = self._filesystem
        bucket, key, version = system.split_path(self._path)
        options = {**system.req_kw, **range_header(start, end)}
        if version:
            options["VersionId"] = version
        reply = await system._call_s3("get_object", Bucket=bucket, Key=key, **options)
        try:
            earlier_tag = self._tag
            self._tag = reply.get("ETag")
            if earlier_tag not in (None, self._tag):
                raise changed()
            chunks = reply["Body"].iter_chunks(_CHUNK)
            sent = ContentRange.parse(reply.get("ContentRange"))
            if sent is None and reply.get("ContentLength") == size:
                whole = WholeObject(size)
                await whole.fill(chunks, timer)
                return whole
            if sent is not None and sent.total not in (None, size):
                raise wrong_length(size)
            return await collect(chunks, end - start, timer)
        finally:
            reply["Body"].close()


def _version_in(info: dict[str, Any]) -> FileVersion:
    if info.get("type") == "directory":
        raise StorageError(Reason.MISSING, "there is no such file: the path is a folder")
    tag = next((str(info[field]) for field in _VERSION_FIELDS if info.get(field) is not None), None)
    return FileVersion(info.get("size") or 0, tag)


def _layers(filesystem: Any) -> Iterator[Any]:
    """The file system, and those that it wraps, as a cache or a ``dir::`` does."""
    while hasattr(filesystem, "dircache"):
        yield filesystem
        filesystem = vars(filesystem).get("fs")
