"""Turns what a caller gives into a source, and holds the local kinds: paths, bytes and file objects."""

from __future__ import annotations

import hashlib
import inspect
import io
import os
import re
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import IO, TYPE_CHECKING, Any, TypeAlias, TypeVar, cast
from urllib.parse import unquote_to_bytes

from sureframe.errors import Reason, StorageError
from sureframe.storage.base import Source
from sureframe.storage.block_cache import fingerprint
from sureframe.storage.frame_folder import FOLDER_URL, FolderRange, FolderTerms
from sureframe.storage.keys.former_keys import former_keys
from sureframe.storage.keys.redaction import HIDDEN, LONGEST_URL, redact, scrub
from sureframe.storage.local_file import FileIdentity, FileRange, FileVersion
from sureframe.storage.members import parquet
from sureframe.storage.members.listed import MEMBER_URL, ListedMember, Member
from sureframe.storage.named import Cell, Loaded, Named
from sureframe.storage.retry import RetryPolicy, storage_error, transient
from sureframe.storage.stalls import StallTimer

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

T = TypeVar("T")
SourceLike: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Named | Cell | ListedMember"
    " | Mapping[str, Any] | NDArray[np.uint8] | torch.Tensor"
)

_ARCHIVE_OPTIONS = {"zip", "tar", "target_options", "target_protocol", "compression", "index_store"}
"""With one of these storage options, fsspec opens an archive."""
_URL = re.compile(r"(?:[a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")
_HIDDEN_PART = re.compile(rf"(?:=|://|:/){re.escape(HIDDEN)}")
_SPOILT_URL = re.compile(r".*?(?=https?:/)", re.DOTALL)
"""What comes before a URL that went through pathlib, or was joined to a folder. Such a path may hold a secret."""


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_reopenable(key: str) -> bool:
    """Whether a source can be read from its key. Bytes, file objects and URLs that lost a secret can't."""
    return (os.path.isabs(key) or is_url(key)) and not _HIDDEN_PART.search(key)


def key_of(source: object) -> str:
    return resolve(source, RetryPolicy()).key


def resolve(
    source: object, retry_policy: RetryPolicy, storage_options: Mapping[str, Any] | None = None
) -> Source:
    """Wrap what the caller gave. This does no I/O, except that a file object that can't seek is read whole."""
    if isinstance(source, Source):
        return source
    if isinstance(source, os.PathLike):
        if is_url(str(source)):
            source = str(source)
        else:
            source = os.fsdecode(source)
    if isinstance(source, str):
        return _with_former_keys(_named(source, retry_policy, storage_options or {}), source)
    if isinstance(source, ListedMember):
        member = _named(source.url, retry_policy, storage_options or {}, source.member)
        return _with_former_keys(member, source.url)
    if isinstance(source, Cell):
        return Loaded(source.name, source.load)
    if isinstance(source, Named):
        content = source.source
        if isinstance(content, bytes):
            return Loaded(source.name, lambda: content)  # A Buffer would hash them a second time.
        inner = resolve(source.source, retry_policy, storage_options)
        return Loaded(source.name, lambda: inner.fetch(0, inner.version().size))
    if is_bytes_or_path(source):
        cell = cast(Mapping[str, Any], source)
        if cell.get("bytes") is not None:
            return resolve(cell["bytes"], retry_policy, storage_options)
        return resolve(cell.get("path"), retry_policy, storage_options)
    data = _as_bytes(source)
    if data is not None:
        return Buffer(data)
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise ValueError(
            f"a {type(source).__name__} is not a source: give a path, a URL, bytes or a binary file object"
        )
    if inspect.iscoroutinefunction(source.read):
        raise ValueError(
            f"a {type(source).__name__} is not a source, since it is asynchronous: give `await file.read()`"
        )
    if getattr(source, "closed", False):
        raise ValueError("the file object is closed")
    if type(source) is io.BytesIO:
        return Buffer(source.getvalue())
    if _can_seek(source):
        return _as_local_file(source, retry_policy) or FileObject(source, retry_policy)
    try:
        return Buffer(source.read())
    except Exception as error:
        return Unreadable("<stream>", Reason.UNREACHABLE, storage_error(error, scrub).message)


def is_bytes_or_path(value: object) -> bool:
    """Whether it is a video as Hugging Face's datasets hold one."""
    return isinstance(value, Mapping) and "bytes" in value and set(value) <= {"bytes", "path"}


