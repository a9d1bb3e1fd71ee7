"""Finds runs of zeros in coded pictures, as a lost disk sector leaves them. Decoders seldom complain of these."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

from sureframe.media.bitstream import av1
from sureframe.media.bitstream.base import IndexUnreliable

# Emulation prevention keeps 00 00 00 and 00 00 02 out of a NAL unit (H.264, 7.4.1; H.265, 7.4.2). Zeros may pad the
# unit's end, and so come before a start code.
_FORBIDDEN = re.compile(rb"\0\0(?:\x02|\0[^\0\x01])")
PADDING = re.compile(rb"\0{16,}")
_FORBIDDEN_OR_PADDING = re.compile(rb"\0\0(?:\x02|\0[^\0\x01]|\0{14})")
# No rule forbids zeros in arithmetic-coded data. But they stand for the likeliest symbols, which take so few bits that
# encoders don't write more than a few zeros in a row, even for a blank picture.
_SECTOR = bytes(512)
_LONG_END = bytes(32)
_START_CODE = b"\0\0\1"
_AV1_TILE_GROUP = 4


class Zeros(Enum):
    DAMAGE = auto()
    PADDING = auto()
    """A picture ends in many zeros, which may be legal padding or may stand where its end was."""


ZeroCheck = Callable[[Any], Zeros | None]
"""Takes a packet, or its bytes."""


def zero_check_for(codec: str, extradata: bytes) -> ZeroCheck | None:
    if codec in ("h264", "hevc"):
        return functools.partial(_in_nal_units, codec, length_size(codec, extradata))
    return {"vp8": _in_vpx, "vp9": _in_vpx, "av1": _in_av1}.get(codec)


def length_size(codec: str, extradata: bytes) -> int:
    """The bytes in each NAL unit's length field, or 0 if start codes separate the units."""
    at = 4 if codec == "h264" else 21
    is_record = len(extradata) > at and not extradata.startswith((_START_CODE, b"\0" + _START_CODE))
    if not is_record:
        return 0
    return (extradata[at] & 3) + 1


def nal_spans(data: bytes, width: int) -> Iterator[tuple[int, int]]:
    """Where each NAL unit starts and ends, as far as the packet can be followed."""
    if width:
        at = 0
        while True:
            start = at + width
            end = start + int.from_bytes(data[at:start])
            if not start < end <= len(data):
                return
            yield start, end
            at = end
    found = data.find(_START_CODE)
    while 0 <= found < len(data) - 3:
        start = found + 3
        found = data.find(_START_CODE, found + 3)
        if found < 0:
            yield start, len(data)
        else:
            yield start, found


def _in_nal_units(codec: str, width: int, packet: Any) -> Zeros | None:
    pattern = _FORBIDDEN if codec == "h264" else _FORBIDDEN_OR_PADDING
    if not pattern.search(packet, 4):
        return None
    data = bytes(packet)
    found = None
    for start, end in nal_spans(data, width):
        if codec == "h264":
            is_slice = 0 < data[start] & 31 <= 5
        else:
            is_slice = data[start] >> 1 < 32
        if is_slice:
            if _FORBIDDEN.search(data, start + 1, end):
                return Zeros.DAMAGE
            if codec == "hevc" and PADDING.search(data, start, end):
                found = Zeros.PADDING
        elif not width and _SECTOR in data[start:end].rstrip(b"\0"):
            # Cameras write unescaped zeros in their own messages. But this many hide the start codes of slices.
            return Zeros.DAMAGE
    return found


def _in_vpx(packet: Any) -> Zeros | None:
    if not _may_hold_zeros(packet):
        return None
    data = bytes(packet)
    # In a superframe, an index of at most 34 bytes follows the last frame.
    if data[-1] >> 5 == 6:
        data = data[:-34]
    return _in_coded_data(data)


def _in_av1(packet: Any) -> Zeros | None:
    if not _may_hold_zeros(packet):
        return None
    data = bytes(packet)
    try:
        units = list(av1.obus(data))
    except (IndexUnreliable, IndexError):
        return Zeros.DAMAGE
    found = {
        _in_coded_data(data[start:end]) for kind, start, end in units if kind in (av1.FRAME, _AV1_TILE_GROUP)
    }
    # A zero byte reads as a unit of a reserved type that takes up the rest of the packet.
    if Zeros.DAMAGE in found or (not units[-1][0] and data[units[-1][1] :].strip(b"\0")):
        return Zeros.DAMAGE
    if Zeros.PADDING in found or not units[-1][0]:
        return Zeros.PADDING
    return None


def _in_coded_data(data: bytes) -> Zeros | None:
    if _SECTOR in data.rstrip(b"\0"):
        return Zeros.DAMAGE
    if not data.endswith(_LONG_END):
        return None
    return Zeros.PADDING


def _may_hold_zeros(packet: Any) -> bool:
    view = memoryview(packet)
    if len(view) > len(_SECTOR) and b"\0\0\0\0" in bytes(view[:: len(_SECTOR) // 4]):
        return True
    return not view[-1] and view[-len(_LONG_END) :] == _LONG_END
