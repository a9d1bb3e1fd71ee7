"""Paths, bytes, file objects and URLs, as one kind of thing that has a name and can be read by range."""

from __future__ import annotations

import hashlib
import io
import os
import re
import stat
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, TypeAlias, TypeVar

from sureframe.errors import BackendError, Reason, StorageError
from sureframe.storage.block_cache import fingerprint
from sureframe.storage.redaction import redact, scrub
from sureframe.storage.retry import RetryPolicy, storage_error, transient, within

T = TypeVar("T")
SourceLike: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]"

_URL = re.compile(r"(?:[a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")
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


@dataclass(frozen=True)
class FileVersion:
    """Changes when the content does."""

    size: int
    mtime: int | str | None
    """Nanoseconds for a file, a server's tag for a URL, and None where nothing tells."""
    ctime: int | None = None
    """Shows a change that kept the size and put the old mtime back."""

    @property
    def cache_tag(self) -> str:
        """The text by which the index cache stores this version. It is part of that stored format."""
        return f"Stamp(size={self.size!r}, mtime={self.mtime!r}, ctime={self.ctime!r})"


class Source(ABC):
    name: str
    """An absolute path, a URL without its credentials, or a hash. The ledger is keyed on it."""
    is_stable = True
    """Whether the name stands for the same content next time, if the stamp is the same."""

    @abstractmethod
    def version(self) -> FileVersion: ...

    @abstractmethod
    def fetch(self, at: int, count: int) -> bytes: ...

    def fingerprint(self) -> str:
        return fingerprint(self.fetch, self.version().size)

    @property
    def cache_key(self) -> str:
        return self.name


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_reopenable(name: str) -> bool:
    """Whether a source can be read from its name. Bytes, file objects and URLs that lost a secret can't."""
    return not name.startswith(("sha256:", "<")) and "=***" not in name


def resolve(
    source: object, retry_policy: RetryPolicy, storage_options: Mapping[str, Any] | None = None
) -> Source:
    """Does no I/O, except on a file object that can't seek, which is read whole."""
    if isinstance(source, os.PathLike):
        source = str(source) if is_url(str(source)) else os.fsdecode(source)
    if isinstance(source, str):
        if source.startswith("file://"):
            return LocalFile(source.removeprefix("file://"), retry_policy)
        return (
            Url(source, retry_policy, storage_options or {})
            if is_url(source)
            else LocalFile(source, retry_policy)
        )
    if isinstance(source, bytes | bytearray | memoryview):
        return Buffer(bytes(source))
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise ValueError(
            f"a {type(source).__name__} is not a source: give a path, a URL, bytes or a binary file object"
        )
    if getattr(source, "closed", False):
        raise ValueError("the file object is closed")
    if type(source) is io.BytesIO:
        return Buffer(source.getvalue())
    if hasattr(source, "seek") and getattr(source, "seekable", lambda: True)():
        return _named(source, retry_policy) or FileObject(source, retry_policy)
    try:
        return Buffer(source.read())
    except OSError as error:
        raise StorageError(Reason.UNREACHABLE, storage_error(error).message, "<stream>") from error


def _named(file: Any, retry_policy: RetryPolicy) -> Source | None:
    """The path of what the built-in ``open`` returned, if it still leads there."""
    raw = file.raw if type(file) is io.BufferedReader else file
    try:
        if type(raw) is io.FileIO and os.path.samestat(os.fstat(raw.fileno()), os.stat(os.fspath(raw.name))):
            return LocalFile(os.fsdecode(raw.name), retry_policy)
    except (OSError, TypeError):
        pass
    return None


class OpenFile:
    """A local file, open for reading from any thread."""

    def __init__(self, path: str) -> None:
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except (OSError, ValueError) as error:
            raise storage_error(error) from None
        try:
            self.version = _version(self._descriptor)
        except StorageError:
            self.close()
            raise

    def fetch(self, at: int, count: int) -> bytes:
        try:
            data = os.pread(self._descriptor, count, at)
        except OSError as error:
            raise storage_error(error) from None
        if len(data) < count:
            raise transient("the file shrank while it was being read")
        return data

    def close(self) -> None:
        os.close(self._descriptor)


