"""Finds where a container lost frames. FFmpeg's demuxers skip damaged data without reporting an error.

A wrong header, a gap in the timestamps or a sector of zeros is only a reason to look: intact files have all three.
A loss is found where the container's own structure is broken.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import av
import numpy as np

from sureframe.media.bitstream.base import RANDOM_ACCESS
from sureframe.media.container.demuxer import Demuxer, ratio
from sureframe.media.container.formats import (
    asf,
    chunks,
    matroska,
    mp4,
    mxf,
    nut,
    ogg,
    program_stream,
    realmedia,
    transport,
)
from sureframe.media.container.packets import DEEPEST_REORDER, UNSET, Packets
from sureframe.sampling.timeline import Bools, Ints
from sureframe.storage.block_cache import BlockCache

_CHAINS: dict[str, Callable[[BlockCache, int | None, int | None], bool]] = {
    "matroska": matroska.chains,
    "avi": chunks.avi_chains,
    "flv": chunks.flv_chains,
}
_LONGEST_DROPOUT = 10
"""In seconds. Timestamps that jump further, or back, show a splice."""
_MOST_BREAKS = 10_000
"""After this many, the rest of the file counts as damaged."""
_IVF_HEADER = 12
_Y4M_FRAME = b"FRAME"
_Y4M_PADDING = b"\0\r\n"
_MOST_EMPTY_SAMPLES = 16
"""Recorders write an empty sample for a dropped frame. More than this in a row may be a zeroed table."""


@dataclass(frozen=True)
class Losses:
    before: tuple[int, ...] = ()
    """The ordinals of the packets that follow lost data."""
    at_end: bool = False
    touched: tuple[int, ...] = ()
    """The ordinals of packets that were delivered, but may have lost some of their bytes."""

    def __bool__(self) -> bool:
        return bool(self.before) or self.at_end


def find_losses(
    demuxer: Demuxer, packets: Packets, *, is_suspect: bool = False, skips: Sequence[int] = ()
) -> Losses:
    """``packets`` are all that the demuxer has delivered. With ``is_suspect``, no other reason to look is needed.

    ``skips`` are the packets before which the codec's own count of its pictures skips some.
    """
    if not len(packets):
        return Losses()
    if demuxer.format == "mpeg":
        losses = _losses_in(packets, _broken_spans(demuxer, packets, is_suspect))
        return replace(losses, before=tuple(sorted({*losses.before, *_cut_packs(packets, skips)})))
    if demuxer.format in ("asf", "mxf", "nut", "rm"):
        return _losses_in(packets, _broken_spans(demuxer, packets, is_suspect))
    if demuxer.format in _CHAINS:
        places = _broken_chains(demuxer, packets, is_suspect)
    elif demuxer.format == "mov":
        places = _lost_samples(demuxer, packets)
    elif demuxer.format == "mpegts":
        places = _lost_transport_packets(demuxer, packets, is_suspect)
    elif demuxer.format == "ogg":
        # FFmpeg drops a page whose checksum is wrong, so the packets before it are whole.
        offsets = [at - 1 for at in ogg.breaks(demuxer.content, demuxer.stream.index)]
        places = set(_places(packets, offsets).tolist())
    elif demuxer.format == "yuv4mpegpipe":
        return _lost_y4m_frames(demuxer.content, packets)
    elif demuxer.format == "ivf":
        return _lost_ivf_frames(demuxer, packets)
    else:
        places = set()
    return Losses(tuple(sorted(places - {len(packets)})), len(packets) in places)


def time_jumps(packets: Packets) -> Ints:
    """The ordinals at which a program stream's decode times are a frame or more later than was due."""
    timed = np.flatnonzero(packets.dts != UNSET)
    if len(timed) < 3:
        return timed[:0]
    steps = np.diff(packets.dts[timed])
    counts = np.diff(timed)
    usual = np.median(steps / counts)
    # Telecine moves a frame by half of that.
    jumps: Ints = timed[1:][steps - usual * counts > 0.75 * usual]
    return jumps


def _cut_packs(packets: Packets, skips: Sequence[int]) -> list[int]:
    """A program stream doesn't number its packs. So a loss of whole ones must show in two other ways at once.

    The times alone also jump at a join or at a variable rate, and the count alone at an edit.
    """
    jumps = time_jumps(packets)
    timed = np.append(np.flatnonzero(packets.position >= 0), len(packets))
    found = []
    for ordinal in skips:
        # Only the first picture to start in a pack has a position, and a time that is not a guess.
        shows_by = timed[min(len(timed) - 1, int(timed.searchsorted(ordinal + DEEPEST_REORDER)))]
        if jumps.searchsorted(ordinal - DEEPEST_REORDER) < jumps.searchsorted(shows_by, "right"):
            found.append(ordinal)
    return found


