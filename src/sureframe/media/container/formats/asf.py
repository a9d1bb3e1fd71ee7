"""Finds where an ASF file (WMV) lost data, by its fixed-size packets and the numbers of the objects in them.

The layout is in the Advanced Systems Format specification, revision 01.20, sections 3.2 and 5.2.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sureframe.storage.block_cache import BlockCache

# The starts of the GUIDs.
_FILE_PROPERTIES = b"\xa1\xdc\xab\x8c"
_DATA = b"\x36\x26\xb2\x75"
_MOST_HEADER_OBJECTS = 4096
_PACKET_SIZES = range(32, (1 << 20) + 1)
_WIDTHS = 0, 1, 2, 4


class _Malformed(Exception):
    pass


class _Payload(NamedTuple):
    """A piece of one media object, such as a frame."""

    stream: int
    number: int
    offset: int
    length: int
    total: int
    """The whole object's length, or 0 if it isn't stated."""


class _Layout(NamedTuple):
    start: int
    end: int
    packet_size: int
    states_length: bool


def breaks(content: BlockCache, stream: int) -> Iterator[tuple[int, int]]:
    """The spans of bytes within which data of the stream with that number was lost."""
    layout = _layout(content)
    if layout is None:
        return
    size = layout.packet_size
    previous: _Payload | None = None
    previous_at = layout.start
    for at in range(layout.start, layout.end - size + 1, size):
        content.heartbeat.beat()
        try:
            payloads = [one for one in _payloads(content.read(at, size)) if one.stream == stream]
        except _Malformed:
            if not layout.states_length and _is_index(content, at):
                return
            # The damage may have begun anywhere in the packet before.
            yield max(layout.start, at - size), at + size
            previous = None
            continue
        for payload in payloads:
            if previous is not None and not _follows(previous, payload):
                yield previous_at, at + 1
            previous = payload
            previous_at = at


def _follows(previous: _Payload, payload: _Payload) -> bool:
    """Whether no piece of an object is missing between the two."""
    end = previous.offset + previous.length
    if payload.offset:
        return (payload.number, payload.offset) == (previous.number, end)
    return end >= previous.total


def _is_index(content: BlockCache, at: int) -> bool:
    """Whether an object that ends within the file starts here, as an index does after the last packet."""
    return 24 <= int.from_bytes(content.read(at + 16, 8), "little") <= content.size - at


def _layout(content: BlockCache) -> _Layout | None:
    """None unless the header says where packets of one size lie."""
    header_end = int.from_bytes(content.read(16, 8), "little")
    data = content.read(min(header_end, content.size), 50)
    properties = b""
    at = 30
    for _ in range(_MOST_HEADER_OBJECTS):
        if at >= min(header_end, content.size):
            break
        if content.read(at, 4) == _FILE_PROPERTIES:
            properties = content.read(at, 104)
            break
        at += max(24, int.from_bytes(content.read(at + 16, 8), "little"))
    if len(properties) < 104 or not data.startswith(_DATA) or properties[92:96] != properties[96:100]:
        return None
    packet_size = int.from_bytes(properties[92:96], "little")
    if packet_size not in _PACKET_SIZES:
        return None
    start = header_end + 50
    length = int.from_bytes(data[16:24], "little")
    is_broadcast = properties[88] & 1
    if is_broadcast or length <= 50:
        return _Layout(start, content.size, packet_size, states_length=False)
    return _Layout(start, min(content.size, header_end + length), packet_size, states_length=True)


class _Fields:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.at = 0

    def read(self, width: int) -> int:
        self.skip(width)
        return int.from_bytes(self._data[self.at - width : self.at], "little")

    def read_as(self, flags: int, shift: int) -> int:
        """A field whose width two bits of the flags give."""
        return self.read(_WIDTHS[flags >> shift & 3])

    def skip(self, count: int) -> None:
        self.at += count
        if count < 0 or self.at > len(self._data):
            raise _Malformed


def _payloads(packet: bytes) -> list[_Payload]:
    fields = _Fields(packet)
    flags = fields.read(1)
    if flags & 0x80:  # Error correction data comes first.
        fields.skip(flags & 15)
        flags = fields.read(1)
    widths = fields.read(1)
    if widths >> 6 != 1:  # A stream's number always takes one byte.
        raise _Malformed
    length = fields.read_as(flags, 5) or len(packet)
    fields.read_as(flags, 1)  # The sequence number.
    end = length - fields.read_as(flags, 3)  # Padding fills the rest.
    fields.skip(6)  # The send time and the duration.
    has_several = flags & 1
    several = 1
    if has_several:
        several = fields.read(1)
    payloads = []
    for _ in range(several & 63):
        stream = fields.read(1) & 127
        number = fields.read_as(widths, 4)
        offset = fields.read_as(widths, 2)
        replicated = fields.read_as(widths, 0)
        total = 0
        if replicated >= 8:
            total = fields.read(4)
            fields.skip(replicated - 4)
        else:
            fields.skip(replicated)
        if has_several:
            size = fields.read_as(several, 6)
        else:
            size = end - fields.at
        fields.skip(size)
        if replicated == 1:  # Several whole objects, with a time in place of the offset.
            offset = 0
        if not stream or offset > total > 0:
            raise _Malformed
        payloads.append(_Payload(stream, number, offset, size, total))
    if length > len(packet):
        raise _Malformed
    return payloads
