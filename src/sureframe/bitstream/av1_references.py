"""Which of AV1's eight reference slots each frame reads and refreshes (AV1 specification, 5.5 and 5.9)."""

from __future__ import annotations

from typing import NamedTuple

from sureframe.bitstream.av1 import FRAME, FRAME_HEADER, SEQUENCE, units
from sureframe.bitstream.base import Bits, IndexUnreliable, Part

_KEY, _INTER = 0, 1
_PER_FRAME = 2
"""The sequence leaves a tool for each frame to turn on or off."""
_SLOTS = frozenset(range(8))


class _Sequence(NamedTuple):
    screen_tools: int
    whole_pixel_motion: int
    order_bits: int


def _sequence(bits: Bits) -> _Sequence:
    if bits.take(5) & 3:
        raise IndexUnreliable("the stream is a still picture")
    if bits.take(1):
        bits.take(64)
        if bits.take(1):
            bits.golomb()
        if bits.take(1):
            raise IndexUnreliable("the stream has a decoder model")
    has_delays = bits.take(1)
    if bits.take(5 + 12):
        raise IndexUnreliable("the stream has layers")
    bits.take(bits.take(5) > 7)
    bits.take(4 * bits.take(has_delays))
    bits.take(bits.take(4) + bits.take(4) + 2)
    if bits.take(1):
        raise IndexUnreliable("frames carry ids, which a decoder checks for gaps")
    has_order = bits.take(8) & 1
    bits.take(2 * has_order)
    screen_tools = _PER_FRAME if bits.take(1) else bits.take(1)
    whole_pixel_motion = _PER_FRAME if not screen_tools or bits.take(1) else bits.take(1)
    return _Sequence(screen_tools, whole_pixel_motion, bits.take(3) + 1 if has_order else 0)


class Av1References:
    """All that a frame inherits (pixels, probabilities, motion, grain) comes from the slots that it names."""

    held = _SLOTS

    def __init__(self, extradata: bytes) -> None:
        self._sequence: _Sequence | None = None

    def parts(self, data: bytes) -> list[Part]:
        parts: list[Part] = []
        previous_end = 0
        for kind, start, end in units(data):
            if kind == SEQUENCE:
                self._sequence = _sequence(Bits(data[start:end]))
            elif kind in (FRAME_HEADER, FRAME):
                parts.append(self._frame(Bits(data[start : start + 8]), previous_end if parts else 0))
            previous_end = end
        return parts

    def _frame(self, bits: Bits, start: int) -> Part:
        if self._sequence is None:
            raise IndexUnreliable("a frame comes before its sequence header")
        if bits.take(1):  # It shows an earlier frame.
            return Part({bits.take(3)}, set(), start=start)
        kind, shows = bits.take(2), bool(bits.take(1))
        if kind == _KEY and shows:
            return Part(set(), _SLOTS, essential=True, start=start)
        if bits.take(1 if shows else 2) & 1 or kind != _INTER:
            raise IndexUnreliable("a frame may reset slots that it doesn't name")
        screen_tools, whole_pixel_motion, order_bits = self._sequence
        bits.take(1)
        if bits.take(1) if screen_tools == _PER_FRAME else screen_tools:
            bits.take(whole_pixel_motion == _PER_FRAME)
        refreshed = bits.take(1 + order_bits + 3 + 8)
        writes = {slot for slot in _SLOTS if refreshed >> slot & 1}
        if order_bits and bits.take(1):  # Its references are worked out from the order of every slot's frame.
            return Part(_SLOTS, writes, shows, start=start)
        named = bits.take(21)
        return Part({named >> shift & 7 for shift in range(0, 21, 3)}, writes, shows, start=start)
