"""A member of a zip or tar archive, named as fsspec does: ``zip://member::archive``.

The archive is read as a source of its own, so its reads are retried and can't stall for long. Its listing is kept,
and a member that isn't compressed is read as a byte range.
"""

from __future__ import annotations

import errno
import io
import posixpath
import tarfile
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from sureframe.errors import Reason, StorageError
from sureframe.forks import Locked
from sureframe.storage.base import Source
from sureframe.storage.block_cache import BlockCache, BlockCacheFile
from sureframe.storage.heartbeat import Heartbeat
from sureframe.storage.local_file import TAR_HEADER, FileIdentity, FileRange, FileVersion, require_header
from sureframe.storage.members import MEMBER_URL, Member
from sureframe.storage.redaction import former_key, redact
from sureframe.threads import Cancelled

_KEPT_MEMBERS = 500_000
_ZIP_HEADER = 30


class _Listings(Locked):
    """The members of the archives that were read last."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: OrderedDict[object, dict[str, Member]] = OrderedDict()

    def get(self, key: object) -> dict[str, Member] | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def put(self, key: object, members: dict[str, Member]) -> None:
        with self._lock:
            self._kept[key] = members
            while len(self._kept) > 1 and sum(map(len, self._kept.values())) > _KEPT_MEMBERS:
                self._kept.popitem(last=False)


_listings = _Listings()


class ArchiveMember(Source):
    def __init__(self, url: str, archive: Source, listed: Member | None = None) -> None:
        found = MEMBER_URL.fullmatch(url)
        assert found is not None
        self._is_zip, self._name, self._archive = found[1] == "zip", _normal(found[2]), archive
        self.key = self.display_name = redact(
            f"{found[1]}://{found[2]}::{archive.key if archive.local else found[3]}"
        )
        self.former_key = former if (former := former_key(url)) != self.key else None
        self.is_copy, self.has_latency = archive.is_copy, archive.has_latency
        self._member = listed
        self._content: int | bytes | None = None
        """The offset of the member's bytes in the archive, or the bytes once extracted."""

    @property
    def local(self) -> FileRange | None:
        return part.local if (part := self._local_part()) else None

    def identity(self) -> FileIdentity | None:
        return part.identity() if (part := self._local_part()) else None

    def version(self) -> FileVersion:
        """A writer may give every member one date, so the archive's own version stands in for ctime."""
        member, whole = self._find(), self._archive.version()
        tag = None if whole.mtime is None else zlib.crc32(repr(whole).encode())
        return FileVersion(member.size, member.mtime, tag)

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
        then, found = self.version(), self.fingerprint()
        self._archive.start_afresh()
        return (then, found) if (self.version(), self.identity()) == (then, opened) else None

    def start_afresh(self) -> None:
        self._archive.start_afresh()
        self._member, self._content, self.is_copy = None, None, False

    def _local_part(self) -> Any:
        if self._is_zip or not hasattr(self._archive, "part") or (member := self._find()).offset is None:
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
        version = self._archive.version()
        if (members := _listings.get(key := (self._archive.key, version))) is None:
            members = _list_zip(self._archive) if self._is_zip else list_tar(self._archive).members
            if version.mtime is not None and not self._archive.is_copy:
                _listings.put(key, members)
        if self._name not in members:
            raise StorageError(Reason.MISSING, "the archive has no such member")
        return members[self._name]

    def _locate(self, member: Member) -> int | bytes:
        if member.offset is not None and member.header is not None:
            require_header(self._archive.fetch(member.offset - TAR_HEADER, TAR_HEADER), member.header)
            return member.offset
        if member.offset is not None:
            header = self._archive.fetch(member.offset, _ZIP_HEADER)
            name, extra = (int.from_bytes(header[at : at + 2], "little") for at in (26, 28))
            return member.offset + _ZIP_HEADER + name + extra
        with _opened(self._archive) as file:
            if self._is_zip:
                with zipfile.ZipFile(file) as packed:
                    return packed.read(
                        next(name for name in packed.namelist() if _normal(name) == self._name)
                    )
            with tarfile.open(fileobj=file) as tar:
                content = tar.extractfile(next(one for one in tar if _normal(one.name) == self._name))
                return content.read() if content else b""


class TarListing(NamedTuple):
    members: dict[str, Member]
    """In the order in which they are stored."""
    contents: dict[str, bytes]
    is_cut: bool
    repeated: list[str]
    """Names that several members have. The last of them counts."""


def list_tar(archive: Source, is_wanted: Callable[[str, int], bool] = lambda name, size: False) -> TarListing:
    """The members before any cut, and the content of those that are wanted, going by their names and sizes."""
    members, contents, links, size = {}, {}, {}, archive.version().size
    repeated: list[str] = []
    with _opened(archive) as file, tarfile.open(fileobj=file) as tar:
        is_plain = tar.fileobj is file
        try:
            while one := tar.next():
                if one.islnk() or one.issym():
                    folder = posixpath.dirname(one.name) if one.issym() else ""
                    links[_normal(one.name)] = _normal(
                        posixpath.normpath(posixpath.join(folder, one.linkname))
                    )
                    members[_normal(one.name)] = Member(None, 0)
                if not one.isreg():
                    continue
                name, is_cut = _normal(one.name), is_plain and one.offset_data + one.size > size
                repeated += [name] * (name in members)
                members[name] = Member(None, one.size, str(one.mtime), is_cut=is_cut)
                if is_plain and not one.issparse():
                    file.seek(one.offset_data - TAR_HEADER)
                    header = zlib.crc32(file.read(TAR_HEADER))
                    members[name] = members[name]._replace(offset=one.offset_data, header=header)
                if not is_cut and is_wanted(name, one.size) and (content := tar.extractfile(one)):
                    contents[name] = content.read()
            # tarfile takes a header that is damaged or missing for the end of the archive, which is a block of zeros.
            tar.fileobj.seek(tar.offset)
            is_whole = tar.fileobj.read(TAR_HEADER) == bytes(TAR_HEADER)
        except (tarfile.ReadError, EOFError):
            is_whole = False
    for name, target in links.items():
        if target in members and target not in links:
            members[name] = members[target]
            contents |= {name: contents[target]} if target in contents else {}
        else:
            del members[name]
    return TarListing(members, contents, not is_whole, repeated)


def _list_zip(archive: Source) -> dict[str, Member]:
    with _opened(archive) as file, zipfile.ZipFile(file) as packed:
        return {
            _normal(one.filename): Member(
                None if one.compress_type or one.flag_bits & 1 else one.header_offset, one.file_size
            )
            for one in packed.infolist()
            if not one.is_dir()
        }


@contextmanager
def _opened(archive: Source) -> Iterator[Any]:
    content = BlockCache(archive.fetch, archive.version().size, Heartbeat(), remote=True)
    try:
        with (
            open(local.path, "rb")
            if (local := archive.local) and not local.offset
            else _File(content) as file
        ):
            yield file
    except Cancelled:
        raise
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, OSError, EOFError, RuntimeError) as error:
        content.check()
        cause = str(error).partition("\n")[0].rstrip(":")
        raise StorageError(Reason.UNREACHABLE, f"the archive can't be read: {cause}") from None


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


def _normal(name: str) -> str:
    return name.lstrip("/").removeprefix("./")