def is_in_memory(value: object) -> bool:
    """Whether it is a source other than a path or a URL. An array of numbers counts only if they are bytes."""
    if hasattr(value, "dtype"):
        return str(value.dtype).endswith("uint8") and getattr(value, "ndim", 0) == 1
    return isinstance(value, Named | Cell) or hasattr(value, "read") or _view(value) is not None


def _as_bytes(value: Any) -> bytes | None:
    if hasattr(value, "dtype") and not is_in_memory(value):
        what = f"an array of {value.dtype} with shape {tuple(value.shape)}"
        raise ValueError(f"{what} is not a source: give a file's bytes as 1-D uint8")
    if hasattr(value, "dtype") and hasattr(value, "cpu"):
        value = value.cpu().numpy()
    if isinstance(value, bytes) or hasattr(value, "read"):
        if not isinstance(value, bytes):
            return None
        return value
    view = _view(value)
    if view is None:
        return None
    return view.tobytes()


def _view(value: Any) -> memoryview | None:
    try:
        return memoryview(value)
    except TypeError:
        return None


def drained(source: SourceLike) -> SourceLike:
    """The source, read now if it is a stream. A member of a streamed tar is gone once the next has been asked for."""
    if isinstance(source, Named):
        return Named(drained(source.source), source.name)
    is_stream = hasattr(source, "read") and not _can_seek(source)
    if is_stream:
        return cast(SourceLike, resolve(source, RetryPolicy()))
    return source


def _can_seek(file: Any) -> bool:
    try:
        return hasattr(file, "seek") and bool(getattr(file, "seekable", lambda: True)())
    except AttributeError:  # A member of a streamed tar asks its stream, which has no such method.
        return False


def _with_former_keys(source: Source, text: str) -> Source:
    # Every release has left a URL with no user and no parameter as it is.
    if any(mark in text for mark in "=@?") and len(text) <= LONGEST_URL and is_url(text):
        keys: tuple[str, ...] = former_keys(text)
        if HIDDEN not in source.key:
            keys = (*former_keys(source.key), *keys)  # A local archive's key has its absolute path.
        source.former_keys = tuple(key for key in dict.fromkeys(keys) if key != source.key)
    return source


def _named(
    text: str, retry_policy: RetryPolicy, options: Mapping[str, Any], listed: Member | None = None
) -> Source:
    frames = FOLDER_URL.fullmatch(text)
    if frames:
        return _frame_folder(frames["path"], FolderTerms.of(frames), retry_policy, options)
    if text.startswith("file://"):
        path = re.sub("^localhost(?=/)", "", text.removeprefix("file://"))
        # Path.as_uri quotes its path, and fsspec's URLs don't.
        is_quoted = "%" in path and not os.path.lexists(path)
        if is_quoted:
            path = os.fsdecode(unquote_to_bytes(os.fsencode(path)))
        return LocalFile(path, retry_policy)
    if not is_url(text):
        spoilt = None
        if ":/" in text:
            spoilt = _SPOILT_URL.match(text)
        if spoilt and not os.path.lexists(text):
            message = "there is no such file: give a URL as text, with nothing before it, and not as a Path"
            return Unreadable(spoilt[0] + redact(text[spoilt.end() :]), Reason.MISSING, message)
        return LocalFile(text, retry_policy)
    cell = parquet.CELL_URL.fullmatch(text)
    if cell:
        return Loaded(text, lambda: parquet.read_cell(cell[1], int(cell[2]), cell[3]))
    from sureframe.storage.members import archives
    from sureframe.storage.network import urls

    member = MEMBER_URL.fullmatch(text)
    is_plain = member and (is_url(member[3]) or "::" not in member[3]) and not set(options) & _ARCHIVE_OPTIONS
    if member and (listed or is_plain):
        if "~" in member[3][:8]:
            inner = os.path.expanduser(member[3].removeprefix("file://"))
        else:
            inner = member[3]
        return archives.ArchiveMember(text, _named(inner, retry_policy, options), listed)
    return urls.Url(text, retry_policy, options)


def _frame_folder(
    path: str, terms: FolderTerms, retry_policy: RetryPolicy, options: Mapping[str, Any]
) -> Source:
    if is_url(path) and not path.startswith("file://"):
        from sureframe.storage.network.remote_folder import RemoteFolder

        return RemoteFolder(path, terms, retry_policy, options)
    folder = _named(path, retry_policy, options)
    if folder.local is None:
        return folder
    return LocalFolder(folder.local.path, terms, retry_policy)


