"""HEVC headers (ITU-T H.265, 7.3)."""

from __future__ import annotations

from typing import NamedTuple

from sureframe.bitstream.base import (
    CLOSED_GOP,
    NON_REFERENCE,
    RANDOM_ACCESS,
    Bits,
    BitstreamError,
    IndexUnreliable,
)
from sureframe.bitstream.nal import INERT_SEI, NalParser, is_whole, sei_messages, sized_units, unescaped

_LEADING, _SKIPPED_LEADING = range(6, 10), (8, 9)
_RANDOM_ACCESS, _IDR, _CRA = range(16, 22), (19, 20), 21
_VPS, _SPS, _PPS, _SEQUENCE_ENDS, _FILLER, _SEI = 32, 33, 34, (36, 37), 38, (39, 40)


class Sequence(NamedTuple):
    top_layer: int
    plane_bits: int
    order_bits: int
    size: tuple[int, ...]
    rest: Bits


class _Picture(NamedTuple):
    sequence: int
    has_output_flag: bool
    extra_bits: int


def _sequence(bits: Bits) -> tuple[int, Sequence]:
    top_layer = bits.take(8) >> 1 & 7
    bits.take(96)
    if top_layer:
        present = [(bits.take(1), bits.take(1)) for _ in range(8)][:top_layer]
        bits.take(sum(88 * profile + 8 * level for profile, level in present))
    identity = bits.golomb()
    plane_bits = 2 * bits.take(1) if bits.golomb() == 3 else 0
    size = [bits.golomb(), bits.golomb()]
    size += [bits.golomb() for _ in range(4)] if bits.take(1) else [0] * 4
    bits.golomb(), bits.golomb()
    return identity, Sequence(top_layer, plane_bits, bits.golomb() + 4, tuple(size), bits)


def _is_filler(unit: bytes) -> bool:
    """Whether a sound packet with no picture may hold it."""
    kind = unit[0] >> 1
    if unit[0] & 129 or unit[1] >> 3:
        return False
    if kind in (*_SEI, _FILLER):
        return is_whole(unit)
    if _PPS < kind < _FILLER:
        return len(unit.rstrip(b"\0")) <= 3
    # Parameter sets, and private data.
    return _VPS <= kind <= _PPS or kind >= 48


class Hevc(NalParser):
    header_bytes = 16
    header: tuple[Bits, Sequence]
    """The latest picture's first slice header, read as far as its order count, and its sequence."""

    def __init__(self, extradata: bytes) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._pictures: dict[int, _Picture] = {}
        self.has_layers = False
        self.sets_state = False
        """Whether the latest packet holds more than a picture, such as parameter sets."""
        self._ended = False
        self._after_broken_link = False
        super().__init__(extradata)

    def _record(self, extradata: bytes) -> tuple[int, list[bytes]]:
        units, at = [], 23
        for _ in range(extradata[22]):
            group, at = sized_units(extradata, at + 3, int.from_bytes(extradata[at + 1 : at + 3]))
            units += group
        return (extradata[21] & 3) + 1, units

    def _parameter_set(self, unit: bytes) -> None:
        if unit[0] & 1 or unit[1] >> 3:
            return
        kind, bits = unit[0] >> 1, Bits(unescaped(unit[2:256]))
        if kind == _VPS:
            self._remember((kind, bits.take(4)), unit)
        elif kind == _SPS:
            identity, sequence = _sequence(bits)
            self._sequences[identity] = sequence
            self._remember((kind, identity), unit)
        elif kind == _PPS:
            identity = bits.golomb()
            self._pictures[identity] = _Picture(bits.golomb(), bool(bits.take(2) & 1), bits.take(3))
            self._remember((kind, identity), unit)

    def _read(self, data: bytes) -> tuple[int, int]:
        picture: tuple[int, int] | None = None
        self.sets_state = False
        units = self._units(data)
        for start, end in units:
            kind = data[start] >> 1
            if data[start] & 1 or data[start + 1] >> 3:
                self.has_layers = True  # A further view or an alpha layer: only the base layer is shown.
            elif kind < _VPS:
                if data[start + 2] & 128:  # The picture's first slice.
                    if picture is not None:
                        raise IndexUnreliable("a packet holds two pictures")
                    bits = Bits(unescaped(data[start + 2 : start + self.header_bytes]))
                    picture = self._picture(kind, (data[start + 1] & 7) - 1, bits)
            elif kind <= _PPS:
                self._parameter_set(data[start:end])
                self.sets_state = True
            elif kind in _SEQUENCE_ENDS:
                self._ended = True
            elif kind in _SEI and any(sei not in INERT_SEI for sei, _ in sei_messages(data[start + 2 : end])):
                self.sets_state = True
        if picture is None:
            if not all(_is_filler(data[start:end]) for start, end in units):
                raise BitstreamError("a packet holds neither a picture nor filler")
            raise IndexUnreliable("a packet holds no picture")
        return picture[0] & ~(NON_REFERENCE * self.sets_state), picture[1]

    def _picture(self, kind: int, layer: int, bits: Bits) -> tuple[int, int]:
        if self._ended:
            raise IndexUnreliable("pictures follow the end of a sequence, where a decoder may drop some")
        if kind in _SKIPPED_LEADING and self._after_broken_link:
            raise IndexUnreliable("pictures refer across a splice")
        bits.take(1)
        flags, drops_earlier = 0, False
        if kind in _RANDOM_ACCESS:
            drops_earlier = bool(bits.take(1)) and kind != _CRA and self.count > 0
            flags = RANDOM_ACCESS | CLOSED_GOP if kind in _IDR else RANDOM_ACCESS
            self._after_broken_link = kind < _IDR[0]
            if kind != _CRA:
                self._restart_order()
        elif kind > _LEADING[-1]:
            raise BitstreamError("a picture is of a reserved type")
        pps = bits.golomb()
        picture = self._pictures[pps]
        sequence = self._sequences[picture.sequence]
        self._uses((_SPS, picture.sequence), (_PPS, pps))
        self.sizes.add(sequence.size)
        bits.take(picture.extra_bits), bits.golomb()
        if drops_earlier:  # Only now, since a header of junk may say so too.
            raise IndexUnreliable("a keyframe tells the decoder to drop earlier pictures")
        if picture.has_output_flag and not bits.take(1):
            raise IndexUnreliable("a picture is marked as not for output")
        bits.take(sequence.plane_bits)
        self.header = bits, sequence
        # Such a picture is unused by its own temporal layer only: a higher one may refer to it.
        unused_in_layer = kind < _RANDOM_ACCESS[0] and kind % 2 == 0
        if unused_in_layer and layer == sequence.top_layer:
            flags = NON_REFERENCE
        anchors = layer == 0 and not unused_in_layer and kind not in _LEADING
        width = 0 if kind in _IDR else sequence.order_bits
        return flags, self._order(bits.take(width), width, anchors=anchors)
