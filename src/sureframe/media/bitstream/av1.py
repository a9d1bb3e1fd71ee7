"""AV1 headers. A packet is one temporal unit, which shows exactly one frame."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from sureframe.media.bitstream.av1_sequence import parse_sequence_header, states_own_size
from sureframe.media.bitstream.base import (
    CLOSED_GOP,
    RANDOM_ACCESS,
    BitstreamError,
    HeaderParser,
    IndexUnreliable,
)

SEQUENCE = 1
FRAME_HEADER = 3
FRAME = 6
_DELIMITER = 2
_METADATA = 5
_PADDING = 15
_MIN_HEADER_BYTES = 3


def obus(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each OBU's obu_type, and where its payload starts and ends."""
    at = 0
    while at < len(data):
        header = data[at]
        at += 1
        if header & 4:  # obu_extension_flag
            at += 1
        size = len(data) - at
        if header & 2:  # obu_has_size_field, then obu_size as leb128()
            size = 0
            for shift in range(0, 56, 7):
                if at >= len(data):
                    raise BitstreamError("a packet ends inside a unit's size")
                size |= (data[at] & 127) << shift
                at += 1
                if data[at - 1] < 128:
                    break
        if header & 128 or at + size > len(data):  # obu_forbidden_bit
            raise BitstreamError("a packet's units don't add up to its size")
        yield header >> 3 & 15, at, at + size
        at += size


def most_pixels(extradata: bytes) -> int:
    """The largest frame that the av1C record's sequence header allows, or 0 if that is unknown."""
    if extradata[:1] == b"\x81":
        data = extradata[4:]
    else:
        data = extradata
    with contextlib.suppress(IndexUnreliable, IndexError):
        for kind, start, end in obus(data):
            if kind == SEQUENCE:
                return parse_sequence_header(data[start:end]).most_pixels
    return 0


class Av1(HeaderParser):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self._sequence: bytes | None = None

    def is_one_shown_picture(self, data: bytes) -> bool:
        heads = [data[start] for kind, start, _ in obus(data) if kind in (FRAME_HEADER, FRAME)]
        return len(heads) == 1 and heads[0] & 0x90 == 0x10  # show_existing_frame, show_frame

    def _read(self, data: bytes) -> tuple[int, int]:
        shown = 0
        frames = 0
        flags = 0
        has_sequence = False
        has_other_obus = False
        for kind, start, end in obus(data):
            if kind == SEQUENCE:
                sequence = data[start:end]
                has_sequence = True
                if (
                    sequence != (self._sequence or sequence) or sequence[0] & 8
                ):  # reduced_still_picture_header
                    raise IndexUnreliable("the stream's set-up changes midway, or is that of a still picture")
                self._sequence = sequence
            elif kind in (FRAME_HEADER, FRAME):
                head = data[start]
                if head < 128 and end - start < _MIN_HEADER_BYTES:
                    raise BitstreamError("a header ends early")
                shows_existing = head >> 7  # show_existing_frame
                is_key = not head & 0x60  # frame_type
                is_shown = head >> 4 & 1  # show_frame
                if shows_existing or is_shown:
                    shown += 1
                if has_sequence and not frames and not shows_existing and is_key and is_shown:
                    flags = RANDOM_ACCESS | CLOSED_GOP
                frames += 1
                if (
                    not shows_existing
                    and self._sequence
                    and states_own_size(self._sequence, data[start : start + 2])
                ):
                    self.needs_counting = "frames state sizes of their own"
            elif kind not in (_METADATA, _PADDING) and (kind != _DELIMITER or end > start):
                has_other_obus = True
        if has_other_obus and not frames:
            raise BitstreamError("a packet holds neither a frame nor filler")
        if shown != 1:
            raise IndexUnreliable("a packet shows no picture, or several")
        return flags, self.count
