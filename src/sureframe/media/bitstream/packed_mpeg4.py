"""MPEG-4 Part 2 with packed B-frames, as DivX and Xvid write it.

A P-frame shares its packet with the B-frame after it. Any further B-frames come a packet early, and a placeholder
(an N-VOP) then makes up the count. FFmpeg's decoder holds such a B-frame, and decodes it in place of the next packet.
So each packet stands for one picture, and this parser says where that picture's bytes are. It accepts only the
patterns for which that is certain.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from sureframe.media.bitstream.base import HIDDEN, NON_REFERENCE, Bits, BitstreamError, IndexUnreliable
from sureframe.media.bitstream.mpeg import VOP, Mpeg4

_DIVX_NAME = re.compile(rb"\0\0\x01\xb2DivX\d+(?:b|Build)\d+(p?)")
_GROUP_OF_VOPS = b"\0\0\1\xb3"
_I_VOP = 0
_B_VOP = 2
_SHORTEST_HELD = 8
"""The decoder looks for a picture to hold only in this many bytes or more."""
_LONGEST_STEP = 1 << 16
"""The decoder keeps the ticks between two reference pictures in 16 bits."""
_UNUSUAL = "pictures are packed in an unusual way"


def is_packed(headers: bytes) -> bool:
    """Whether the stream's user data tells the decoder to look for packed pictures."""
    return _DIVX_NAME.findall(headers)[-1:] == [b"p"]


class Place(NamedTuple):
    """Where a picture's bytes are."""

    packet: int
    offset: int
    size: int


class _VopHeader(NamedTuple):
    kind: int
    seconds: int
    """modulo_time_base."""
    ticks: int
    is_coded: bool


class PackedMpeg4(Mpeg4):
    """``read`` tells of the picture that a decoder decodes on being given the packet."""

    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self.places: list[Place] = []
        """For each packet so far."""
        self._held: tuple[Place, bytes] | None = None
        self._ticks_per_second, self._is_low_delay = _parse_vol(self._vol or b"")
        self._tick_bits = max(1, (self._ticks_per_second - 1).bit_length())
        # Of the last two pictures that are not B-frames.
        self._seconds = (0, 0)
        self._times = (0, 0)
        self.ends_in_placeholder = False
        """What a decoder then gives at the end depends on its version."""
        self.has_packing = False
        """Whether any packet so far has held more or less than its one picture."""

    def _read(self, data: bytes) -> tuple[int, int]:
        held = self._held
        self._held = None
        if held is not None:
            self._hold_or_drop(data)
            place, picture = held
        else:
            picture = self._first_picture(data)
            place = Place(self.count, 0, len(picture))
        self.places.append(place)
        if len(picture) == 1:  # An encoder writes such a byte while it waits for the frames after a B-frame.
            self.has_packing = True
            self.ends_in_placeholder = True
            return HIDDEN | NON_REFERENCE, 0
        at = picture.find(VOP.pattern)
        if at < 0:
            raise IndexUnreliable("a packet holds no picture")
        if at and not all(_DIVX_NAME.findall(picture, 0, at)):
            raise IndexUnreliable("the stream stops being packed")
        header = self._parse_vop(picture, at)
        self._note_time(header, picture[:at])
        self.ends_in_placeholder = not header.is_coded
        if header.is_coded:
            return self._read_picture(picture, at)
        if at:
            raise IndexUnreliable(_UNUSUAL)
        self.has_packing = True
        return HIDDEN, 0  # It is no picture, but later B-frames are timed by it.

    def _first_picture(self, data: bytes) -> bytes:
        """Any second picture is held."""
        starts = [found.start() for found in VOP.finditer(data)]
        if len(starts) < 2:
            return data
        if len(starts) > 2 or not self._parse_vop(data, starts[0]).is_coded:
            raise IndexUnreliable(_UNUSUAL)
        self._hold(data, starts[1])
        return data[: starts[1]]

    def _hold_or_drop(self, data: bytes) -> None:
        """The held picture is decoded in place of this packet, so the packet is lost unless it is held in turn."""
        if not VOP.match(data) or VOP.search(data, 4):
            raise IndexUnreliable(_UNUSUAL)
        header = self._parse_vop(data, 0)
        is_dropped = len(data) < _SHORTEST_HELD or header.kind not in (_I_VOP, _B_VOP)
        if header.is_coded or not is_dropped:
            self._hold(data, 0)

    def _hold(self, data: bytes, at: int) -> None:
        picture = data[at:]
        header = self._parse_vop(picture, 0)
        if header.kind != _B_VOP or not header.is_coded or len(picture) < _SHORTEST_HELD:
            raise IndexUnreliable(_UNUSUAL)
        self.has_packing = True
        self._held = Place(self.count, at, len(picture)), picture

    def _parse_vop(self, data: bytes, at: int) -> _VopHeader:
        bits = Bits(data[at + 4 : at + 12])
        kind = bits.read(2)  # vop_coding_type
        seconds = 0
        while bits.read(1):
            seconds += 1
        fields = bits.read(self._tick_bits + 3)  # A marker bit, vop_time_increment, a marker bit, vop_coded.
        if not fields & 2:
            raise IndexUnreliable("a picture's time has another length than the stream's set-up says")
        ticks = fields >> 2 & (1 << self._tick_bits) - 1
        return _VopHeader(kind, seconds, ticks, bool(fields & 1))

    def _note_time(self, header: _VopHeader, before: bytes) -> None:
        """The decoder passes over a B-frame whose time is not between those of its two references."""
        earlier_seconds, seconds = self._seconds
        group = before.find(_GROUP_OF_VOPS)
        if group >= 0:
            bits = Bits(before[group + 4 : group + 7])
            hours = bits.read(5)
            minutes = bits.read(7) >> 1  # A marker bit follows.
            seconds = 3600 * hours + 60 * minutes + bits.read(6)
        earlier_time, time = self._times
        if header.kind != _B_VOP:
            self._seconds = seconds, seconds + header.seconds
            self._times = time, (seconds + header.seconds) * self._ticks_per_second + header.ticks
            return
        own_time = (earlier_seconds + header.seconds) * self._ticks_per_second + header.ticks
        is_between = earlier_time < own_time < time < earlier_time + _LONGEST_STEP
        if before or self._is_low_delay or not is_between:
            raise IndexUnreliable("a B-frame is not timed between its references")


def _parse_vol(vol: bytes) -> tuple[int, bool]:
    """The ticks in a second, and whether a decoder may show pictures without waiting for B-frames."""
    bits = Bits(vol[1:32])
    bits.read(9)  # random_accessible_vol, video_object_type_indication
    if bits.read(1):  # is_object_layer_identifier
        bits.read(7)  # video_object_layer_verid, video_object_layer_priority
    if bits.read(4) == 15:  # aspect_ratio_info
        bits.read(16)  # par_width, par_height
    is_low_delay = True
    if bits.read(1):  # vol_control_parameters
        bits.read(2)  # chroma_format
        is_low_delay = bool(bits.read(1))
        if bits.read(1):  # vbv_parameters
            bits.read(79)
    if bits.read(2):  # video_object_layer_shape
        raise IndexUnreliable("the pictures are not rectangles")
    ticks_per_second = bits.read(17) & 0xFFFF  # A marker bit, vop_time_increment_resolution.
    if not ticks_per_second:
        raise BitstreamError("a header holds an impossible number")
    return ticks_per_second, is_low_delay
