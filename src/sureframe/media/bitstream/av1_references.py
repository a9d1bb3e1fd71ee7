"""Which of AV1's eight reference slots each frame reads and refreshes (AV1 specification, 5.5 and 5.9)."""

from __future__ import annotations

from sureframe.media.bitstream.av1 import FRAME, FRAME_HEADER, SEQUENCE, obus
from sureframe.media.bitstream.av1_sequence import (
    INTER,
    KEY,
    SequenceHeader,
    parse_sequence_header,
    skip_to_size_override,
)
from sureframe.media.bitstream.base import Bits, CodedFrame, IndexUnreliable

_SLOTS = frozenset(range(8))


class Av1References:
    """Finds each frame's slots, which hold all that it inherits: pixels, CDFs, motion vectors and film grain."""

    dpb = _SLOTS

    def __init__(self, extradata: bytes) -> None:
        self._sequence: SequenceHeader | None = None

    def coded_frames(self, data: bytes) -> list[CodedFrame]:
        frames: list[CodedFrame] = []
        previous_end = 0
        for kind, start, end in obus(data):
            if kind == SEQUENCE:
                self._sequence = parse_sequence_header(data[start:end])
            elif kind in (FRAME_HEADER, FRAME):
                frame_start = previous_end if frames else 0
                frames.append(self._parse_frame_header(Bits(data[start : start + 8]), frame_start))
            previous_end = end
        return frames

    def _parse_frame_header(self, bits: Bits, start: int) -> CodedFrame:
        if self._sequence is None:
            raise IndexUnreliable("a frame comes before its sequence header")
        if bits.read(1):  # show_existing_frame
            return CodedFrame({bits.read(3)}, set(), start=start)  # frame_to_show_map_idx
        kind = bits.read(2)  # frame_type
        shows = bool(bits.read(1))  # show_frame
        if kind == KEY and shows:
            return CodedFrame(set(), _SLOTS, essential=True, start=start)
        if not shows:
            bits.read(1)  # showable_frame
        if bits.read(1) or kind != INTER:  # error_resilient_mode
            raise IndexUnreliable("a frame may reset slots that it doesn't name")
        skip_to_size_override(bits, self._sequence)
        order_hint_bits = self._sequence.order_hint_bits
        # frame_size_override_flag, order_hint, primary_ref_frame, refresh_frame_flags
        refreshed = bits.read(1 + order_hint_bits + 3 + 8)
        writes = {slot for slot in _SLOTS if refreshed >> slot & 1}
        if order_hint_bits and bits.read(1):  # frame_refs_short_signaling: depends on every slot's order hint
            return CodedFrame(_SLOTS, writes, shows, start=start)
        named = bits.read(21)  # ref_frame_idx, seven times
        return CodedFrame({named >> shift & 7 for shift in range(0, 21, 3)}, writes, shows, start=start)
