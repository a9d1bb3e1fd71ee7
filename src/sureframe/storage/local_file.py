"""Reads a local file, or a byte range of one. A worker does this by itself, without the caller."""

from __future__ import annotations

import os
import stat
import zlib
from dataclasses import dataclass
from typing import Protocol

from sureframe.errors import Reason, StorageError
from sureframe.storage.retry import changed, storage_error, transient

_HEAD_BYTES = 4096
TAR_HEADER = 512


@dataclass(frozen=True)
class FileVersion:
    """What is known of a source without reading it. It changes when the content does."""

    size: int
    mtime: int | str | None
    """Nanoseconds for a file, a server's tag for a URL, and None where nothing tells."""
    ctime: int | None = None
    """Shows a change that kept the size and put the old mtime back."""

    @property
    def cache_tag(self) -> str:
        """The text by which the index cache knows this version."""
        return repr((self.size, self.mtime, self.ctime))


@dataclass(frozen=True)
class FileIdentity:
    """Which file a path led to when it was opened, and in what state."""

    version: FileVersion
    inode: int
    head: int
    """A checksum of the first bytes."""

    def continues(self, earlier: FileIdentity) -> bool:
        """Whether the bytes that were there then are the same now. A recording or a download may have added more."""
        then = earlier.version
        now = self.version
        is_same_or_longer = now.size > then.size or (now.size, now.mtime) == (then.size, then.mtime)
        return is_same_or_longer and (self.inode, self.head) == (earlier.inode, earlier.head)


class OpenContent(Protocol):
    """An ``OpenFile``, or a folder of pictures that is read as one file."""

    identity: FileIdentity

    def fetch(self, at: int, count: int) -> bytes: ...

    def require_unchanged(self) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class FileRange:
    """The bytes of a local file that hold a video: all of them, or a member of an archive."""

    path: str
    offset: int = 0
    length: int | None = None
    header: int | None = None
    """The CRC of the tar header before ``offset``. It shows that the archive is still as it was listed."""

    def version(self) -> FileVersion:
        """The range's size with the file's times."""
        return self.version_in(_stat(self.path))

    def open(self) -> OpenContent:
        return OpenFile(self)

    def version_in(self, found: os.stat_result) -> FileVersion:
        if not stat.S_ISREG(found.st_mode):
            what = "a pipe or a device; pass its bytes"
            if stat.S_ISDIR(found.st_mode):
                what = "a folder"
            raise StorageError(Reason.MISSING, f"there is no such file: the path is {what}")
        size = max(0, found.st_size - self.offset)
        if self.length is not None:
            size = min(size, self.length)
        return FileVersion(size, found.st_mtime_ns, found.st_ctime_ns)


class OpenFile:
    """A file range, open for reading from any thread."""

    def __init__(self, file: FileRange) -> None:
        self._file = file
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            self._descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
        except (OSError, ValueError) as error:
            raise storage_error(error) from None
        try:
            self.identity = self._identify(_stat(self._descriptor))
            if file.header is not None:
                require_header(self.fetch(-TAR_HEADER, TAR_HEADER), file.header)
        except StorageError:
            self.close()
            raise

    def fetch(self, at: int, count: int) -> bytes:
        try:
            data = os.pread(self._descriptor, count, self._file.offset + at)
        except OSError as error:
            raise storage_error(error) from None
        if len(data) < count:
            raise transient("the file shrank while it was being read")
        return data

    def version(self) -> FileVersion:
        return self._file.version_in(_stat(self._descriptor))

    def require_unchanged(self) -> None:
        """Raise SourceChanged if the file was rewritten in place since it was opened."""
        found = _stat(self._descriptor)
        then = self.identity
        if found.st_mtime_ns != then.version.mtime and not self._identify(found).continues(then):
            raise changed()

    def close(self) -> None:
        os.close(self._descriptor)

    def _identify(self, found: os.stat_result) -> FileIdentity:
        version = self._file.version_in(found)
        return FileIdentity(version, found.st_ino, zlib.crc32(self.fetch(0, min(version.size, _HEAD_BYTES))))


def require_header(data: bytes, crc: int) -> None:
    if zlib.crc32(data) != crc:
        raise StorageError(Reason.MISSING, "the archive has been rewritten since its members were listed")


def _stat(path: str | int) -> os.stat_result:
    try:
        return os.stat(path)
    except (OSError, ValueError) as error:
        raise storage_error(error) from None
