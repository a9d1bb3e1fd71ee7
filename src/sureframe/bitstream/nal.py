"""The NAL units, parameter sets and picture order counts that H.264 and HEVC have in common."""

from __future__ import annotations

from collections.abc import Iterator

from sureframe.bitstream.base import BitstreamError, HeaderParser

RECOVERY_POINT = 6
# Buffering, timing, filler, user data and picture hashes: SEI messages that change no later picture.
INERT_SEI = frozenset({0, 1, 3, 4, 5, 132})
_START = b"\0\0\1"


def unescaped(data: bytes) -> bytes:
    return data.replace(b"\0\0\3", b"\0\0")


def sei_messages(payload: bytes) -> Iterator[tuple[int, bytes]]:
    """The type and body of each message, as far as they can be read."""
    data, at = unescaped(payload), 0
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


def is_whole(unit: bytes) -> bool:
    """Whether a unit of whole bytes, such as a message, ends in its stop bit."""
    return unit.rstrip(b"\0").endswith(b"\x80")


def sized_units(data: bytes, at: int, count: int) -> tuple[list[bytes], int]:
    """``count`` units with 16-bit lengths, as avcC and hvcC records list them, and where they end."""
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
        self._sets: dict[tuple[int, int], tuple[bytes, int]] = {}
        self._epoch = 0
        self._anchor: int | None = None
        if extradata and not extradata.startswith((_START, b"\0" + _START)):
            self._length_size, units = self._record(extradata)
        else:
            units = [extradata[start:end] for start, end in self._units(extradata)]
        for unit in units:
            self._parameter_set(unit)
        self.setup_changed = False

    def _record(self, extradata: bytes) -> tuple[int, list[bytes]]:
        """The size of a unit's length field, and the parameter sets, from the container's record."""
        raise NotImplementedError

    def _parameter_set(self, unit: bytes) -> None:
        raise NotImplementedError

    def _units(self, data: bytes) -> list[tuple[int, int]]:
        """Where each unit starts and ends."""
        width, size, units = self._length_size, len(data), []
        if width:
            end = 0
            while end < size:
                start = end + width
                end = start + int.from_bytes(data[end:start])
                if end > size or end == start:
                    raise BitstreamError("a packet's units don't add up to its size")
                units.append((start, end))
            return units
        found = data.find(_START)
        while 0 <= found < size - 3:
            start, found = found + 3, data.find(_START, found + 3)
            units.append((start, size if found < 0 else found))
        return units

    def _remember(self, key: tuple[int, int], unit: bytes) -> None:
        unit = unit.rstrip(b"\0")
        if key not in self._sets or self._sets[key][0] != unit:
            self.setup_changed = True
        self._sets[key] = unit, self.count

    def _uses(self, sps: tuple[int, int], pps: tuple[int, int]) -> None:
        self.setup_at = min(self._sets[sps][1], self._sets[pps][1])

    def _restart_order(self) -> None:
        self._epoch += 1 << 33
        self._anchor = None

    def _order(self, count: int, width: int, *, anchors: bool) -> int:
        """Extend a picture order count from its low ``width`` bits to the value nearest the last anchor's."""
        if width > 16:
            raise BitstreamError("a parameter set holds an impossible number")
        wrap = 1 << width
        if self._anchor is not None:
            step = (count - self._anchor) % wrap
            count = self._anchor + (step - wrap if step > wrap // 2 else step)
        if anchors:
            self._anchor = count
        return self._epoch + count
