"""Follows the key, length and value triplets of an MXF file (SMPTE ST 377-1). Each says where the next starts."""

from __future__ import annotations

from collections.abc import Iterator

from sureframe.media.container.formats.search import find_next
from sureframe.storage.block_cache import BlockCache

_KEY = b"\x06\x0e\x2b\x34"
_PARTITION = _KEY + b"\x02\x05\x01\x01\x0d\x01\x02\x01\x01"
HEADER = _PARTITION + b"\x02"
_FOOTER = _PARTITION + b"\x04"


def breaks(content: BlockCache) -> Iterator[tuple[int, int]]:
    """The spans of bytes that no triplet accounts for, each from the last byte of the triplet before."""
    at = find_next(content, HEADER, 0)
    while at < content.size and content.read(at, len(_FOOTER)) != _FOOTER:
        content.heartbeat.beat()
        value = _value(content, at)
        if value is not None and value.stop <= content.size:
            at = value.stop
        else:
            found = find_next(content, _KEY, at + 1)
            yield at - 1, found
            at = found


def is_cut_short(content: BlockCache) -> bool:
    """Whether the header, which must start the file, places the footer beyond its end."""
    value = _value(content, 0)
    return value is not None and int.from_bytes(content.read(value.start + 24, 8)) >= content.size


def _value(content: BlockCache, at: int) -> range | None:
    """The bytes of the value whose key is there. Its length is coded by ASN.1's basic rules."""
    header = content.read(at, 25)
    if len(header) < 17 or not header.startswith(_KEY) or header[16] > 0x88:
        return None
    if header[16] < 0x80:
        return range(at + 17, at + 17 + header[16])
    width = header[16] - 0x80
    start = at + 17 + width
    return range(start, start + int.from_bytes(header[17 : 17 + width]))
