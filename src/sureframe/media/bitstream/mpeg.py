"""MPEG-1, MPEG-2 and MPEG-4 Part 2 headers."""

from __future__ import annotations

import re

from sureframe.media.bitstream.base import (
    NON_REFERENCE,
    RANDOM_ACCESS,
    BitstreamError,
    HeaderParser,
    IndexUnreliable,
)

_ENCODER_NAME = re.compile(rb"\0\0\x01\xb2((?:Lavc|XviD|DivX|FFmpe|ffmpeg)[^\0]*)")
# A start code and a VOP header with vop_coded = 0 (an N-VOP), with a little room.
_LONGEST_PLACEHOLDER = 10
_TEMPORAL_REFERENCES = 1024
# picture_start_code and vop_start_code. A regex searches a whole packet faster than bytes.find does.
_PICTURE = re.compile(b"\0\0\1\0")
VOP = re.compile(b"\0\0\1\xb6")


class _MpegParser(HeaderParser):
    """B-frames are shown at once and are never references. An I- or P-frame waits for the next I or P."""

    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self._anchor = 0

    def _flags_and_order(self, *, is_b: bool, is_random_access: bool, has_headers: bool) -> tuple[int, int]:
        if is_b:
            flags = 0 if has_headers else NON_REFERENCE
            return flags, ((self._anchor - 1) << 32) + self.count + 1
        self._anchor += 1
        flags = RANDOM_ACCESS if is_random_access else 0
        return flags, self._anchor << 32

    @staticmethod
    def _find_picture(code: re.Pattern[bytes], data: bytes) -> int:
        """The offset of the packet's one picture start code."""
        at = data.find(code.pattern)
        if at < 0 and len(data) > 16 and b"\0\0\1" not in data[:4]:
            raise BitstreamError("a packet lacks its start code")
        if at < 0 or code.search(data, at + 4):
            raise IndexUnreliable("a packet holds no picture, or several packed together")
        return at


class Mpeg2(_MpegParser):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self._anchor_at = 0
        # The temporal_reference of the latest I- or P-frame, and that of the picture due to be shown next.
        self._anchor_number = 0
        self._due_number = 0

    def _note_number(self, number: int, *, is_b: bool, starts_group: bool) -> None:
        """The B-frames after an I- or P-frame have all the numbers between it and the one before."""
        assert self.skips is not None
        if is_b:
            is_due = number == self._due_number
            self._due_number = (number + 1) % _TEMPORAL_REFERENCES
        else:
            is_due = self._due_number == self._anchor_number
            self._due_number = 0 if starts_group else (self._anchor_number + 1) % _TEMPORAL_REFERENCES
        if not is_due and self._anchor_at:
            self.skips.append(self._anchor_at)
        if not is_b:
            self._anchor_at = self.count
            self._anchor_number = number

    def _read(self, data: bytes) -> tuple[int, int]:
        at = self._find_picture(_PICTURE, data)
        sequence = data.find(b"\0\0\1\xb3", 0, at)  # sequence_header_code
        if sequence >= 0:
            self.sizes.add(
                tuple(data[sequence + 4 : sequence + 7])
            )  # horizontal_size_value, vertical_size_value
            parts = data[sequence:at].split(b"\0\0\1\xb5")[1:]
            # The start of the sequence_display_extension.
            self._note_tags("colour description", [part[:4] for part in parts if part and part[0] >> 4 == 2])
        extensions = data[at : max(at, data.find(b"\0\0\1\1", at))].split(b"\0\0\1\xb5")[1:]
        # A picture_coding_extension whose picture_structure is not "frame".
        if any(body[0] >> 4 == 8 and body[2] & 3 != 3 for body in extensions):
            raise IndexUnreliable("pictures are coded as separate fields")
        kind = data[at + 5] >> 3 & 7  # picture_coding_type: I, P or B
        if kind not in (1, 2, 3):
            raise BitstreamError("a picture is of an unknown type")
        if self.skips is not None:
            starts_group = data.find(b"\0\0\1\xb8", 0, at) >= 0  # group_start_code
            self._note_number(
                int.from_bytes(data[at + 4 : at + 6]) >> 6, is_b=kind == 3, starts_group=starts_group
            )
        # A quant_matrix_extension lasts until the next sequence header. So its picture can't be skipped, and
        # decoding can start only at a sequence header.
        has_matrices = any(body[0] >> 4 == 3 for body in extensions)
        return self._flags_and_order(
            is_b=kind == 3,
            is_random_access=kind == 1 and sequence >= 0,
            has_headers=sequence >= 0 or has_matrices,
        )


class Mpeg4(_MpegParser):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata)
        self._vol = self._vol_header(extradata)
        self._first_encoder = _ENCODER_NAME.findall(extradata)

    @staticmethod
    def _vol_header(headers: bytes) -> bytes | None:
        """The video object layer (VOL) header, if there is one."""
        return next((part for part in headers.split(b"\0\0\1")[1:] if part[:1] and part[0] >> 4 == 2), None)

    def _read(self, data: bytes) -> tuple[int, int]:
        at = self._find_picture(VOP, data)
        if len(data) - at < 64 and len(data[at:].rstrip(b"\0\x7f")) <= _LONGEST_PLACEHOLDER:
            raise IndexUnreliable("a packet may be a placeholder that shows no picture")
        return self._read_picture(data, at)

    def _read_picture(self, data: bytes, at: int) -> tuple[int, int]:
        """For a packet whose one picture starts at ``at``, and is known to be coded."""
        vol = None
        if at:
            vol = self._vol_header(data[:at])
        if vol is not None:
            if self._vol and vol != self._vol:
                raise IndexUnreliable("the stream's set-up changes midway")
            self._vol = vol
            parts = data[:at].split(b"\0\0\1")
            self._note_tags(
                "colour description", [part for part in parts if part[:1] == b"\xb5"]
            )  # VisualObject
        # FFmpeg imitates the encoder that user data names, from then on, even after a seek.
        names = []
        if at:
            names = _ENCODER_NAME.findall(data, 0, at)
        if names or not self.count:
            self._note_tags("encoder", names or self._first_encoder)
        kind = data[at + 4] >> 6  # vop_coding_type: I, P, B or S
        return self._flags_and_order(is_b=kind == 2, is_random_access=kind == 0, has_headers=at > 0)
