"""Reads a local file, or a byte range of one. A worker does this by itself, without the caller."""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass

from sureframe.errors import Reason, StorageError
from sureframe.storage.retry import storage_error, transient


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
        """The text by which the index cache stores this version. It is part of that stored format."""
        return f"Stamp(size={self.size!r}, mtime={self.mtime!r}, ctime={self.ctime!r})"


@dataclass(frozen=True)
class FileRange:
    """The bytes of a local file that hold a video: all of them, or a member of an archive."""

    path: str
    offset: int = 0
    length: int | None = None

    def version(self, descriptor: int | None = None) -> FileVersion:
        """The range's size with the file's times. A ``descriptor`` of the file is used in place of the path."""
        try:
            found = os.stat(self.path if descriptor is None else descriptor)
        except (OSError, ValueError) as error:
            raise storage_error(error) from None
        if not stat.S_ISREG(found.st_mode):
            what = "a folder" if stat.S_ISDIR(found.st_mode) else "a pipe or a device; pass its bytes"
            raise StorageError(Reason.MISSING, f"there is no such file: the path is {what}")
        size = max(0, found.st_size - self.offset)
        size = size if self.length is None else min(size, self.length)
        return FileVersion(size, found.st_mtime_ns, found.st_ctime_ns)


class OpenFile:
    """A file range, open for reading from any thread."""

    def __init__(self, file: FileRange) -> None:
        self._offset = file.offset
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            self._descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
        except (OSError, ValueError) as error:
            raise storage_error(error) from None
        try:
            self.version = file.version(self._descriptor)
        except StorageError:
            self.close()
            raise

    def fetch(self, at: int, count: int) -> bytes:
        try:
            data = os.pread(self._descriptor, count, self._offset + at)
        except OSError as error:
            raise storage_error(error) from None
        if len(data) < count:
            raise transient("the file shrank while it was being read")
        return data

    def close(self) -> None:
        os.close(self._descriptor)
