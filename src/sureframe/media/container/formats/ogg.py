"""Finds where an Ogg file lost pages of a stream, by their checksums and sequence numbers (RFC 3533, section 6)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sureframe.media.container.formats.checksums import crc32_msb
from sureframe.media.container.formats.search import find_next
from sureframe.storage.block_cache import BlockCache

_CAPTURE = b"OggS\0"
_HEADER = 27
_FIRST_PAGE = 2
_LAST_PAGE = 4
_MOST_BAD_PAGES = 10_000
"""Each may cost a checksum of 64 KB. After this many, the rest of the file counts as lost."""


class _Page(NamedTuple):
    start: int
    end: int
    flags: int
    serial: int
    number: int
    granule: int
    """It is 0 for a page of headers, and -1 for one on which no packet ends."""


def breaks(content: BlockCache, stream: int) -> Iterator[int]:
    """The offsets at which pages of the stream with that index are missing.

    A capture of a live stream skips numbers after its headers. There, a jump counts only after broken bytes.
    """
    serials: list[int] = []
    latest: _Page | None = None
    broken_at: int | None = None
    is_past_headers = False
    end = 0
    for page in _pages(content):
        if page.start > end and broken_at is None:
            broken_at = end
        end = page.end
        if page.flags & _FIRST_PAGE and len(serials) <= stream:
            serials.append(page.serial)
        if serials[stream:] != [page.serial]:
            continue
        if page.flags & _FIRST_PAGE:  # Joined files may use one serial number.
            is_past_headers = False
        if latest is not None and page.number != latest.number + 1:
            if broken_at is not None:
                yield broken_at
            elif is_past_headers:
                yield page.start
        if page.granule > 0:
            is_past_headers = True
        latest = page
        broken_at = None
    is_unfinished = latest is not None and not latest.flags & _LAST_PAGE
    if is_unfinished and (broken_at is not None or end < content.size):
        yield content.size


def _pages(content: BlockCache) -> Iterator[_Page]:
    """Those whose checksums are right."""
    at = 0
    failures = 0
    while at < content.size and failures < _MOST_BAD_PAGES:
        content.heartbeat.beat()
        header = content.read(at, _HEADER + 255).ljust(_HEADER, b"\0")
        segments = header[_HEADER : _HEADER + header[26]]
        page = b""
        if header.startswith(_CAPTURE):
            page = content.read(at, _HEADER + len(segments) + sum(segments))
        if page and crc32_msb(page[:22] + bytes(4) + page[26:], 0) == int.from_bytes(header[22:26], "little"):
            serial = int.from_bytes(header[14:18], "little")
            number = int.from_bytes(header[18:22], "little")
            granule = int.from_bytes(header[6:14], "little", signed=True)
            yield _Page(at, at + len(page), header[5], serial, number, granule)
            at += len(page)
        else:
            failures += 1
            at = find_next(content, _CAPTURE, at + 1)
