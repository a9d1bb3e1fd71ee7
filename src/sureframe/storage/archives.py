"""A member of a zip or tar archive, named as fsspec does: ``zip://member::archive``.

The archive is read as a source of its own, so its reads are retried and can't stall for long. Its listing is kept,
and a member that isn't compressed is read as a byte range.
"""

from __future__ import annotations

import errno
import io
import re
import tarfile
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from sureframe.errors import Reason, StorageError
from sureframe.forks import Locked
from sureframe.storage.base import Source
from sureframe.storage.block_cache import BlockCache, BlockCacheFile
from sureframe.storage.heartbeat import Heartbeat
from sureframe.storage.local_file import FileIdentity, FileVersion
from sureframe.storage.redaction import former_key, redact
from sureframe.threads import Cancelled

MEMBER_URL = re.compile(r"(zip|tar)://(.+?)::(.+)", re.DOTALL)
_KEPT_MEMBERS = 500_000
_ZIP_HEADER = 30


class _Member(NamedTuple):
    offset: int | None
    """Of a zip member's header, or a tar member's bytes. None if the member must be extracted."""
    size: int
    mtime: str | None = None


class _Listings(Locked):
    """The members of the archives that were read last."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: OrderedDict[object, dict[str, _Member]] = OrderedDict()

    def get(self, key: object) -> dict[str, _Member] | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def put(self, key: object, members: dict[str, _Member]) -> None:
        with self._lock:
            self._kept[key] = members
            while len(self._kept) > 1 and sum(map(len, self._kept.values())) > _KEPT_MEMBERS:
                self._kept.popitem(last=False)


_listings = _Listings()


class ArchiveMember(Source):
    def __init__(self, url: str, archive: Source) -> None:
        found = MEMBER_URL.fullmatch(url)
        assert found is not None
        self._is_zip, self._name, self._archive = found[1] == "zip", _normal(found[2]), archive
        self.key = self.display_name = redact(url)
        self.former_key = former if (former := former_key(url)) != self.key else None
        self.is_copy = archive.is_copy
        self._member: _Member | None = None
        self._content: int | bytes | None = None
        """The offset of the member's bytes in the archive, or the bytes once extracted."""

    def version(self) -> FileVersion:
        member = self._find()
        return FileVersion(member.size, member.mtime)

    def fetch(self, at: int, count: int) -> bytes:
        if self._content is None:
            self._content = self._locate(self._find())
        if isinstance(self._content, bytes):
            return self._content[at : at + count]
        if self._content + at + count > self._archive.version().size:
            raise StorageError(Reason.UNREACHABLE, "the archive is cut off inside this member")
        return self._archive.fetch(self._content + at, count)

    def confirm(self, opened: FileIdentity | None) -> tuple[FileVersion, str] | None:
        then, found = self.version(), self.fingerprint()
        self.start_afresh()
        return (then, found) if self.version() == then else None

    def start_afresh(self) -> None:
        self._archive.start_afresh()
        self._member, self._content, self.is_copy = None, None, False

    def _find(self) -> _Member:
        if self._member is None:
            version = self._archive.version()
            key = self._archive.key, version
            if (members := _listings.get(key)) is None:
                members = self._list()
                if version.mtime is not None and not self._archive.is_copy:
                    _listings.put(key, members)
            if self._name not in members:
                raise StorageError(Reason.MISSING, "the archive has no such member")
            self._member = members[self._name]
        return self._member

    def _list(self) -> dict[str, _Member]:
        with self._opened() as archive:
            if isinstance(archive, zipfile.ZipFile):
                return {
                    _normal(one.filename): _Member(
                        None if one.compress_type or one.flag_bits & 1 else one.header_offset, one.file_size
                    )
                    for one in archive.infolist()
                    if not one.is_dir()
                }
            members, is_plain = {}, isinstance(archive.fileobj, _File)
            while one := _next_member(archive):
                if one.isreg():
                    offset = one.offset_data if is_plain and not one.issparse() else None
                    members[_normal(one.name)] = _Member(offset, one.size, str(one.mtime))
            return members

    def _locate(self, member: _Member) -> int | bytes:
        if member.offset is not None and not self._is_zip:
            return member.offset
        if member.offset is not None:
            header = self._archive.fetch(member.offset, _ZIP_HEADER)
            name, extra = (int.from_bytes(header[at : at + 2], "little") for at in (26, 28))
            return member.offset + _ZIP_HEADER + name + extra
        with self._opened() as archive:
            if isinstance(archive, zipfile.ZipFile):
                return archive.read(next(name for name in archive.namelist() if _normal(name) == self._name))
            file = archive.extractfile(next(one for one in archive if _normal(one.name) == self._name))
            return file.read() if file else b""

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile | tarfile.TarFile]:
        content = BlockCache(self._archive.fetch, self._archive.version().size, Heartbeat(), remote=True)
        file: Any = _File(content)
        try:
            with zipfile.ZipFile(file) if self._is_zip else tarfile.open(fileobj=file) as archive:
                yield archive
        except Cancelled:
            raise
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, OSError, EOFError, RuntimeError) as error:
            content.check()
            raise StorageError(Reason.UNREACHABLE, f"the archive can't be read: {error}") from None


class _File(io.RawIOBase):
    def __init__(self, content: BlockCache) -> None:
        self._content, self._position = content, BlockCacheFile(content)

    def read(self, count: int = -1) -> bytes:
        data = self._content.read(self.tell(), self._content.size if count < 0 else count)
        self.seek(len(data), io.SEEK_CUR)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := self._position.seek(offset, whence)) < 0:
            raise OSError(errno.EINVAL, "the position is before the start")
        return at

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True


def _next_member(archive: tarfile.TarFile) -> tarfile.TarInfo | None:
    """An archive that is cut off still has the members before the cut."""
    try:
        return archive.next()
    except (tarfile.ReadError, EOFError):
        return None


def _normal(name: str) -> str:
    return name.lstrip("/").removeprefix("./")
