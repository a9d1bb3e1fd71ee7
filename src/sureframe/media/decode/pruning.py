"""Drops from a run the packets, or coded frames within them, that no wanted frame depends on."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from sureframe.media.bitstream.base import HIDDEN, CodedFrame, IndexUnreliable, References
from sureframe.media.container.demuxer import repacked
from sureframe.media.container.packets import Packet

# Packets are read in batches, since a frame is known to be unneeded only from those that follow it.
_BATCH_PACKETS = 512
_BATCH_BYTES = 8 << 20
_LONGEST_CHAIN = 12
"""After this many frames that each need the one before, there is no point in reading further headers."""


Step = tuple[int, Packet, bool]
"""A packet's ordinal, the packet to decode, and whether it shows a picture."""


class Pruner:
    """Prunes one run. ``head`` is the run's first packets, if the decoder has already had them."""

    def __init__(self, wanted: Collection[int], references: References | None, head: list[Packet]) -> None:
        self._wanted = wanted
        self._references = references
        self._latest: CodedFrame | None = None
        self._chain = 0
        if head:
            self._parse_references([(-1, packet, True) for packet in head])

    def batches(self, packets: Iterable[tuple[int, Packet, int]]) -> Iterator[list[Step]]:
        """Turn the run's (ordinal, packet, flags) into batches of the packets that must be decoded."""
        batch: list[Step] = []
        size = 0
        for ordinal, packet, flags in packets:
            if size > _BATCH_BYTES or len(batch) == _BATCH_PACKETS:
                yield self._pruned(batch, is_last=False)
                batch = []
                size = 0
            batch.append((ordinal, packet, not flags & HIDDEN))
            size += packet.size
        yield self._pruned(batch, is_last=True)

    def _pruned(self, batch: list[Step], *, is_last: bool) -> list[Step]:
        """Walk backwards, keeping each wanted or essential frame, and each that a kept frame refers to."""
        if self._references is None:
            return batch
        parsed, dpb = self._parse_references(batch)
        if is_last and len(parsed) == len(batch):
            live = set()
        else:
            live = set(dpb)
        steps = []
        for step, frames in zip(reversed(batch[: len(parsed)]), reversed(parsed), strict=True):
            ordinal, packet, _ = step
            spans = []
            end = packet.size
            shows = False
            for frame in reversed(frames):
                is_wanted = frame.shows and ordinal in self._wanted
                if is_wanted or frame.essential or not live.isdisjoint(frame.writes):
                    live -= frame.writes
                    live |= frame.reads
                    spans.append(slice(frame.start, end))
                    shows |= frame.shows
                end = frame.start
            if len(spans) == len(frames):
                steps.append(step)
            elif spans:
                data = memoryview(packet)
                steps.append((ordinal, repacked(b"".join(data[span] for span in spans[::-1]), packet), shows))
        return steps[::-1] + batch[len(parsed) :]

    def _parse_references(self, batch: list[Step]) -> tuple[list[list[CodedFrame]], Collection[int]]:
        """Parse the coded frames of each packet. Also returns the DPB, which later packets may refer to.

        Parsing stops for good at an error or a long chain of references. All later packets are then kept.
        """
        references = self._references
        parsed = list[list[CodedFrame]]()
        if references is None:
            return parsed, ()
        for _, packet, _ in batch:
            try:
                frames = references.coded_frames(bytes(packet))
            except (IndexUnreliable, LookupError, ValueError):
                self._references = None
                break
            parsed.append(frames)
            for frame in frames:
                follows = self._latest is not None and not frame.reads.isdisjoint(self._latest.writes)
                self._latest = frame
                if follows:
                    self._chain += 1
                else:
                    self._chain = 0
            if self._chain >= _LONGEST_CHAIN:
                self._references = None
                break
        return parsed, references.dpb
