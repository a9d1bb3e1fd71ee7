"""Follows the packs and packets of an MPEG program stream (H.222.0, 2.5.3). Each says where the next starts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sureframe.media.container.formats.search import find_next
from sureframe.storage.block_cache import BlockCache

_START_CODE = b"\0\0\1"
_PROGRAM_END = 0xB9
_PACK = 0xBA
_MOST_FRAMING = 64
"""Discs and recorders put up to this many bytes of their own between packs."""
_VIDEO_CD_SECTOR = 2324
"""A Video CD keeps its rate with whole sectors of zeros."""
_RAW_CD_SECTOR = 2352
_CD_SYNC = b"\0" + b"\xff" * 10 + b"\0"
"""A Video CD's DAT file keeps each sector's header, which starts with this."""
_ZERO_END = bytes(16)


class Break(NamedTuple):
    start: int
    end: int
    is_plain: bool
    """Zeros have plainly taken the place of data. Other breaks may be padding, or a recorder's own notes."""


def breaks(content: BlockCache, end: int) -> Iterator[Break]:
    """The spans of bytes before ``end`` that no pack accounts for, each from the start of the packet before."""
    at = 0
    previous = 0
    while at < end:
        content.heartbeat.beat()
        length = _length(content.read(at, 14))
        if length:
            previous = at
            at += length
            continue
        found = find_next(content, _START_CODE + bytes([_PACK]), at + 1)
        head = content.read(at, min(found - at, _MOST_FRAMING))
        is_zeros = not any(head)
        follows_end = content.read(previous, 4) == _START_CODE + bytes([_PROGRAM_END])
        if not follows_end and not _is_padding(head, found - at):
            began_earlier = not at or content.read(max(0, at - len(_ZERO_END)), len(_ZERO_END)) == _ZERO_END
            is_plain = is_zeros and began_earlier
            # Files often start or end with something else, such as a tag.
            if is_plain or (at and found < content.size):
                yield Break(previous, found, is_plain)
        at = found


def _is_padding(head: bytes, length: int) -> bool:
    """Whether that many bytes between packs, which start with ``head``, may be a disc's or a recorder's own."""
    if length <= _MOST_FRAMING:
        return True
    if _CD_SYNC in head:
        return length % _RAW_CD_SECTOR <= _MOST_FRAMING
    # Twenty more zeros follow each of a Video CD's audio packs.
    return not any(head) and length % _VIDEO_CD_SECTOR in (0, 20)


def _length(header: bytes) -> int:
    """The length of the pack header or packet that starts with these bytes, or 0 if none does."""
    if len(header) < 4 or not header.startswith(_START_CODE) or header[3] < _PROGRAM_END:
        return 0
    if header[3] == _PROGRAM_END:
        return 4
    if header[3] != _PACK:
        return 6 + int.from_bytes(header[4:6])
    is_mpeg_2 = len(header) == 14 and header[4] >> 6 == 1
    if not is_mpeg_2:
        return 12
    return 14 + (header[13] & 7)
