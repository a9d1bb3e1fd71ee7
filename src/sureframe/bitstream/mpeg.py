"""MPEG-1, MPEG-2 and MPEG-4 Part 2 headers."""

from __future__ import annotations

import re

from sureframe.bitstream.base import (
    NON_REFERENCE,
    RANDOM_ACCESS,
    BitstreamError,
    HeaderParser,
    IndexUnreliable,
)

# A start code and a header that says "not coded", with a little room.
_LONGEST_PLACEHOLDER = 10
# A pattern searches a whole packet faster than bytes.find does.
_PICTURE, _PLANE = re.compile(b"\0\0\1\0"), re.compile(b"\0\0\1\xb6")


class _Anchored(HeaderParser):
    """B-frames are shown at once and never referred to. Other frames wait for the next of their kind."""

    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self._anchor = 0

    def _place(self, *, is_b: bool, is_entry: bool, has_headers: bool) -> tuple[int, int]:
        if is_b:
            return (0 if has_headers else NON_REFERENCE), ((self._anchor - 1) << 32) + self.count + 1
        self._anchor += 1
        return (RANDOM_ACCESS if is_entry else 0), self._anchor << 32

    @staticmethod
    def _only(code: re.Pattern[bytes], data: bytes) -> int:
        at = data.find(code.pattern)
        if at < 0 and len(data) > 16 and b"\0\0\1" not in data[:4]:
            raise BitstreamError("a packet lacks its start code")
        if at < 0 or code.search(data, at + 4):
            raise IndexUnreliable("a packet holds no picture, or several packed together")
        return at


class Mpeg2(_Anchored):
    def _read(self, data: bytes) -> tuple[int, int]:
        at = self._only(_PICTURE, data)
        sequence = data.find(b"\0\0\1\xb3", 0, at)
        if sequence >= 0:
            self.sizes.add(tuple(data[sequence + 4 : sequence + 7]))
        extensions = data[at : max(at, data.find(b"\0\0\1\1", at))].split(b"\0\0\1\xb5")[1:]
        if any(body[0] >> 4 == 8 and body[2] & 3 != 3 for body in extensions):
            raise IndexUnreliable("pictures are coded as separate fields")
        kind = data[at + 5] >> 3 & 7
        if kind not in (1, 2, 3):
            raise BitstreamError("a picture is of an unknown type")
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
            raise IndexUnreliable("a packet may be a placeholder that shows no picture")
        if at and (layer := self._layer_header(data[:at])) is not None:
            if layer != (self._layer or layer):
                raise IndexUnreliable("the stream's set-up changes midway")
            self._layer = layer
        kind = data[at + 4] >> 6
        return self._place(is_b=kind == 2, is_entry=kind == 0, has_headers=at > 0)
