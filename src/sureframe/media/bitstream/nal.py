"""The NAL units, parameter sets and picture order counts (POC) that H.264 and HEVC have in common."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sureframe.media.bitstream.base import BitstreamError, HeaderParser

RECOVERY_POINT = 6
# Buffering, timing, filler, user data and picture hashes: SEI messages that change no later picture.
INERT_SEI = frozenset({0, 1, 3, 4, 5, 132})
_START_CODE = b"\0\0\1"
_MOST_UNITS = 262_144
"""The largest H.264 picture has 139,264 macroblocks, and so no more slices than that."""
_TOO_MANY_UNITS = f"a packet holds more than {_MOST_UNITS} units"


class Coding(NamedTuple):
    """What an SPS says of the pictures that a decoder must hold. Lengths are in luma samples, for 4:2:0."""

    size: tuple[int, int]
    """Height and width before cropping."""
    crop: tuple[int, int, int, int]
    """Left, right, top and bottom."""
    references: int
    reorder: int | None = None
    """H.264's max_num_reorder_frames, if the SPS gives it."""


def unescaped(data: bytes) -> bytes:
    """Remove the emulation prevention bytes."""
    return data.replace(b"\0\0\3", b"\0\0")


def sei_messages(payload: bytes) -> Iterator[tuple[int, bytes]]:
    """The payloadType and payload of each SEI message, as far as they can be read."""
    data = unescaped(payload)
    at = 0
    while at + 2 < len(data):
        fields = [0, 0]
        for field in (0, 1):
            while at < len(data) - 1 and data[at] == 255:
                fields[field] += 255
                at += 1
            fields[field] += data[min(at, len(data) - 1)]
            at += 1
        yield fields[0], data[at : at + fields[1]]
        at += fields[1]


def has_stop_bit(unit: bytes) -> bool:
    """Whether a byte-aligned NAL unit, such as an SEI, ends in its rbsp_stop_one_bit."""
    return unit.rstrip(b"\0").endswith(b"\x80")


def sized_units(data: bytes, at: int, count: int) -> tuple[list[bytes], int]:
    """Read ``count`` NAL units with 16-bit lengths, as avcC and hvcC list them. Also returns their end offset."""
    units = []
    for _ in range(count):
        end = at + 2 + int.from_bytes(data[at : at + 2])
        units.append(data[at + 2 : end])
        at = end
    return units, at


class NalParser(HeaderParser):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self._length_size = 0
        self._parameter_sets: dict[tuple[int, int], tuple[bytes, int]] = {}
        self._poc_base = 0
        self._anchor: int | None = None
        if extradata and not extradata.startswith((_START_CODE, b"\0" + _START_CODE)):
            self._length_size, units = self._parse_record(extradata)
        else:
            units = [extradata[start:end] for start, end in self._nal_units(extradata)]
        for unit in units:
            self._parse_parameter_set(unit)
        self.extradata_units = units
        self.parameter_sets_changed = False

    def units(self, data: bytes) -> list[bytes]:
        """A packet's NAL units, without their lengths or start codes."""
        return [data[start:end] for start, end in self._nal_units(data)]

    def coding(self) -> Coding:
        """From the SPS that the picture uses. Call it after reading one packet."""
        raise NotImplementedError

    def is_sequence_header(self, unit: bytes) -> bool:
        """Whether the NAL unit is an SPS or a VPS."""
        raise NotImplementedError

    def is_parameter_set(self, unit: bytes) -> bool:
        raise NotImplementedError

    def _parse_record(self, extradata: bytes) -> tuple[int, list[bytes]]:
        """Parse the avcC or hvcC record: the size of a NAL unit's length field, and the parameter sets."""
        raise NotImplementedError

    def _parse_parameter_set(self, unit: bytes) -> None:
        raise NotImplementedError

    def _nal_units(self, data: bytes) -> list[tuple[int, int]]:
        """Where each NAL unit starts and ends, by length fields or by Annex B start codes."""
        width = self._length_size
        size = len(data)
        units = []
        if width:
            end = 0
            while end < size:
                start = end + width
                end = start + int.from_bytes(data[end:start])
                if end > size or end == start:
                    raise BitstreamError("a packet's units don't add up to its size")
                units.append((start, end))
                if len(units) > _MOST_UNITS:
                    raise BitstreamError(_TOO_MANY_UNITS)
            return units
        found = data.find(_START_CODE)
        while 0 <= found < size - 3:
            start = found + 3
            found = data.find(_START_CODE, found + 3)
            end = size if found < 0 else found
            units.append((start, end))
            if len(units) > _MOST_UNITS:
                raise BitstreamError(_TOO_MANY_UNITS)
        return units

    def _store_parameter_set(self, key: tuple[int, int], unit: bytes) -> None:
        unit = unit.rstrip(b"\0")
        if key not in self._parameter_sets or self._parameter_sets[key][0] != unit:
            self.parameter_sets_changed = True
        self._parameter_sets[key] = unit, self.count

    def _note_active_sets(self, sps: tuple[int, int], pps: tuple[int, int]) -> None:
        self.parameter_sets_at = min(self._parameter_sets[sps][1], self._parameter_sets[pps][1])

    def _restart_poc(self) -> None:
        """Start a new POC range, as an IDR picture does, that sorts after all earlier pictures."""
        self._poc_base += 1 << 33
        self._anchor = None

    def _extend_poc(self, count: int, width: int, *, anchors: bool) -> int:
        """Extend a POC from its low ``width`` bits to the value nearest the anchor's, as a display order key.

        The anchor is the previous reference picture in H.264, and prevTid0Pic in HEVC.
        """
        if width > 16:
            raise BitstreamError("a parameter set holds an impossible number")
        wrap = 1 << width
        if self._anchor is not None:
            step = (count - self._anchor) % wrap
            if step > wrap // 2:
                step -= wrap
            count = self._anchor + step
        if anchors:
            self._anchor = count
        return self._poc_base + count
