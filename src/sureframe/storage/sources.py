"""Gives paths, bytes, file objects and URLs one interface: a key, a version, and reads by range."""

from __future__ import annotations

import hashlib
import io
import os
import re
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cached_property
from typing import IO, Any, TypeAlias, TypeVar

from sureframe.errors import BackendError, Reason, StorageError
from sureframe.storage.block_cache import fingerprint
from sureframe.storage.local_file import FileRange, FileVersion, OpenFile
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


class Source(ABC):
    key: str
    """Identifies the source in the ledger and in a job's records. It is stored, so it holds no credentials."""
    display_name: str
    """Names the source in logs and errors."""
    local: FileRange | None = None
    """Where a worker can read the source by itself. The caller reads any other source for the worker."""
    is_stable = True
    """Whether the same key and version always mean the same content."""

    @abstractmethod
    def version(self) -> FileVersion: ...

    @abstractmethod
    def fetch(self, at: int, count: int) -> bytes: ...

    def fingerprint(self) -> str:
        return fingerprint(self.fetch, self.version().size)

    @property
    def cache_key(self) -> str:
        """Identifies the source in the index cache, which stores only a hash of it."""
        return self.key


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_reopenable(key: str) -> bool:
    """Whether a source can be read from its key. Bytes, file objects and URLs that lost a secret can't."""
    return not key.startswith(("sha256:", "<")) and "=***" not in key


def key_of(source: object) -> str:
    return resolve(source, RetryPolicy()).key


def resolve(
    source: object, retry_policy: RetryPolicy, storage_options: Mapping[str, Any] | None = None
) -> Source:
    """Wrap what the caller gave. This does no I/O, except that a file object that can't seek is read whole."""
    if isinstance(source, Source):
        return source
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
        return _as_local_file(source, retry_policy) or FileObject(source, retry_policy)
    try:
        return Buffer(source.read())
    except OSError as error:
        raise StorageError(Reason.UNREACHABLE, storage_error(error).message, "<stream>") from error


def _as_local_file(file: Any, retry_policy: RetryPolicy) -> Source | None:
    """The source for a file that the built-in ``open`` returned, if its path still leads to that file."""
    raw = file.raw if type(file) is io.BufferedReader else file
    try:
        if type(raw) is io.FileIO and os.path.samestat(os.fstat(raw.fileno()), os.stat(os.fspath(raw.name))):
            return LocalFile(os.fsdecode(raw.name), retry_policy)
    except (OSError, TypeError):
        pass
    return None


class LocalFile(Source):
    local: FileRange

    def __init__(
        self, path: str, retry_policy: RetryPolicy, offset: int = 0, length: int | None = None
    ) -> None:
        # Dropping ".." by text alone would name another file if a link comes before it.
        path = os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)
        self.local, self._retry_policy = FileRange(path, offset, length), retry_policy
        self.key = self.display_name = path
        if (offset, length) != (0, None):
            # No file's key ends in a slash, so a range can't be taken for a file.
            self.key, self.display_name = f"{path}/{offset}+{length}/", f"{path} at byte {offset}"

    def version(self) -> FileVersion:
        return self._with_retries(self.local.version)

    def fetch(self, at: int, count: int) -> bytes:
        def read() -> bytes:
            with closing(OpenFile(self.local)) as file:
                return file.fetch(at, count)

        return self._with_retries(read)

    def _with_retries(self, call: Callable[[], T]) -> T:
        return self._retry_policy.retry(self.display_name, lambda stall: within(stall, call))


class Buffer(Source):
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.key = self.display_name = f"sha256:{hashlib.sha256(data).hexdigest()}"

    def version(self) -> FileVersion:
        return FileVersion(len(self._data), 0)

    def fetch(self, at: int, count: int) -> bytes:
        return self._data[at : at + count]


class _PositionLock:
    """Keeps two samples of one file object from moving its position under each other."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


_position_locks: weakref.WeakValueDictionary[int, _PositionLock] = weakref.WeakValueDictionary()


class FileObject(Source):
    """The video starts at offset 0, whatever the object's position. The position is put back."""

    is_stable = False

    def __init__(self, file: Any, retry_policy: RetryPolicy) -> None:
        label = getattr(file, "name", None) or getattr(file, "path", None)
        self.key = f"<{type(file).__name__} {redact(label)}>" if isinstance(label, str) else "<file object>"
        self.display_name = self.key
        self._file, self._retry_policy = file, retry_policy
        self._position = _position_locks.setdefault(id(file), _PositionLock())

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
                with self._position.lock:
                    position = self._file.tell()
                    try:
                        return call()
                    finally:
                        self._file.seek(position)
            except StorageError:
                raise
            except Exception as error:
                raise storage_error(error, redact) from None

        return self._retry_policy.retry(self.display_name, attempt)


class Url(Source):
    def __init__(self, url: str, retry_policy: RetryPolicy, options: Mapping[str, Any]) -> None:
        self.key = self.display_name = redact(url)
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
            raise BackendError(
                Reason.NOT_INSTALLED, scrub(str(error), self._url), self.display_name
            ) from None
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
        if not info.get("size"):  # Some servers give no size.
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
                self._whole = data  # The server ignores ranges.
            return self._whole[at : at + count]

        return self._use(read)

    def _use(self, call: Callable[[], T]) -> T:
        def attempt(stall: float) -> T:
            try:
                # Setting up a client imports a lot, so that time must not count as a stall.
                _ = self._location
                return within(stall, call)
            except (StorageError, BackendError):
                raise
            except Exception as error:
                raise storage_error(error, lambda text: scrub(text, self._url)) from None

        return self._retry_policy.retry(self.display_name, attempt)
