"""Finds the extent of damage by decoding only the GOPs around it, and decodes their frames again when they are wanted.

The evidence and the rules are those of a full count. Whatever those GOPs can't settle is left to one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

import av
import numpy as np

from sureframe.media.bitstream.base import EDIT_LIST_DISCARD, RANDOM_ACCESS, IndexUnreliable
from sureframe.media.container.demuxer import Demuxer
from sureframe.media.container.losses import Losses, find_losses
from sureframe.media.container.packets import Packet, rises
from sureframe.media.decode.packet_decoder import Frames, PacketDecoder, RunFailed
from sureframe.media.index import counting
from sureframe.media.index.decode_log import MALFORMED, PICTURE, DecodeLog, decode_all
from sureframe.media.index.frame_index import CONCEALED, LOST, DamagedGops, FrameIndex
from sureframe.sampling.timeline import Bools, Ints
from sureframe.storage.heartbeat import Heartbeat

MOST_PLACES = 8
"""A file that is damaged in more places is counted, since each new one costs its read another try."""
_CODECS = frozenset({"av1", "h264", "hevc", "vp8", "vp9"})
_PACKETS_AFTER = 2
"""Decoding a GOP reads the headers of so many packets after it."""


class NewDecoder(Protocol):
    def __call__(self, *, is_strict: bool) -> PacketDecoder: ...


class _Findings(NamedTuple):
    gops: DamagedGops
    frames: Ints
    """The numbers of their frames."""
    state: Ints
    bad: Ints
    """The ordinals of the damaged packets."""


def with_damage(
    index: FrameIndex, failure: RunFailed, open_demuxer: Callable[[], Demuxer], new_decoder: NewDecoder
) -> FrameIndex | None:
    """The index with the damage that explains the failure. None if only a surer numbering can tell."""
    if index.counted or index.setup is None or index.info.codec not in _CODECS:
        return None
    if len(index.damaged_gops) == MOST_PLACES:
        return None
    with suppress(IndexUnreliable), closing(open_demuxer()) as demuxer:
        found = _Search(index, demuxer, new_decoder).first_damage(failure.first, failure.last)
        if found.gops in index.damaged_gops:
            return None
        if demuxer.is_encrypted() or find_losses(demuxer, index.packets, is_suspect=True):
            return None
        demuxer.require_memory()
        state = index.state.copy()
        state[found.frames] = found.state
        return replace(
            index,
            info=replace(index.info, damaged_frames=int(np.count_nonzero(state))),
            state=state,
            damaged_gops=(*index.damaged_gops, found.gops),
        )
    return None


def gops_of(index: FrameIndex, frame: int) -> DamagedGops | None:
    """The damaged GOPs that a frame belongs to. Where they overlap, the latest gave it its state."""
    entry = index.entry_of.item(frame)
    return next((gops for gops in reversed(index.damaged_gops) if gops.first <= entry < gops.end), None)


def decode_again(
    index: FrameIndex, gops: DamagedGops, frames: Sequence[int], decoder: PacketDecoder, heartbeat: Heartbeat
) -> Frames:
    """Those frames, from a new decoder that is given just what it was when the damage was found."""
    waiting = deque(frames)
    wanted = {index.packet_of.item(frame) - gops.start: frame for frame in frames}
    found: dict[int, av.VideoFrame] = {}
    context = decoder.unchecked_from(gops.start)
    for packet in _then_drain(_packets(index, gops, decoder, heartbeat)):
        with suppress(av.FFmpegError):
            found |= {wanted[frame.pts]: frame for frame in context.decode(packet) if frame.pts in wanted}
        while waiting and waiting[0] in found:
            yield waiting[0], found.pop(waiting.popleft())
        if not waiting:
            return
    raise IndexUnreliable("two decodes of a damaged GOP differ")


def _then_drain(packets: Iterator[Packet]) -> Iterator[Packet | None]:
    yield from packets
    yield None


def _packets(
    index: FrameIndex, gops: DamagedGops, decoder: PacketDecoder, heartbeat: Heartbeat
) -> Iterator[Packet]:
    """They are numbered from 0, as if they were a whole stream."""
    flags = index.packets.flags[gops.start : gops.last + 1].tolist()
    for number, packet in enumerate(decoder.reader.read(gops.start, gops.last)):
        heartbeat.beat()
        packet.pts = number
        packet.is_keyframe = bool(flags[number] & RANDOM_ACCESS)
        yield packet


class _Search:
    """Methods raise IndexUnreliable when the answer needs a surer numbering, or would cost a good part of one."""

    def __init__(self, index: FrameIndex, demuxer: Demuxer, new_decoder: NewDecoder) -> None:
        self._index = index
        self._demuxer = demuxer
        self._new_decoder = new_decoder
        self._packets_left = len(index.packets) // 4
        # The random access points, and then the stream's end.
        self._entries = np.append(np.unique(index.entry_of), len(index.packets))

    def first_damage(self, first: int, last: int) -> _Findings:
        while first <= last:
            found = self._around(first)
            if found.state.any():
                return found
            first = found.gops.end
        raise IndexUnreliable("no damage explains the failure")

    def _around(self, first: int) -> _Findings:
        """Decode one GOP, and those on either side that its damage reaches."""
        end = self._entry_after(first)
        while True:
            found = self._inspect(self._gops(first, end))
            # What a decoder makes of a GOP with no keyframe depends on the one before.
            lacks_keyframe = first in found.bad and first > self._entries[0]
            runs_on = len(found.bad) > 0 and found.bad[-1] >= end
            if not (lacks_keyframe or runs_on):
                return found
            if lacks_keyframe:
                first = self._entry_before(first)
            if runs_on:
                end = self._entry_after(found.bad.item(-1))

    def _entry_after(self, ordinal: int) -> int:
        return int(self._entries[self._entries.searchsorted(ordinal, "right")])

    def _entry_before(self, ordinal: int) -> int:
        return int(self._entries[self._entries.searchsorted(ordinal) - 1])

    def _gops(self, first: int, end: int) -> DamagedGops:
        index = self._index
        start = first
        if (index.packet_of[index.entry_of < first] > first).any():
            start = self._entry_before(
                first
            )  # Its leading pictures would seem damaged without their references.
        last = max(end, int(index.packet_of[index.entry_of < end].max())) + _PACKETS_AFTER
        return DamagedGops(start, first, end, min(last, len(index.packets) - 1))

    def _inspect(self, gops: DamagedGops) -> _Findings:
        index = self._index
        self._packets_left -= gops.last + 1 - gops.start
        if self._packets_left < 0:
            raise IndexUnreliable("the damage is not local")
        seen = self._decode(gops, is_strict=False)
        if seen.failed and self._demuxer.has_strict_mode:
            seen.failed |= self._decode(gops, is_strict=True).failed

        span = slice(gops.start, gops.last + 1)
        packets, _ = seen.log.packets()
        flags = packets.flags | index.packets.flags[span] & EDIT_LIST_DISCARD
        packets = replace(packets, pts=index.packets.pts[span], flags=flags)
        tags = seen.tags.values()
        tags = tags[(tags < 0) | (flags[tags] & EDIT_LIST_DISCARD == 0)]
        bad, lost = counting.damaged_packets(seen, packets, tags, Losses(), self._demuxer.format)
        bad[: gops.first - gops.start] = False
        self._require_plain(gops, seen, flags, bad)

        frames = np.flatnonzero((gops.first <= index.entry_of) & (index.entry_of < gops.end))
        own = index.packet_of[frames] - gops.start
        if not np.array_equal(np.sort(own), np.sort(_among(own, np.append(tags, lost)))):
            raise IndexUnreliable("the packets give other frames than the index has")
        is_affected = counting.affected_by_damage(own, flags, bad, packets.pts)
        if not rises(packets.pts[_among(own[~is_affected], tags)]):
            raise IndexUnreliable("timestamps are not in display order")
        state = np.where(np.isin(own, lost), LOST, CONCEALED * is_affected)
        return _Findings(gops, frames, state, gops.start + np.flatnonzero(bad))

    def _decode(self, gops: DamagedGops, *, is_strict: bool) -> DecodeLog:
        with closing(self._new_decoder(is_strict=is_strict)) as decoder:
            context = decoder.unchecked_from(gops.start)
            packets = _packets(self._index, gops, decoder, self._demuxer.content.heartbeat)
            return decode_all(self._demuxer, context, packets, with_checksums=False)

    def _require_plain(self, gops: DamagedGops, seen: DecodeLog, flags: Ints, bad: Bools) -> None:
        """Some things are damage in one stream and a habit of another, which only the whole stream shows."""
        index = self._index
        kinds = np.array(seen.kinds)
        is_picture = kinds == PICTURE
        false_keyframes = index.packets.flags[gops.start : gops.last + 1] & ~flags & RANDOM_ACCESS > 0
        is_unusual = ~is_picture & (kinds != MALFORMED) | is_picture & false_keyframes
        # Zeros at a picture's end may be an encoder's padding, unless they go on into the next packet.
        is_broken = np.append(kinds == MALFORMED, False)
        may_be_padding = any(not (is_broken[one] or is_broken[one + 1]) for one in seen.padded)
        changes = seen.sizes - {index.coded_size} or (seen.changes_setup and index.info.numbering == "table")
        if (is_unusual & ~bad).any() or may_be_padding or changes:
            raise IndexUnreliable("the stream is unusual")


def _among(allowed: Ints, values: Ints) -> Ints:
    """The values that are allowed, in their own order."""
    kept: Ints = values[np.isin(values, allowed)]
    return kept
