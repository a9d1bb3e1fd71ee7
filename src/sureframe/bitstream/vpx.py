"""VP8 (RFC 6386) and VP9 headers. Both show their frames in decode order."""

from __future__ import annotations

from sureframe.bitstream.base import (
    CLOSED_GOP,
    HIDDEN,
    RANDOM_ACCESS,
    Bits,
    BitstreamError,
    HeaderParser,
    IndexUnreliable,
)


class Vp8(HeaderParser):
    def _read(self, data: bytes) -> tuple[int, int]:
        tag = int.from_bytes(data[:3], "little")
        if tag >> 5 > len(data) - 3:
            raise BitstreamError("a frame is shorter than its header says")
        flags = 0 if tag & 16 else HIDDEN
        if not tag & 1:
            if data[3:6] != b"\x9d\x01\x2a":
                raise BitstreamError("a keyframe lacks its start code")
            self.sizes.add(tuple(data[6:10]))
            flags = flags or RANDOM_ACCESS | CLOSED_GOP
        return flags, self.count


class Vp9(HeaderParser):
    def _read(self, data: bytes) -> tuple[int, int]:
        frames = [self._frame(Bits(data[start : start + 16])) for start in self._starts(data)]
        shown = [is_shown for _, is_shown in frames]
        if any(shown[:-1]):
            raise IndexUnreliable("a packet shows several pictures")
        if not shown[-1]:
            return HIDDEN, self.count
        return (RANDOM_ACCESS | CLOSED_GOP if frames[0][0] else 0), self.count

    @staticmethod
    def _starts(data: bytes) -> list[int]:
        """Where each frame of a superframe starts."""
        marker = data[-1]
        count, width = (marker & 7) + 1, (marker >> 3 & 3) + 1
        table = len(data) - 1 - count * width
        if marker >> 5 != 6 or table < 1 or data[table - 1] != marker:
            return [0]
        sizes = [int.from_bytes(data[at : at + width], "little") for at in range(table, len(data) - 1, width)]
        return [sum(sizes[:frame]) for frame in range(count)]

    def _frame(self, bits: Bits) -> tuple[bool, bool]:
        """Whether it is a keyframe, and whether it is shown."""
        if bits.take(2) != 2:
            raise BitstreamError("a frame lacks its marker")
        profile = bits.take(1) + 2 * bits.take(1)
        bits.take(profile == 3)
        if bits.take(1):  # It shows an earlier frame again.
            return False, True
        is_key, is_shown, resilient = not bits.take(1), bool(bits.take(1)), bits.take(1)
        if is_key:
            if bits.take(24) != 0x498342:
                raise BitstreamError("a keyframe lacks its start code")
            bits.take(profile >= 2)
            is_rgb = bits.take(3) == 7
            bits.take(profile & 1 if is_rgb else 1 + 3 * (profile & 1))
        else:
            if not is_shown and bits.take(1):
                raise IndexUnreliable("the stream has intra-only frames, which reach back past keyframes")
            bits.take((0 if resilient else 2) + 8 + 12)
            if bits.take(1) or bits.take(1) or bits.take(1):  # It has the size of a reference.
                return False, is_shown
        self.sizes.add((bits.take(16), bits.take(16)))
        return is_key, is_shown