def _version(file: str | int) -> FileVersion:
    try:
        found = os.stat(file)
    except (OSError, ValueError) as error:
        raise storage_error(error) from None
    if not stat.S_ISREG(found.st_mode):
        what = "a folder" if stat.S_ISDIR(found.st_mode) else "a pipe or a device; pass its bytes"
        raise StorageError(Reason.MISSING, f"there is no such file: the path is {what}")
    return FileVersion(found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class LocalFile(Source):
    def __init__(self, path: str, retry_policy: RetryPolicy) -> None:
        # Dropping ".." by text alone would name another file if a link comes before it.
        self.name = os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)
        self._retry_policy = retry_policy

    def version(self) -> FileVersion:
        return self._retry_policy.retry(self.name, lambda stall: within(stall, lambda: _version(self.name)))

    def fetch(self, at: int, count: int) -> bytes:
        def read() -> bytes:
            with closing(OpenFile(self.name)) as file:
                return file.fetch(at, count)

        return self._retry_policy.retry(self.name, lambda stall: within(stall, read))


class Buffer(Source):
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.name = f"sha256:{hashlib.sha256(data).hexdigest()}"

    def version(self) -> FileVersion:
        return FileVersion(len(self._data), 0)

    def fetch(self, at: int, count: int) -> bytes:
        return self._data[at : at + count]


class _Turn:
    """Keeps two samples of one file object from moving its position under each other."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


_turns: weakref.WeakValueDictionary[int, _Turn] = weakref.WeakValueDictionary()


class FileObject(Source):
    """The video starts at offset 0, whatever the object's position. The position is put back."""

    is_stable = False

    def __init__(self, file: Any, retry_policy: RetryPolicy) -> None:
        label = getattr(file, "name", None) or getattr(file, "path", None)
        self.name = f"<{type(file).__name__} {redact(label)}>" if isinstance(label, str) else "<file object>"
        self._file, self._retry_policy = file, retry_policy
        self._turn = _turns.setdefault(id(file), _Turn())

    def version(self) -> FileVersion:
        def size() -> int:
            self._file.seek(0, os.SEEK_END)
            return int(self._file.tell())

        return FileVersion(self._use(size), None)

    def fetch(self, at: int, count: int) -> bytes:
        def read() -> bytes:
            self._file.seek(at)
            data = bytearray()
            while len(data) < count:
                part = self._file.read(count - len(data))
                if not part:
                    raise transient("the file object ended before its stated size")
                data += part
            return bytes(data)

        return self._use(read)

    def _use(self, call: Callable[[], T]) -> T:
        def attempt(_: float) -> T:
            try:
                with self._turn.lock:
                    position = self._file.tell()
                    try:
                        return call()
                    finally:
                        self._file.seek(position)
            except StorageError:
                raise
            except Exception as error:
                raise storage_error(error, redact) from None

        return self._retry_policy.retry(self.name, attempt)


class Url(Source):
    def __init__(self, url: str, retry_policy: RetryPolicy, options: Mapping[str, Any]) -> None:
        self.name = redact(url)
        self._url, self._retry_policy, self._options = url, retry_policy, options
        self._whole: bytes | None = None
        self._version: FileVersion | None = None

    @property
    def cache_key(self) -> str:
        return self._url

    @cached_property
    def _location(self) -> tuple[Any, str]:
        import fsspec

        try:
            filesystem, path = fsspec.core.url_to_fs(self._url, **self._options)
        except ImportError as error:
            raise BackendError(Reason.NOT_INSTALLED, scrub(str(error), self._url), self.name) from None
        return filesystem, path

    def version(self) -> FileVersion:
        if self._version is None:
            self._version = self._use(self._describe)
        return self._version

    def _describe(self) -> FileVersion:
        filesystem, path = self._location
        info = filesystem.info(path)
        if info.get("type") == "directory":
            raise StorageError(Reason.MISSING, "there is no such file: the path is a folder")
        version = next((str(info[field]) for field in _VERSION_FIELDS if info.get(field) is not None), None)
        if not info.get("size"):  # The server may not say.
            self._whole = filesystem.cat_file(path)
        return FileVersion(info["size"] if self._whole is None else len(self._whole), version)

    def fetch(self, at: int, count: int) -> bytes:
        size = self.version().size

        def read() -> bytes:
            if self._whole is None:
                filesystem, path = self._location
                data: bytes = filesystem.cat_file(path, start=at, end=at + count)
                if len(data) == count:
                    return data
                if len(data) != size:
                    raise transient(f"the server sent {len(data)} bytes for a range of {count}")
                self._whole = data  # It ignores ranges.
            return self._whole[at : at + count]

        return self._use(read)

    def _use(self, call: Callable[[], T]) -> T:
        def attempt(stall: float) -> T:
            try:
                # Setting up a client imports a lot, which is no stall.
                _ = self._location
                return within(stall, call)
            except (StorageError, BackendError):
                raise
            except Exception as error:
                raise storage_error(error, lambda text: scrub(text, self._url)) from None

        return self._retry_policy.retry(self.name, attempt)
