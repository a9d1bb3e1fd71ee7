"""Lists the members of a tar archive, and goes on past damage and past the joint of two archives.

tarfile parses each header. Its own loop would stop in silence at the first one that is bad, and trusts every size.
"""

from __future__ import annotations

import io
import posixpath
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from sureframe.errors import Reason, StorageError
from sureframe.storage.local_file import TAR_HEADER, require_header
from sureframe.storage.members.compressed import Content
from sureframe.storage.members.listed import Member

MOST_MEMBERS = 5_000_000
LARGEST_HEADER = 256 << 10
"""Of one member, with its long name, its extended attributes and its map of holes."""
LARGEST_EXTRACTED = 2 << 30
"""Of a compressed or sparse member, which is held in memory while it is read."""
MOST_READ_WHILE_LISTING = 1 << 30
LONGEST_GAP = 1 << 30
"""How far to look for the next header."""

_SCAN_CHUNK = 64 << 10
_MAGIC_OFFSET = 257
_END_MARK = 2 * TAR_HEADER


class TarEntry(NamedTuple):
    name: str
    unique_name: str
    """As it is written in a ``tar://`` URL. No other entry has it."""
    member: Member
    part: int
    """How many gaps and joints come before it."""
    content: bytes | None = None
    check: str = ""
    """If its content was read, a word for ``Member.sidecars``."""


class Gap(NamedTuple):
    """A stretch in which at least one member is lost."""

    before: int
    """The place in the listing of the entry that follows it."""
    size: int
    cause: str


class TarListing(NamedTuple):
    entries: list[TarEntry]
    """In the order in which they are stored."""
    gaps: list[Gap]
    cut: str | None
    """Why the listing ends before the archive's end mark."""
    version: int | None = None


class _Header(NamedTuple):
    info: tarfile.TarInfo
    archive: tarfile.TarFile
    crc: int
    """Of the block before the member's bytes."""


class _BadHeader(Exception):
    pass


def normal_name(name: str) -> str:
    return name.lstrip("/").removeprefix("./")


def list_members(
    content: Content, size: int, is_read: Callable[[str, int], bool], most_members: int = MOST_MEMBERS
) -> TarListing:
    """``size`` is the file's. ``is_read`` tells, by a member's name and size, whether to keep its content."""
    return _Lister(content, size, is_read, most_members).run()


def extract(content: Content, member: Member) -> bytes:
    """The bytes of a compressed or sparse member, if it is still where it was listed."""
    assert member.start is not None and member.header is not None
    file = _File(content)
    try:
        header = _header_at(file, member.start)
        require_header(file.last_block, member.header)
        data = _content(header) if header.info.size == member.size else None
    except _BadHeader:
        data = None
    if data is None:
        raise StorageError(Reason.MISSING, "the archive has been rewritten since its members were listed")
    return data


def require_extractable(size: int) -> None:
    if size > LARGEST_EXTRACTED:
        raise StorageError(Reason.UNREACHABLE, _too_large(size))


def require_sidecars(content: Content, sidecars: str) -> None:
    for word in sidecars.split():
        offset, size, crc = map(int, word.split(","))
        require_header(content.read(offset, size), crc)


class _File(io.RawIOBase):
    """What tarfile reads. It can go back over its last read for nothing, which a compressed stream can't."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._at = 0
        self._recent = b""
        self._recent_at = 0
        self.allowance: int | None = None
        """How many more bytes the current header may take."""
        self.last_block = b""

    def read(self, count: int = -1) -> bytes:
        if self.allowance is not None:
            if count < 0:
                raise _BadHeader("gives a negative size")
            if count > self.allowance:
                raise _BadHeader(f"is larger than the limit of {LARGEST_HEADER >> 10} KiB")
            self.allowance -= count
        start = self._at - self._recent_at
        data = self._recent[start : start + count] if start >= 0 else b""
        if len(data) < count:
            self._recent_at = self._at + len(data)
            self._recent = self._content.read(self._recent_at, count - len(data))
            data += self._recent
        self._at += len(data)
        self.last_block = data[-TAR_HEADER:]
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset
        return offset

    def tell(self) -> int:
        return self._at


def _header_at(file: _File, at: int) -> _Header:
    file.seek(at)
    file.allowance = LARGEST_HEADER
    try:
        archive = tarfile.TarFile(fileobj=file)
        info = archive.next()
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError):
        info = None
    finally:
        file.allowance = None
    if info is None:
        raise _BadHeader("is damaged")
    if info.size < 0 or archive.offset < info.offset_data:
        raise _BadHeader("gives a negative size")
    return _Header(info, archive, zlib.crc32(file.last_block))


def _content(header: _Header) -> bytes | None:
    """None if the archive ends first, or a sparse member's map is wrong."""
    holes: Any = header.info.sparse or []
    if any(not 0 <= offset <= offset + size <= header.info.size for offset, size in holes):
        return None
    try:
        file = header.archive.extractfile(header.info)
        return file.read() if file else None
    except (tarfile.TarError, ValueError, IndexError):
        return None