def _broken_spans(demuxer: Demuxer, packets: Packets, is_suspect: bool) -> Iterable[tuple[int, int]]:
    """The spans of bytes in which the structure is broken, for containers that are followed from start to end."""
    content = demuxer.content
    stream = demuxer.stream
    if demuxer.format == "mxf":  # Its timestamps only count the packets, so they show no gap.
        if stream.duration == len(packets) and not is_suspect:
            return ()
        return mxf.breaks(content)
    if demuxer.format == "asf":
        return asf.breaks(content, stream.id)
    if demuxer.format == "rm":
        return realmedia.breaks(content)
    is_suspect |= bool(_near_gaps(packets).any())
    follows_all = is_suspect or bool(content.zero_spans)
    if demuxer.format == "nut":
        return nut.breaks(content) if follows_all else ()
    # A loss before the first keyframe leaves no gap and no error, so that much is always followed.
    first_keyframe = int(packets.position[: 1 + np.argmax(packets.flags & RANDOM_ACCESS)].max())
    end = content.size if follows_all else first_keyframe
    found = program_stream.breaks(content, end)
    return ((one.start, one.end) for one in found if is_suspect or one.is_plain or one.start < first_keyframe)


def _losses_in(packets: Packets, spans: Iterable[tuple[int, int]]) -> Losses:
    """Packets that share a position, or have none, can't be told apart. So all of them may have been touched."""
    positions = np.maximum.accumulate(packets.position)
    is_touched = np.zeros(len(packets), bool)
    places: set[int] = set()
    for count, (start, end) in enumerate(spans):
        if count == _MOST_BREAKS:
            is_touched[max(places) :] = True
            break
        under_way = int(positions.searchsorted(start)) - 1
        first = 0
        if under_way >= 0:
            first = int(positions.searchsorted(positions[under_way]))
        after = int(positions.searchsorted(end))
        is_touched[first:after] = True
        places.add(after)
    before = tuple(sorted(places - {len(packets)}))
    return Losses(before, len(packets) in places, tuple(np.flatnonzero(is_touched).tolist()))


def _lost_y4m_frames(content: BlockCache, packets: Packets) -> Losses:
    """FFmpeg never finds a frame again after damage, so the bytes after the last one tell."""
    size = packets.size.item(-1)
    end = packets.position.item(-1) + size
    if content.size - end < size:
        rest = content.read(end, size)
        if not rest.strip(_Y4M_PADDING):
            return Losses()
        # The next frame was cut off, and this one is whole.
        if _Y4M_FRAME.startswith(rest[: len(_Y4M_FRAME)]):
            return Losses(at_end=True)
    return _losses_in(packets, [(end, content.size)])


def _lost_ivf_frames(demuxer: Demuxer, packets: Packets) -> Losses:
    """Each frame's header gives its length, so FFmpeg stops at the first that is broken."""
    content = demuxer.content
    end = packets.position.item(-1) + _IVF_HEADER + packets.size.item(-1)
    header = content.read(end, _IVF_HEADER)
    # An encoder writes a frame that it dropped with a time, but no length.
    is_dropped_frame = not any(header[:4]) and any(header[4:])
    stated_count = int.from_bytes(content.read(24, 4), "little")
    if len(header) < _IVF_HEADER or is_dropped_frame or stated_count == len(packets):
        return Losses()
    return _losses_in(packets, [(end, content.size)])


def _broken_chains(demuxer: Demuxer, packets: Packets, is_suspect: bool) -> set[int]:
    content = demuxer.content
    stream = demuxer.stream
    count = len(packets)
    if demuxer.format == "avi":  # Its timestamps only count the packets, so they show no gap.
        if count >= max(1, len(stream.index_entries)) and 0 < stream.frames <= count:
            return set()
        # The headers of many intact files claim one frame too many.
        is_suspect |= len(stream.index_entries) > count or stream.frames > count + 1
        near_gaps = np.zeros(count + 1, bool)
    else:
        near_gaps = _near_gaps(packets)
    suspects = near_gaps | _near_zeros(content, packets)
    suspects[:count] |= is_suspect
    suspects[0] |= packets.pts[0] > 0
    if near_gaps[count - 1] or not _lasts_as_stated(demuxer, packets):
        suspects[count] = True
    elif not is_suspect and not _may_end_in_zeros(content, packets):
        suspects[count] = False
    chains = _CHAINS[demuxer.format]
    position = packets.position.item

    def is_broken(place: int) -> bool:
        start = position(place - 1) if place else None
        end = position(place) if place < count else None
        is_placed = -1 not in (start, end) and (start is None or end is None or start < end)
        return is_placed and not chains(content, start, end)

    return set(filter(is_broken, np.flatnonzero(suspects).data))