def _as_local_file(file: Any, retry_policy: RetryPolicy) -> Source | None:
    """The source for a file that the built-in ``open`` returned, if its path still leads to that file."""
    if type(file) is io.BufferedReader:
        raw = file.raw
    else:
        raw = file
    try:
        if type(raw) is io.FileIO and os.path.samestat(os.fstat(raw.fileno()), os.stat(os.fspath(raw.name))):
            return LocalFile(os.fsdecode(raw.name), retry_policy)
    except (OSError, TypeError):
        pass
    return None


class LocalFile(Source):
    def __init__(
        self,
        path: str,
        retry_policy: RetryPolicy,
        offset: int = 0,
        length: int | None = None,
        header: int | None = None,
    ) -> None:
        # Dropping ".." by text alone would name another file if a link comes before it.
        if ".." in path.split(os.sep):
            path = os.path.realpath(path)
        else:
            path = os.path.abspath(path)
        self._range = FileRange(path, offset, length, header)
        self._retry_policy = retry_policy
        self.key = self.display_name = path
        if (offset, length) != (0, None):
            # No file's key ends in a slash, so a range can't be taken for a file.
            self.key = f"{path}/{offset}+{length}/"
            self.display_name = f"{path} at byte {offset}"

    @property
    def local(self) -> FileRange:
        return self._range

    def part(self, offset: int, length: int, header: int | None) -> LocalFile:
        return LocalFile(self._range.path, self._retry_policy, offset, length, header)

    def version(self) -> FileVersion:
        return self.with_retries(self.local.version)

    def fetch(self, at: int, count: int) -> bytes:
        def read() -> bytes:
            with closing(self.local.open()) as file:
                return file.fetch(at, count)

        return self.with_retries(read)

    def confirm(self, opened: FileIdentity | None) -> tuple[FileVersion, str] | None:
        def read() -> tuple[FileVersion, str] | None:
            with closing(self.local.open()) as file:
                version = file.identity.version
                if file.identity != opened:
                    return None
                return version, fingerprint(file.fetch, version.size)

        return self.with_retries(read)

    def identity(self) -> FileIdentity:
        def read() -> FileIdentity:
            with closing(self.local.open()) as file:
                return file.identity

        return self.with_retries(read)

    def with_retries(self, call: Callable[[], T]) -> T:
        return self._retry_policy.retry(self.display_name, lambda stall: StallTimer(stall).call(call))


class LocalFolder(LocalFile):
    """A folder of numbered pictures."""

    def __init__(self, path: str, terms: FolderTerms, retry_policy: RetryPolicy) -> None:
        super().__init__(path, retry_policy)
        self._range = FolderRange(self.key, terms=terms)
        self.key = self.display_name = f"{terms}{self.key}"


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
        self.key = "<file object>"
        if isinstance(label, str):
            self.key = f"<{type(file).__name__} {redact(label)}>"
        self.display_name = self.key
        self._file = file
        self._retry_policy = retry_policy
        self._position = _position_locks.setdefault(id(file), _PositionLock())

    def version(self) -> FileVersion:
        def size() -> int:
            return self._seek(0, os.SEEK_END)

        return FileVersion(self._use(size), None)

    def fetch(self, at: int, count: int) -> bytes:
        def read() -> bytes:
            self._seek(at, os.SEEK_SET)
            data = bytearray()
            while len(data) < count:
                part = self._file.read(count - len(data))
                if not part:
                    raise transient("the file object ended before its stated size")
                data += part
            return bytes(data)

        return self._use(read)

    def _seek(self, offset: int, whence: int) -> int:
        """Returns the new position. Some objects have no ``tell``, and the ``seek`` of others returns nothing."""
        position = self._file.seek(offset, whence)
        if hasattr(self._file, "tell"):
            position = self._file.tell()
        return int(position)

    def _use(self, call: Callable[[], T]) -> T:
        def attempt(_: float) -> T:
            try:
                with self._position.lock:
                    position = self._seek(0, os.SEEK_CUR)
                    try:
                        return call()
                    finally:
                        self._seek(position, os.SEEK_SET)
            except StorageError:
                raise
            except Exception as error:
                raise storage_error(error, scrub) from None

        return self._retry_policy.retry(self.display_name, attempt)


class Unreadable(Source):
    """Stands for a source that could not be had at all, so that it fails as one sample does."""

    is_stable = False

    def __init__(self, name: str, reason: Reason, message: str) -> None:
        self.key = self.display_name = name
        self._reason = reason
        self._message = message

    def version(self) -> FileVersion:
        raise StorageError(self._reason, self._message)

    def fetch(self, at: int, count: int) -> bytes:
        raise StorageError(self._reason, self._message)