def _too_large(size: int) -> str:
    return f"a member of {size:,} bytes is over the limit of {LARGEST_EXTRACTED >> 30} GiB for extracting"


class _Lister:
    def __init__(
        self, content: Content, size: int, is_read: Callable[[str, int], bool], most_members: int
    ) -> None:
        self._content = content
        self._file = _File(content)
        self._size = size
        self._is_read = is_read
        self._most_members = most_members
        self._entries: list[TarEntry] = []
        self._links: dict[int, str] = {}
        """The target of each entry that is a link."""
        self._gaps: list[Gap] = []
        self._cut: str | None = None
        self._part = 0
        self._part_start = 0
        self._bytes_read = 0

    def run(self) -> TarListing:
        at = 0
        for _ in range(self._most_members + 1):
            try:
                following = self._add(_header_at(self._file, at), at)
            except _BadHeader as error:
                following = self._skip(at, f"the header at byte {at:,} {error}")
            if following is None:
                entries = _with_unique_names(self._followed())
                return TarListing(entries, self._gaps, self._cut or self._content.fault)
            at = following
        raise StorageError(Reason.BAD_ROW, f"it has more members than the limit of {self._most_members:,}")

    def _add(self, header: _Header, at: int) -> int | None:
        """Returns where the next header is."""
        info = header.info
        name = normal_name(info.name)
        end = header.archive.offset
        if info.islnk() or info.issym():
            folder = posixpath.dirname(info.name) if info.issym() else ""
            target = posixpath.normpath(posixpath.join(folder, info.linkname))
            self._links[len(self._entries)] = normal_name(target)
            self._entries.append(TarEntry(name, name, Member(None, 0), self._part))
            return end
        stored = end - info.offset_data
        if self._content.is_compressed and stored > LARGEST_EXTRACTED:
            self._cut = _too_large(stored)
            return None
        if not info.isreg():
            if stored and not self._reaches(end):
                raise _BadHeader("gives a size past the archive's end")
            return end

        member = Member(info.offset_data, info.size, str(info.mtime), header.crc)
        if self._content.is_compressed or info.issparse():
            member = member._replace(offset=None, start=at)
        entry = TarEntry(name, name, member, self._part)
        if self._is_read(name, info.size):
            entry = self._with_content(entry, header)
        last_byte = end if info.issparse() else info.offset_data + info.size
        if entry.content is not None or not stored or self._reaches(last_byte):
            self._entries.append(entry)
            return end
        self._entries.append(entry._replace(member=member._replace(is_cut=True)))
        self._cut = self._content.fault or "it is cut off"
        if self._content.is_compressed:
            return None
        # If a header follows after all, then the size was wrong.
        found = self._next_header(info.offset_data)[0]
        if found is not None:
            self._cut = None
            self._note_gap(at, found, f"the header at byte {at:,} gives a size past the archive's end")
        return found

    def _with_content(self, entry: TarEntry, header: _Header) -> TarEntry:
        info = header.info
        self._bytes_read += info.size
        if self._bytes_read > MOST_READ_WHILE_LISTING:
            limit = MOST_READ_WHILE_LISTING >> 30
            raise StorageError(
                Reason.BAD_ROW, f"its text and JSON files hold more than the limit of {limit} GiB"
            )
        data = _content(header)
        if data is None or info.issparse():
            return entry._replace(content=data)
        check = f"{info.offset_data - TAR_HEADER},{TAR_HEADER + len(data)},{zlib.crc32(data, header.crc)}"
        return entry._replace(content=data, check=check)

    def _reaches(self, end: int) -> bool:
        if not self._content.is_compressed:
            return end <= self._size
        self._file.seek(end - 1)
        return bool(self._file.read(1))

    def _skip(self, at: int, cause: str) -> int | None:
        """Pass over the archive's end mark, or over damage. Returns where the next header is."""
        found, end, is_blank = self._next_header(at)
        length = end - at
        # A writer ends with two blocks of zeros, and most then fill up a record.
        is_padded = (
            end - self._part_start
        ) % tarfile.RECORDSIZE == 0 and length <= tarfile.RECORDSIZE + _END_MARK
        if found is not None:
            if is_blank and length >= _END_MARK and (length == _END_MARK or is_padded):
                self._part += 1
                self._part_start = found
            else:
                self._note_gap(at, found, cause)
        elif length >= LONGEST_GAP:
            self._cut = f"{cause}, and no other follows within the limit of {LONGEST_GAP >> 30} GiB"
        elif length < TAR_HEADER:
            self._cut = self._content.fault or "it is cut off"
        elif not is_blank and at == 0:
            self._cut = f"it is not a tar archive: {cause}"
        elif not is_blank:
            self._note_gap(at, end, cause)
        elif length > tarfile.RECORDSIZE + _END_MARK:
            self._cut = f"its last {length:,} bytes are zeros, as in a download that never finished"
        return found

    def _note_gap(self, start: int, end: int, cause: str) -> None:
        self._part += 1
        if self._gaps and self._gaps[-1].before == len(self._entries):
            self._gaps[-1] = self._gaps[-1]._replace(size=self._gaps[-1].size + end - start)
        else:
            self._gaps.append(Gap(len(self._entries), end - start, cause))

    def _next_header(self, start: int) -> tuple[int | None, int, bool]:
        """The next block after ``start`` that looks like a header, where the search ended, and if it met only zeros."""
        is_blank = True
        at = start
        self._file.seek(start)
        while at - start < LONGEST_GAP:
            chunk = self._file.read(_SCAN_CHUNK)
            for match in re.finditer(b"ustar", chunk):
                block = match.start() - _MAGIC_OFFSET
                if block % TAR_HEADER == 0 and at + block > start:
                    return at + block, at + block, is_blank and chunk[:block] == bytes(block)
            is_blank = is_blank and chunk == bytes(len(chunk))
            at += len(chunk)
            if len(chunk) < _SCAN_CHUNK:
                break
        return None, at, is_blank

    def _followed(self) -> list[TarEntry]:
        """A link gets its target's place and content. One that leads nowhere is as good as cut off."""
        entries = self._entries
        files = {entry.name: entry for place, entry in enumerate(entries) if place not in self._links}
        latest: dict[str, TarEntry] = {}
        for place, entry in enumerate(entries):
            if place in self._links:
                name = self._links[place]
                target = (
                    latest.get(name) or files.get(name) or entry._replace(member=Member(None, 0, is_cut=True))
                )
                entries[place] = target._replace(name=entry.name, part=entry.part)
            latest[entry.name] = entries[place]
        return entries


def _with_unique_names(entries: list[TarEntry]) -> list[TarEntry]:
    """``::`` would end the name in a URL. Of several members with one name the last keeps it, as tar has it."""
    left = Counter(entry.name for entry in entries)
    taken = set(left)
    numbers: Counter[str] = Counter()
    named = []
    for entry in entries:
        left[entry.name] -= 1
        name = re.sub(":(?=:|$)|(?<=:):", "%3A", entry.name)
        if left[entry.name] or name != entry.name:
            plain = name
            while name in taken:
                numbers[plain] += 1
                name = f"{plain};{numbers[plain]}"
            taken.add(name)
        named.append(entry._replace(unique_name=name))
    return named