def _lasts_as_stated(demuxer: Demuxer, packets: Packets) -> bool:
    """Whether the last frame ends when the header says that the file does."""
    stated = demuxer.container.duration
    rate = ratio(demuxer.stream.average_rate)
    content = demuxer.content
    # If the header has no duration, FFmpeg takes it from the last packet. In an FLV file that ends in zeros, it can't.
    is_from_header = demuxer.format == "matroska" or (
        demuxer.format == "flv" and not any(content.read(content.size - 4, 4))
    )
    if not stated or not rate or not is_from_header:
        return False
    return int(packets.pts.max()) * float(demuxer.time_base) + 1.5 / float(rate) >= stated / av.time_base


def _near_gaps(packets: Packets) -> Bools:
    """Whether each packet is at or near a gap in the timestamps. One more value stands for the end."""
    near = np.zeros(len(packets) + 1, bool)
    by_time = np.flatnonzero(packets.pts != UNSET)
    by_time = by_time[np.argsort(packets.pts[by_time])]
    gaps = np.diff(packets.pts[by_time])
    if len(gaps) < 2 or gaps.max() <= 1.5 * gaps.min():
        return near
    margin = DEEPEST_REORDER if (by_time[1:] < by_time[:-1]).any() else 0
    after_gaps = by_time[1:][gaps > 1.5 * np.median(gaps)]
    for step in range(-margin, margin + 1):
        near[np.clip(after_gaps + step, 0, len(packets))] = True
    near[[0, -1]] = False
    return near


def _near_zeros(content: BlockCache, packets: Packets) -> Bools:
    near = np.zeros(len(packets) + 1, bool)
    spans = list(content.zero_spans)
    if spans:
        for first, last in _places(packets, spans):
            near[first : last + 1] = True
    return near


def _may_end_in_zeros(content: BlockCache, packets: Packets) -> bool:
    return bool(content.zero_spans) and not any(
        content.read(packets.position.item(-1) + packets.size.item(-1) - 8, 8)
    )


def _places(packets: Packets, offsets: list[int] | list[tuple[int, int]]) -> Ints:
    """For each offset in the file, the ordinal of the first packet after it."""
    return np.maximum.accumulate(packets.position).searchsorted(offsets, side="right")


def _lost_samples(demuxer: Demuxer, packets: Packets) -> set[int]:
    content = demuxer.content
    stream = demuxer.stream
    places = set()
    entries = stream.index_entries
    if len(entries) > len(packets):
        read = set(packets.position.tolist())
        place = 0
        empty = 0
        for entry in entries:
            empty = 0 if entry.size else empty + 1
            if entry.size and entry.pos in read:
                place = min(place + 1, len(packets))
            elif entry.size or empty > _MOST_EMPTY_SAMPLES:
                places.add(place)
    may_be_fragmented = len(entries) > stream.frames or content.zero_spans
    if may_be_fragmented and mp4.find(content, (0, content.size), b"moov", b"mvex"):
        places.update(_places(packets, mp4.fragment_breaks(content, stream.id, packets.position)).tolist())
        places |= _missing_fragments(content, packets)
    return places


def _missing_fragments(content: BlockCache, packets: Packets) -> set[int]:
    """A skipped fragment may have been another track's, so the frames' times must skip there too."""
    steps = np.diff(packets.dts)
    if not len(steps):
        return set()
    after_gaps = set((1 + np.flatnonzero(steps > 1.5 * np.median(steps))).tolist())
    if not after_gaps:
        return set()
    return after_gaps & set(_places(packets, mp4.skipped_fragments(content)).tolist())


def _lost_transport_packets(demuxer: Demuxer, packets: Packets, is_suspect: bool) -> set[int]:
    if not (is_suspect or demuxer.content.zero_spans or _near_gaps(packets).any()):
        return set()
    breaks = transport.breaks(demuxer.demuxed_content, demuxer.stream.id)
    steps = np.diff(packets.dts)
    usual = np.median(steps) if len(steps) else 0

    def is_splice(place: int, found: transport.Break) -> bool:
        if not found.may_be_splice or not 0 < place < len(packets):
            return found.may_be_splice
        skips_time = 1.5 * usual < steps[place - 1] < _LONGEST_DROPOUT / demuxer.time_base
        return not skips_time or bool(found.restarts and packets.flags[place] & RANDOM_ACCESS)

    places = _places(packets, [found.offset for found in breaks]).tolist()
    return {place for place, found in zip(places, breaks, strict=True) if not is_splice(place, found)}
