"""Follows the packets in a RealMedia file's DATA chunk, each of which says where the next starts."""

from __future__ import annotations

from collections.abc import Iterator

from sureframe.media.container.formats.search import find_next
from sureframe.storage.block_cache import BlockCache

_MOST_HEADERS = 1024
_MOST_TRIES = 100_000
"""After this many places that are no packet, the rest of the file counts as lost."""
_DATA_HEADER = 18
_PACKET_HEADER = 12
_TRAILER = 32
"""Some writers count a little more than their packets."""


def breaks(content: BlockCache) -> Iterator[tuple[int, int]]:
    """The spans of bytes that no packet accounts for, each from the start of the packet before."""
    at, end = _data(content)
    previous = at
    tries = iter(range(_MOST_TRIES))
    while at + _TRAILER < end and content.read(at, 4) not in (b"INDX", b"DATA"):
        content.heartbeat.beat()
        length = _length(content, at)
        if length:
            previous = at
            at += length
        else:
            at = _next_packet(content, at, end, tries)
            yield previous, at


def _data(content: BlockCache) -> tuple[int, int]:
    """Where the first DATA chunk's packets start and end."""
    at = 0
    for _ in range(_MOST_HEADERS):
        header = content.read(at, 8)
        size = int.from_bytes(header[4:])
        if header.startswith(b"DATA"):
            return at + _DATA_HEADER, min(at + size, content.size)
        if size < 8:
            break
        at += size
    return 0, 0


def _length(content: BlockCache, at: int) -> int:
    """The length of the packet that starts there, or 0. Its version is 0 or 1, and its stream's number is small."""
    header = content.read(at, 6)
    length = int.from_bytes(header[2:4])
    is_packet = len(header) == 6 and int.from_bytes(header[:2]) <= 1 and not header[4]
    if is_packet and length >= _PACKET_HEADER:
        return length
    return 0


def _next_packet(content: BlockCache, at: int, end: int, tries: Iterator[int]) -> int:
    """A packet has no marker, so one counts only if another follows it."""
    for _ in tries:
        if at >= end:
            break
        at = find_next(content, b"\0\0", at + 1)
        # Only the last zeros of a run can start a packet.
        ahead = content.read(at, 512)
        at += max(0, len(ahead) - len(ahead.lstrip(b"\0")) - 3)
        length = _length(content, at)
        if length and _length(content, at + length):
            return at
    return end
