"""Motion JPEG headers (ITU-T T.81, annex B)."""

from __future__ import annotations

from collections.abc import Iterator

from sureframe.media.bitstream.base import (
    CLOSED_GOP,
    NON_REFERENCE,
    RANDOM_ACCESS,
    Bits,
    BitstreamError,
    HeaderParser,
    IndexUnreliable,
)

_SOF = range(0xC0, 0xC4)
_DHT = 0xC4
_SOS = 0xDA
_DQT = 0xDB
_COM = 0xFE


class Mjpeg(HeaderParser):
    """Checks that no picture inherits a table or a comment's setting, which a decoder keeps until replaced."""

    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self._settings: set[tuple[int, int]] = set()

    def _read(self, data: bytes) -> tuple[int, int]:
        settings = set()
        size = None
        for marker, body in self._segments(data):
            if marker in _SOF:
                bits = Bits(body[1:5])  # Skips P, the sample precision.
                if size is None:
                    size = (bits.read(16), bits.read(16))  # Y (lines), X (samples per line)
            elif marker in (_DHT, _DQT):
                settings |= {(marker, table) for table in self._tables(marker, body)}
            elif marker == _COM:
                settings.add((marker, 0))
        if size is None:
            raise BitstreamError("a packet holds no picture")
        self.sizes.add(size)
        if not settings >= self._settings:
            raise IndexUnreliable("a picture relies on the tables of an earlier one")
        self._settings = settings
        return RANDOM_ACCESS | CLOSED_GOP | NON_REFERENCE, self.count

    @staticmethod
    def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
        """The marker and body of each marker segment, from SOI up to the first SOS."""
        at = data.find(b"\xff\xd8") + 2
        while at + 1 < len(data) and data[at] == 0xFF:
            marker = data[at + 1]
            if marker == _SOS:
                return
            if marker == 0xFF:  # A fill byte.
                end = at + 1
            else:
                end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
            yield marker, data[at + 4 : end]
            at = end

    @staticmethod
    def _tables(marker: int, body: bytes) -> Iterator[int]:
        """The identifier of each table in a DHT or DQT segment."""
        at = 0
        while at < len(body):
            if marker == _DHT:
                yield body[at]
                at += 17 + sum(body[at + 1 : at + 17])  # Tc and Th, 16 code counts, then the values
            else:
                yield body[at] & 15
                # Pq and Tq, then 64 values of 16 or 8 bits
                if body[at] >> 4:
                    at += 129
                else:
                    at += 65
