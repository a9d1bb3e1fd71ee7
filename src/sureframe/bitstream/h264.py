"""H.264 headers (ITU-T H.264, 7.3)."""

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
from sureframe.bitstream.nal import (
    INERT_SEI,
    RECOVERY_POINT,
    NalParser,
    is_whole,
    sei_messages,
    sized_units,
    unescaped,
)

_SLICE, _IDR, _SEI, _SPS, _PPS, _DELIMITER, _FILLER = 1, 5, 6, 7, 8, 9, 12
_B_SLICE, _I_SLICE = 1, 2
_HEAD_BYTES = 8
_OPENING_BITS = 8 + 9
"""The unit's header, then room for the usual slice type and parameter set number."""
_AFTER_OPENING = 8 * _HEAD_BYTES - _OPENING_BITS
_HIGH_PROFILES = frozenset({44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 144, 244})


class _Sequence(NamedTuple):
    bits_before_field_flag: int
    order_type: int
    order_bits: int
    frames_only: bool
    size: tuple[int, ...]


class _Shortcut(NamedTuple):
    """What holds for every slice that opens with the same bits, until a parameter set arrives."""

    flags: int
    bits_after_order: int
    order_bits: int
    setup_at: int


def _skip_scaling_list(bits: Bits, length: int) -> None:
    scale = 8
    for _ in range(length):
        code = bits.golomb()
        scale = (scale + ((code + 1) // 2 if code & 1 else -(code // 2))) % 256
        if scale == 0:
            return


def _sequence(bits: Bits) -> tuple[int, _Sequence]:
    profile = bits.take(24) >> 16
    identity, plane_bits = bits.golomb(), 0
    if profile in _HIGH_PROFILES:
        chroma = bits.golomb()
        plane_bits = 2 * bits.take(1) if chroma == 3 else 0
        bits.golomb(), bits.golomb(), bits.take(1)
        if bits.take(1):
            for matrix in range(12 if chroma == 3 else 8):
                if bits.take(1):
                    _skip_scaling_list(bits, 16 if matrix < 6 else 64)
    frame_number_bits = bits.golomb() + 4
    order_type = bits.golomb()
    order_bits = bits.golomb() + 4 if order_type == 0 else 0
    if order_type == 1:
        bits.take(1), bits.golomb(), bits.golomb()
        for _ in range(bits.golomb()):
            bits.golomb()
    bits.golomb(), bits.take(1)
    size = [bits.golomb(), bits.golomb()]
    frames_only = bool(bits.take(1))
    bits.take(1 if frames_only else 2)
    size += [bits.golomb() for _ in range(4)] if bits.take(1) else [0] * 4
    return identity, _Sequence(
        plane_bits + frame_number_bits, order_type, order_bits, frames_only, tuple(size)
    )


def _is_filler(unit: bytes) -> bool:
    """Whether a sound packet with no picture may hold it."""
    kind = unit[0] & 31
    if unit[0] & 128:
        return False
    if kind in (_SEI, _FILLER):
        return is_whole(unit)
    if _DELIMITER <= kind < _FILLER:
        return len(unit.rstrip(b"\0")) <= 2
    # Parameter sets, further views, and private data.
    return kind in (_SPS, _PPS, 13, 14, 15, 19, 20, 21) or kind >= 24


class H264(NalParser):
    def __init__(self, extradata: bytes) -> None:
        self._sequences: dict[int, _Sequence] = {}
        self._sequence_of: dict[int, int] = {}
        self._shortcuts: dict[int, _Shortcut] = {}
        super().__init__(extradata)

    def _record(self, extradata: bytes) -> tuple[int, list[bytes]]:
        sequences, at = sized_units(extradata, 6, extradata[5] & 31)
        pictures, _ = sized_units(extradata, at + 1, extradata[at])
        return (extradata[4] & 3) + 1, sequences + pictures

    def _parameter_set(self, unit: bytes) -> None:
        kind, bits = unit[0] & 31, Bits(unescaped(unit[1:1024]))
        self._shortcuts.clear()
        if kind == _SPS:
            identity, sequence = _sequence(bits)
            self._sequences[identity] = sequence
            self._remember((kind, identity), unit[1:])
        elif kind == _PPS:
            identity = bits.golomb()
            self._sequence_of[identity] = bits.golomb()
            self._remember((kind, identity), unit[1:])

    def _read(self, data: bytes) -> tuple[int, int]:
        start = self._length_size
        is_one_unit = start and start + int.from_bytes(data[:start]) == len(data)
        if is_one_unit and (picture := self._familiar(unescaped(data[start : start + 16]))):
            return picture
        picture = None
        allowed, recovers, is_exact = ~0, False, True
        units = self._units(data)
        for start, end in units:
            kind = data[start] & 31
            if kind in (_SLICE, _IDR):
                if data[start + 1] & 128:  # The slice starts at the first macroblock.
                    if picture is not None:
                        raise IndexUnreliable("a packet holds two pictures")
                    head = unescaped(data[start : start + 16])
                    picture = (not recovers and self._familiar(head)) or self._picture(head, recovers)
            elif kind == _SEI:
                for message, body in sei_messages(data[start + 1 : end]):
                    # A recovery point whose count is zero. Intra refresh sends larger counts.
                    if message == RECOVERY_POINT and body[:1] >= b"\x80":
                        recovers, is_exact = True, bool(body[0] & 64)
                    if message not in INERT_SEI:
                        allowed = ~NON_REFERENCE
            elif kind not in (_DELIMITER, _FILLER):
                self._parameter_set(data[start:end])
                allowed = ~NON_REFERENCE
        if picture is None:
            if not all(_is_filler(data[start:end]) for start, end in units):
                raise BitstreamError("a packet holds neither a picture nor filler")
            raise IndexUnreliable("a packet holds no picture")
        if not is_exact and picture[0] == RANDOM_ACCESS:
            raise IndexUnreliable("a keyframe says that decoding from it is only approximate")
        return picture[0] & allowed, picture[1]

    def _familiar(self, head: bytes) -> tuple[int, int] | None:
        """As ``_picture``, if the unit is a slice that opens as an earlier one did."""
        value = int.from_bytes(head[:_HEAD_BYTES])
        known = self._shortcuts.get(value >> _AFTER_OPENING) if len(head) >= _HEAD_BYTES else None
        if known is None:
            return None
        flags, after, width, self.setup_at = known
        return flags, self._order(value >> after & (1 << width) - 1, width, anchors=not flags)

    def _picture(self, head: bytes, recovers: bool) -> tuple[int, int]:
        header, bits = head[0], Bits(head[1:])
        bits.take(1)
        slice_type, pps = bits.golomb() % 5, bits.golomb()
        is_in_opening = len(head) >= _HEAD_BYTES and 8 * len(head) - bits.left <= _OPENING_BITS
        sps = self._sequence_of[pps]
        sequence = self._sequences[sps]
        self._uses((_SPS, sps), (_PPS, pps))
        self.sizes.add(sequence.size)
        bits.take(sequence.bits_before_field_flag)
        if not sequence.frames_only and bits.take(1):
            raise IndexUnreliable("pictures are coded as separate fields")
        is_reference = bool(header & 0x60)
        if header & 31 == _IDR:
            bits.golomb()
            self._restart_order()
            flags = RANDOM_ACCESS | CLOSED_GOP
        elif recovers and slice_type == _I_SLICE and is_reference:
            flags = RANDOM_ACCESS
        else:
            flags = 0 if is_reference else NON_REFERENCE
        if sequence.order_type == 0:
            width = sequence.order_bits
            order = self._order(bits.take(width), width, anchors=is_reference)
            after = bits.left - 8 * (len(head) - _HEAD_BYTES)
            if (
                is_in_opening
                and sequence.frames_only
                and not (flags & RANDOM_ACCESS or recovers)
                and after >= 0
            ):
                opening = int.from_bytes(head[:_HEAD_BYTES]) >> _AFTER_OPENING
                self._shortcuts[opening] = _Shortcut(flags, after, width, self.setup_at)
            return flags, order
        if sequence.order_type == 1 and slice_type == _B_SLICE:
            raise IndexUnreliable("the display order of the B-frames is only implied")
        return flags, self._epoch + self.count
