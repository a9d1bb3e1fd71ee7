"""MPEG-1, MPEG-2, MPEG-4 Part 2 and Motion JPEG headers."""

from __future__ import annotations

import re
from collections.abc import Iterator

from sureframe.media.syntax.base import CLOSED, DISPOSABLE, ENTRY, Bits, Doubt, Garbled, Inspector

# A start code and a header that says "not coded", with a little room.
_LONGEST_PLACEHOLDER = 10
# A pattern searches a whole packet faster than bytes.find does.
_PICTURE, _PLANE = re.compile(b"\0\0\1\0"), re.compile(b"\0\0\1\xb6")
_JPEG_FRAMES, _HUFFMAN, _SCAN, _QUANTISERS, _COMMENT = range(0xC0, 0xC4), 0xC4, 0xDA, 0xDB, 0xFE


class _Anchored(Inspector):
    """B-frames are shown at once and never referred to. Other frames wait for the next of their kind."""

    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self._anchor = 0

    def _place(self, *, is_b: bool, is_entry: bool, has_headers: bool) -> tuple[int, int]:
        if is_b:
            return (0 if has_headers else DISPOSABLE), ((self._anchor - 1) << 32) + self.count + 1
        self._anchor += 1
        return (ENTRY if is_entry else 0), self._anchor << 32

    @staticmethod
    def _only(code: re.Pattern[bytes], data: bytes) -> int:
        at = data.find(code.pattern)
        if at < 0 and len(data) > 16 and b"\0\0\1" not in data[:4]:
            raise Garbled("a packet lacks its start code")
        if at < 0 or code.search(data, at + 4):
            raise Doubt("a packet holds no picture, or several packed together")
        return at


class Mpeg2(_Anchored):
    def _read(self, data: bytes) -> tuple[int, int]:
        at = self._only(_PICTURE, data)
        sequence = data.find(b"\0\0\1\xb3", 0, at)
        if sequence >= 0:
            self.sizes.add(tuple(data[sequence + 4 : sequence + 7]))
        extensions = data[at : max(at, data.find(b"\0\0\1\1", at))].split(b"\0\0\1\xb5")[1:]
        if any(body[0] >> 4 == 8 and body[2] & 3 != 3 for body in extensions):
            raise Doubt("pictures are coded as separate fields")
        kind = data[at + 5] >> 3 & 7
        if kind not in (1, 2, 3):
            raise Garbled("a picture is of an unknown type")
        # Quantiser matrices last until the next sequence header, so they can't be left out or entered after.
        has_matrices = any(body[0] >> 4 == 3 for body in extensions)
        return self._place(
            is_b=kind == 3, is_entry=kind == 1 and sequence >= 0, has_headers=sequence >= 0 or has_matrices
        )


class Mpeg4(_Anchored):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self._layer = self._layer_header(extradata)

    @staticmethod
    def _layer_header(headers: bytes) -> bytes | None:
        return next((part for part in headers.split(b"\0\0\1")[1:] if part[:1] and part[0] >> 4 == 2), None)

    def _read(self, data: bytes) -> tuple[int, int]:
        at = self._only(_PLANE, data)
        if len(data) - at < 64 and len(data[at:].rstrip(b"\0\x7f")) <= _LONGEST_PLACEHOLDER:
            raise Doubt("a packet may be a placeholder that shows no picture")
        if at and (layer := self._layer_header(data[:at])) is not None:
            if layer != (self._layer or layer):
                raise Doubt("the stream's set-up changes midway")
            self._layer = layer
        kind = data[at + 4] >> 6
        return self._place(is_b=kind == 2, is_entry=kind == 0, has_headers=at > 0)


class Mjpeg(Inspector):
    """A decoder keeps tables, and what some comments say, until another picture replaces them."""

    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self._settings: set[tuple[int, int]] = set()

    def _read(self, data: bytes) -> tuple[int, int]:
        settings, size = set(), None
        for marker, body in self._segments(data):
            if marker in _JPEG_FRAMES:
                bits = Bits(body[1:5])
                size = size or (bits.take(16), bits.take(16))
            elif marker in (_HUFFMAN, _QUANTISERS):
                settings |= {(marker, table) for table in self._tables(marker, body)}
            elif marker == _COMMENT:
                settings.add((marker, 0))
        if size is None:
            raise Garbled("a packet holds no picture")
        self.sizes.add(size)
        if not settings >= self._settings:
            raise Doubt("a picture relies on the tables of an earlier one")
        self._settings = settings
        return ENTRY | CLOSED | DISPOSABLE, self.count

    @staticmethod
    def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
        """The marker and body of each, up to the first scan."""
        at = data.find(b"\xff\xd8") + 2
        while at + 1 < len(data) and data[at] == 0xFF and (marker := data[at + 1]) != _SCAN:
            end = at + (1 if marker == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4]))
            yield marker, data[at + 4 : end]
            at = end

    @staticmethod
    def _tables(marker: int, body: bytes) -> Iterator[int]:
        at = 0
        while at < len(body):
            if marker == _HUFFMAN:
                yield body[at]
                at += 17 + sum(body[at + 1 : at + 17])
            else:
                yield body[at] & 15
                at += 129 if body[at] >> 4 else 65
