"""HEVC's reference picture sets (ITU-T H.265, 7.3.7 and 8.3).

Some phones mark every picture as a reference, even those that are in no later picture's set.
"""

from __future__ import annotations

import copy
from collections import deque

from sureframe.bitstream.base import CLOSED_GOP, RANDOM_ACCESS, Bits, BitstreamError, IndexUnreliable, Part
from sureframe.bitstream.hevc import Hevc, Sequence

_MOST_REFERENCES = 16


def _offsets(bits: Bits, *, is_first: bool) -> list[int]:
    """One set: how far each of its pictures is from the present one, in display order."""
    if not is_first and bits.take(1):
        raise IndexUnreliable("a reference set is predicted from another")
    offsets, counts = [], (bits.golomb(), bits.golomb())
    if sum(counts) > _MOST_REFERENCES:
        raise BitstreamError("a reference set is impossibly large")
    for sign, count in zip((-1, 1), counts, strict=True):
        offset = 0
        for _ in range(count):
            offset += sign * (bits.golomb() + 1)
            offsets.append(offset)
            bits.take(1)  # Even a picture that is kept only for later must be there, or FFmpeg refuses.
    return offsets


def _listed_sets(sequence: Sequence) -> list[list[int]]:
    bits = copy.copy(sequence.rest)
    for _ in range(3 * (sequence.top_layer + 1 if bits.take(1) else 1) + 6):
        bits.golomb()
    if bits.take(1) and bits.take(1):
        raise IndexUnreliable("the reference sets lie behind scaling lists")
    if bits.take(3) & 1:
        bits.take(8), bits.golomb(), bits.golomb(), bits.take(1)
    sets = [_offsets(bits, is_first=not number) for number in range(bits.golomb())]
    if bits.take(1):
        raise IndexUnreliable("the stream has long-term references")
    return sets


class HevcReferences(Hevc):
    """A picture is known by its place in display order."""

    header_bytes = 64

    def __init__(self, extradata: bytes) -> None:
        self._listed: dict[Sequence, list[list[int]]] = {}
        self._anchors: deque[int] = deque(maxlen=64)
        self.held: set[int] = set()
        super().__init__(extradata)

    def parts(self, data: bytes) -> list[Part]:
        flags, order = self.read(data)
        if self.has_layers:
            raise IndexUnreliable("the stream has a further view or an alpha layer")
        bits, sequence = self.header
        if sequence not in self._listed:
            self._listed[sequence] = _listed_sets(sequence)
        listed, reads = self._listed[sequence], set()
        if not flags & CLOSED_GOP:
            chosen = bits.take((len(listed) - 1).bit_length()) if bits.take(1) else None
            offsets = _offsets(bits, is_first=not listed) if chosen is None else listed[chosen]
            reads = {order + offset for offset in offsets}
            reads |= self._anchor_for(order, reads, 1 << sequence.order_bits)
        if self._anchor == order - self._epoch:
            self._anchors.appendleft(order)
        self.held = {order, *reads, *list(self._anchors)[:1]}
        return [Part(reads, {order}, essential=bool(flags & RANDOM_ACCESS) or self.sets_state)]

    def _anchor_for(self, order: int, reads: set[int], wrap: int) -> set[int]:
        """A decoder extends the order count from the last anchor that it saw, so that one must be near."""
        for anchor in self._anchors:
            if 2 * abs(order - anchor) >= wrap:
                break
            if anchor in reads:
                return set()
        return set(list(self._anchors)[:1])
