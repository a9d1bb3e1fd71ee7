"""Leaves out of a run what no wanted frame depends on."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from sureframe.bitstream.base import HIDDEN, NON_REFERENCE, IndexUnreliable, Part, References
from sureframe.container.demuxer import repacked
from sureframe.container.packets import Packet

# Packets are read in batches, since a frame is known to be unneeded only from those that follow it.
_BATCH_PACKETS = 512
_BATCH_BYTES = 8 << 20
_LONGEST_CHAIN = 12
"""After this many frames that each need the one before, there is no point in reading further headers."""


Step = tuple[int, Packet, bool]
"""A packet to decode, after its ordinal, and whether it shows a picture."""


class Pruner:
    """Serves one run. ``head`` is those of its packets that the decoder has already had."""

    def __init__(self, wanted: Collection[int], references: References | None, head: list[Packet]) -> None:
        self._wanted, self._references = wanted, references
        self._latest: Part | None = None
        self._chain = 0
        self._traced([(-1, packet, True) for packet in head])

    def batches(self, packets: Iterable[tuple[int, Packet, int]]) -> Iterator[list[Step]]:
        """Takes each packet with its ordinal and flags."""
        batch: list[Step] = []
        size, wanted = 0, self._wanted
        for ordinal, packet, flags in packets:
            if flags & NON_REFERENCE and ordinal not in wanted:
                continue
            if size > _BATCH_BYTES or len(batch) == _BATCH_PACKETS:
                yield self._pruned(batch, is_last=False)
                batch, size = [], 0
            batch.append((ordinal, packet, not flags & HIDDEN))
            size += packet.size
        yield self._pruned(batch, is_last=True)

    def _pruned(self, batch: list[Step], *, is_last: bool) -> list[Step]:
        """Walk backwards, keeping each frame that leaves behind something that a kept one reads."""
        traced, held = self._traced(batch)
        live = set() if is_last and len(traced) == len(batch) else set(held)
        steps = []
        for step, parts in zip(reversed(batch[: len(traced)]), reversed(traced), strict=True):
            ordinal, packet, _ = step
            spans, end, shows = [], packet.size, False
            for part in reversed(parts):
                is_wanted = part.shows and ordinal in self._wanted
                if is_wanted or part.essential or not live.isdisjoint(part.writes):
                    live -= part.writes
                    live |= part.reads
                    spans.append(slice(part.start, end))
                    shows |= part.shows
                end = part.start
            if len(spans) == len(parts):
                steps.append(step)
            elif spans:
                data = memoryview(packet)
                steps.append((ordinal, repacked(b"".join(data[span] for span in spans[::-1]), packet), shows))
        return steps[::-1] + batch[len(traced) :]

    def _traced(self, batch: list[Step]) -> tuple[list[list[Part]], Collection[int]]:
        """The frames in the first packets, and what later packets may read. After any doubt, all is kept."""
        references, traced = self._references, list[list[Part]]()
        if references is None:
            return traced, ()
        for _, packet, _ in batch:
            try:
                parts = references.parts(bytes(packet))
            except (IndexUnreliable, LookupError, ValueError):
                self._references = None
                break
            traced.append(parts)
            for part in parts:
                follows = self._latest is not None and not part.reads.isdisjoint(self._latest.writes)
                self._latest, self._chain = part, self._chain + 1 if follows else 0
            if self._chain >= _LONGEST_CHAIN:
                self._references = None
                break
        return traced, references.held
