"""A member of a zip or tar archive, named as fsspec does: ``zip://member::archive``.

The archive is read as a source of its own, so its reads are retried and can't stall for long. Its listing is kept,
and a member that isn't compressed is read as a byte range.
"""

from __future__ import annotations

import errno
import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cachetools

from sureframe.errors import Reason, StorageError
from sureframe.forks import Locked
from sureframe.storage.base import Source
from sureframe.storage.block_cache import BlockCache
from sureframe.storage.heartbeat import Heartbeat
from sureframe.storage.local_file import TAR_HEADER, FileIdentity, FileRange, FileVersion, require_header
from sureframe.storage.members import tar
from sureframe.storage.members.compressed import Content, content_of
from sureframe.storage.members.listed import MEMBER_URL, Member
from sureframe.storage.members.windows import Windows
from sureframe.threads import Cancelled

_KEPT_MEMBERS = 500_000
_ZIP_HEADER = 30


class _Listings(Locked):
    """The members of the archives that were read last."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: cachetools.LRUCache[object, dict[str, Member]] = cachetools.LRUCache(
            _KEPT_MEMBERS, lambda members: min(len(members) + 1, _KEPT_MEMBERS)
        )

    def get(self, key: object) -> dict[str, Member] | None:
        with self._lock:
            return self._kept.get(key)

    def put(self, key: object, members: dict[str, Member]) -> None:
        with self._lock:
            self._kept[key] = members


_listings = _Listings()


class ArchiveMember(Source):
    """A member that was ``listed`` as a row is only ever read from that place, since its label came from there."""

    def __init__(self, url: str, archive: Source, listed: Member | None = None) -> None:
        found = MEMBER_URL.fullmatch(url)
        assert found is not None
        kind, name, _ = found.groups()
        self.key = f"{kind}://{name}::{archive.key}"
        self.display_name = self.key
        self.is_copy = archive.is_copy
        self.has_latency = archive.has_latency
        self._is_zip = kind == "zip"
        self._name = tar.normal_name(name)
        self._archive = archive
        self._listed = listed
        self._member: Member | None = None
        self._content: int | bytes | None = None
        """The offset of the member's bytes in the archive, or the bytes once extracted."""

    @property
    def local(self) -> FileRange | None:
        part = self._local_part()
        if part is None:
            return None
        local: FileRange | None = part.local
        return local

    def identity(self) -> FileIdentity | None:
        part = self._local_part()
        if part is None:
            return None
        identity: FileIdentity | None = part.identity()
        return identity

    def version(self) -> FileVersion:
        """A writer may give every member one date, so the archive's own version stands in for ctime."""
        member = self._find()
        return FileVersion(member.size, member.mtime, _checksum(self._archive.version()))

    def fetch(self, at: int, count: int) -> bytes:
        return self.fetch_all([(at, count)])[0]

    def fetch_all(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        if self._content is None:
            try:
                self._content = self._locate(self._find())
            except StorageError:
                if not self._archive.is_copy:
                    raise
                self.start_afresh()
                self._content = self._locate(self._find())
        if isinstance(self._content, bytes):
            return [self._content[at : at + count] for at, count in ranges]
        return self._archive.fetch_all([(self._content + at, count) for at, count in ranges])

    def confirm(self, opened: FileIdentity | None) -> tuple[FileVersion, str] | None:
        then = self.version()
        found = self.fingerprint()
        self._archive.start_afresh()
        if (self.version(), self.identity()) != (then, opened):
            return None
        return then, found

    def start_afresh(self) -> None:
        self._archive.start_afresh()
        self._member = None
        self._content = None
        self.is_copy = False

    def _local_part(self) -> Any:
        if self._is_zip or not hasattr(self._archive, "part"):
            return None
        member = self._find()
        if member.offset is None:
            return None
        return self._archive.part(member.offset, member.size, member.header)

    def _find(self) -> Member:
        if self._member is None:
            try:
                self._member = self._look_up()
            except StorageError:
                if not self._archive.is_copy:
                    raise
                self._archive.start_afresh()
                self._member = self._look_up()
        if self._member.is_cut:
            raise StorageError(Reason.TRUNCATED, "the archive is cut off before the end of this member")
        return self._member

    def _look_up(self) -> Member:
        if self._listed is not None:
            self._require_same_row(self._listed)
            return self._listed
        version = self._archive.version()
        key = (self._archive.key, version)
        members = _listings.get(key)
        if members is None:
            list_members = _list_zip if self._is_zip else _tar_members
            members = list_members(self._archive)
            if version.mtime is not None and not self._archive.is_copy:
                _listings.put(key, members)
        if self._name not in members:
            raise StorageError(Reason.MISSING, "the archive has no such member")
        return members[self._name]

    def _require_same_row(self, listed: Member) -> None:
        """The member's own header is checked when it is read. Another version may have that header and other labels."""
        if not listed.sidecars:
            return
        version = _checksum(self._archive.version())
        if version is None or version != listed.listed_version:
            with _tar_content(self._archive) as content:
                tar.require_sidecars(content, listed.sidecars)

    def _locate(self, member: Member) -> int | bytes:
        if member.offset is not None and member.header is not None:
            require_header(self._archive.fetch(member.offset - TAR_HEADER, TAR_HEADER), member.header)
            return member.offset
        if member.offset is not None:
            header = self._archive.fetch(member.offset, _ZIP_HEADER)
            name, extra = (int.from_bytes(header[at : at + 2], "little") for at in (26, 28))
            return member.offset + _ZIP_HEADER + name + extra
        tar.require_extractable(member.size)
        if not self._is_zip:
            with _tar_content(self._archive) as content:
                return tar.extract(content, member)
        with _opened(self._archive) as file, zipfile.ZipFile(file) as packed:
            return packed.read(
                next(name for name in packed.namelist() if tar.normal_name(name) == self._name)
            )


def list_tar(archive: Source, is_read: Callable[[str, int], bool]) -> tar.TarListing:
    """The archive's members, with the content of those that ``is_read`` picks by their names and sizes."""
    version = archive.version()
    with _tar_content(archive, Windows(archive)) as content:
        return tar.list_members(content, version.size, is_read)._replace(version=_checksum(version))


def _tar_members(archive: Source) -> dict[str, Member]:
    found = list_tar(archive, lambda name, size: False)
    if not found.entries and found.cut:
        raise StorageError(Reason.UNREACHABLE, f"the archive can't be read: {found.cut}")
    return {entry.unique_name: entry.member for entry in found.entries}


def _list_zip(archive: Source) -> dict[str, Member]:
    members = {}
    with _opened(archive) as file, zipfile.ZipFile(file) as packed:
        for one in packed.infolist():
            is_encrypted = one.flag_bits & 1
            offset = None
            if one.compress_type == zipfile.ZIP_STORED and not is_encrypted:
                offset = one.header_offset
            if not one.is_dir():
                members[tar.normal_name(one.filename)] = Member(offset, one.file_size)
    return members


def _checksum(version: FileVersion) -> int | None:
    """None if the storage can't tell one version from another."""
    if version.mtime is None:
        return None
    return zlib.crc32(repr(version).encode())


@contextmanager
def _tar_content(archive: Source, windows: Windows | None = None) -> Iterator[Content]:
    version = archive.version()
    key = None
    if version.mtime is not None and not archive.is_copy:
        key = (archive.key, version)
    with _opened(archive, windows) as file:
        yield content_of(file, key)


@contextmanager
def _opened(archive: Source, windows: Windows | None = None) -> Iterator[Any]:
    content = windows or BlockCache(archive.fetch, archive.version().size, Heartbeat(), remote=True)
    local = archive.local
    try:
        with _file_of(local, content) as file:
            yield file
    except Cancelled:
        raise
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:
        content.check()
        cause = str(error).partition("\n")[0].rstrip(":")
        raise StorageError(Reason.UNREACHABLE, f"the archive can't be read: {cause}") from None


def _file_of(local: FileRange | None, content: BlockCache | Windows) -> Any:
    if local and not local.offset:
        return open(local.path, "rb")
    return _File(content)


class _File(io.RawIOBase):
    def __init__(self, content: BlockCache | Windows) -> None:
        self._content = content
        self._position = 0

    def read(self, count: int = -1) -> bytes:
        if count < 0:
            count = self._content.size
        data = self._content.read(self.tell(), count)
        self.seek(len(data), io.SEEK_CUR)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._position, self._content.size)[whence]
        if at < 0:
            raise OSError(errno.EINVAL, "the position is before the start")
        self._position = at
        return at

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True
