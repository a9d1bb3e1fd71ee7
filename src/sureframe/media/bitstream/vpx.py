"""VP8 (RFC 6386) and VP9 headers. Both show their frames in decode order."""

from __future__ import annotations

from sureframe.media.bitstream.base import (
    CLOSED_GOP,
    HIDDEN,
    RANDOM_ACCESS,
    Bits,
    BitstreamError,
    HeaderParser,
    IndexUnreliable,
)


class Vp8(HeaderParser):
    def is_one_shown_picture(self, data: bytes) -> bool:
        return bool(data[0] & 16)  # show_frame

    def _read(self, data: bytes) -> tuple[int, int]:
        tag = int.from_bytes(data[:3], "little")
        if tag >> 5 > len(data) - 3:  # first_part_size
            raise BitstreamError("a frame is shorter than its header says")
        is_shown = tag & 16  # show_frame
        flags = 0 if is_shown else HIDDEN
        if not tag & 1:  # key_frame, which is 0 for a keyframe
            if data[3:6] != b"\x9d\x01\x2a":
                raise BitstreamError("a keyframe lacks its start code")
            self.sizes.add(tuple(data[6:10]))
            if is_shown:
                flags = RANDOM_ACCESS | CLOSED_GOP
        return flags, self.count


class Vp9(HeaderParser):
    def is_one_shown_picture(self, data: bytes) -> bool:
        bits = Bits(data[:2])
        if bits.read(4) & 3 == 3:  # frame_marker and the profile
            bits.read(1)  # reserved_zero
        # show_existing_frame, frame_type, show_frame
        return len(self._frame_offsets(data)) == 1 and bits.read(3) & 0b101 == 0b001

    def _read(self, data: bytes) -> tuple[int, int]:
        frames = [
            self._parse_frame_header(Bits(data[start : start + 16])) for start in self._frame_offsets(data)
        ]
        shown = [is_shown for _, is_shown in frames]
        if any(shown[:-1]):
            raise IndexUnreliable("a packet shows several pictures")
        if not shown[-1]:
            return HIDDEN, self.count
        if frames[0][0]:
            return RANDOM_ACCESS | CLOSED_GOP, self.count
        return 0, self.count

    @staticmethod
    def _frame_offsets(data: bytes) -> list[int]:
        """Where each frame of a superframe starts."""
        marker = data[-1]
        count = (marker & 7) + 1
        width = (marker >> 3 & 3) + 1
        table = len(data) - 1 - count * width
        if marker >> 5 != 6 or table < 1 or data[table - 1] != marker:
            return [0]
        sizes = [int.from_bytes(data[at : at + width], "little") for at in range(table, len(data) - 1, width)]
        return [sum(sizes[:frame]) for frame in range(count)]

    def _parse_frame_header(self, bits: Bits) -> tuple[bool, bool]:
        """Parse uncompressed_header(): whether the frame is a keyframe, and whether it is shown."""
        if bits.read(2) != 2:  # frame_marker
            raise BitstreamError("a frame lacks its marker")
        profile = bits.read(1) + 2 * bits.read(1)  # profile_low_bit, profile_high_bit
        if profile == 3:
            bits.read(1)  # reserved_zero
        if bits.read(1):  # show_existing_frame
            return False, True
        is_key = not bits.read(1)  # frame_type
        is_shown = bool(bits.read(1))  # show_frame
        resilient = bits.read(1)  # error_resilient_mode
        if is_key:
            if bits.read(24) != 0x498342:  # frame_sync_code()
                raise BitstreamError("a keyframe lacks its start code")
            if profile >= 2:
                bits.read(1)  # ten_or_twelve_bit
            is_rgb = bits.read(3) == 7  # color_space
            if not is_rgb:
                bits.read(1)  # color_range
            if profile in (1, 3):
                if not is_rgb:
                    bits.read(2)  # subsampling_x, subsampling_y
                bits.read(1)  # reserved_zero
        else:
            if not is_shown and bits.read(1):  # intra_only
                raise IndexUnreliable("the stream has intra-only frames, which reach back past keyframes")
            if not resilient:
                bits.read(2)  # reset_frame_context
            bits.read(8 + 12)  # refresh_frame_flags, then ref_frame_idx and ref_frame_sign_bias three times
            if bits.read(1) or bits.read(1) or bits.read(1):  # found_ref: the size is that of a reference
                return False, is_shown
        self.sizes.add((bits.read(16), bits.read(16)))  # frame_width_minus_1, frame_height_minus_1
        return is_key, is_shown
