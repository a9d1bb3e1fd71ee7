"""Numbers frames the slow, sure way: one sequential decode, which also finds what damage it can."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace

import av
import numpy as np

from sureframe.bitstream import header_parser_for
from sureframe.bitstream.base import (
    CLOSED_GOP,
    EDIT_LIST_DISCARD,
    HIDDEN,
    NON_REFERENCE,
    RANDOM_ACCESS,
    BitstreamError,
    HeaderParser,
    IndexUnreliable,
)
from sureframe.container import matroska, sniff
from sureframe.container.demuxer import Demuxer, tag_of, tagged
from sureframe.container.packets import UNSET, Packet, PacketLog, Packets, rises
from sureframe.errors import Reason, VideoError
from sureframe.index import timestamps
from sureframe.index.describe import SPLICED, describe, nominal_rate
from sureframe.index.frame_index import CONCEALED, LOST, FrameIndex, entries_for
from sureframe.picture.convert import checksum
from sureframe.sampling.timeline import Bools, Ints

_KEPT_PIXELS = 64 << 20
_FILLER_SIZE = 64
"""Decoders may complain of a legal packet this small that holds no picture."""
_FRAMED = frozenset({"mov", "matroska", "flv"})
"""They keep the set-up in the header, so a first packet that can't be read is damaged, not merely early."""
# What a packet's headers showed it to be.
_PICTURE, _ODD, _GARBLED, _UNREAD = range(4)


@dataclass
class _Pass:
    """What one sequential decode saw."""

    log: PacketLog = field(default_factory=PacketLog)
    kinds: list[int] = field(default_factory=list)
    failed: set[int] = field(default_factory=set)
    flagged: list[int] = field(default_factory=list)
    tags: list[int] = field(default_factory=list)
    keyframes: list[int] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    sizes: set[tuple[int, int]] = field(default_factory=set)
    first: av.VideoFrame | None = None
    kept: list[av.VideoFrame] = field(default_factory=list)
    error: str = "it holds no picture"


def is_truncated(demuxer: Demuxer) -> bool:
    """Whether the container's own structure says that the end is missing."""
    if demuxer.format != "mov":
        return sniff.is_cut_short(demuxer.content)
    entries = demuxer.stream.index_entries
    return len(entries) > 0 and entries[-1].pos + entries[-1].size > demuxer.content.size


def count(
    demuxer: Demuxer, reopen: Callable[[], Demuxer], doubt: str
) -> tuple[FrameIndex, list[av.VideoFrame]]:
    """The index of a newly opened track, and all its frames if they are few and sound."""
    seen = _decode_all(demuxer)
    if seen.first is None:
        raise demuxer.why_no_frames(seen.error)
    if demuxer.format.endswith("_pipe") and len(seen.tags) == 1:
        raise VideoError(
            Reason.NOT_VIDEO, f"the file is a still image ({demuxer.format.removesuffix('_pipe')})"
        )
    if seen.failed and demuxer.can_be_strict:
        # Strictness condemns no file. It finds where damage that is already known begins.
        with closing(reopen()) as again:
            again.be_strict()
            seen.failed |= _decode_all(again).failed
    (packets, durations), tags = seen.log.packets(), np.array(seen.tags, np.int64)
    last = len(packets) - 1
    truncated = is_truncated(demuxer) or (last in seen.flagged and demuxer.format not in SPLICED)
    stamps = packets.pts if 2 * (packets.pts != UNSET).sum() >= len(packets) else packets.dts
    bad, lost = _damage(seen, packets, tags, is_framed=demuxer.format in _FRAMED)
    packets.flags[_unconfirmed(seen)] &= ~RANDOM_ACCESS
    for ordinal in matroska.after_skips(demuxer.content, packets) if demuxer.format == "matroska" else ():
        # What follows a skip lacks its references. A keyframe needs none, so the mark goes before it.
        bad[ordinal - 1 if packets.flags[ordinal] & RANDOM_ACCESS else ordinal] = True
        packets.flags[ordinal] &= ~NON_REFERENCE
    if truncated and demuxer.format in SPLICED:
        bad[last] = True  # Such packets don't state their length, so a cut one looks whole.
    if truncated:
        lost = lost[lost < last]

    # Frames in the order shown, as places in tags and then lost.
    packet_of = np.concatenate((tags, lost))
    places = np.concatenate((np.arange(len(tags)), np.searchsorted(np.sort(tags), lost) - 0.5))
    order = np.argsort(places, kind="stable")
    if bad.any() and _are_in_order(stamps[packet_of], ~_tainted(tags, packets.flags, bad, stamps)):
        order = np.argsort(stamps[packet_of])  # As a scan would.
    elif (np.diff(tags) < 0).any():
        # Where in its GOP a lost frame belongs is a guess, so the numbers of all that GOP's frames are too.
        bad[entries_for(lost, packets.flags, np.arange(len(packets)))] = True
    packet_of = packet_of[order]
    shown_at = np.full(len(packets), -1, np.int64)
    shown_at[packet_of[packet_of >= 0]] = np.flatnonzero(packet_of >= 0)
    state = np.where(order >= len(tags), LOST, CONCEALED * _tainted(packet_of, packets.flags, bad, shown_at))
    entry_of = entries_for(packet_of, packets.flags, shown_at)

    line = timestamps.timeline(
        np.where(packet_of < 0, UNSET, stamps[packet_of]),
        demuxer.time_base,
        int(durations[packet_of[-1]]),
        nominal_rate(demuxer),
        spliced=demuxer.format in SPLICED,
    )
    info, line = describe(demuxer, seen.first, line, np.maximum(packet_of - entry_of, 0) + 1, "count")
    info = replace(
        info,
        variable_size=len(seen.sizes) > 1,
        truncated=truncated,
        damaged_frames=int(np.count_nonzero(state)),
    )
    checksums = np.array(seen.checksums + [-1] * len(lost), np.int64)[order]
    size = seen.first.height, seen.first.width
    index = FrameIndex(
        info, line, size, packets, packet_of, entry_of, state, checksums, audited=True, doubt=doubt
    )
    return index, [] if bad.any() else seen.kept


def _decode_all(demuxer: Demuxer) -> _Pass:
    seen, pixels = _Pass(), 0
    parser = header_parser_for(demuxer.codec, demuxer.extradata)

    def feed(packet: Packet | None, ordinal: int) -> None:
        nonlocal pixels
        try:
            frames = demuxer.decoder.decode(packet)
        except av.FFmpegError as error:
            seen.failed.add(ordinal)
            seen.error = f"the {demuxer.codec} decoder says: {error.strerror}"
            return
        for frame in frames:
            tag = tag_of(frame, ordinal)
            if frame.is_corrupt:
                seen.failed.add(ordinal if tag < 0 else tag)
            if frame.key_frame:
                seen.keyframes.append(tag)
            if tag >= 0 and seen.log.flags[tag] & EDIT_LIST_DISCARD:
                continue
            demuxer.limits.allow_size(frame.width, frame.height)
            seen.first = seen.first or frame
            seen.tags.append(tag)
            seen.checksums.append(checksum(frame))
            seen.sizes.add((frame.height, frame.width))
            pixels += frame.width * frame.height
            if pixels <= _KEPT_PIXELS:
                seen.kept.append(frame)
            else:
                seen.kept.clear()

    ordinal = -1
    for ordinal, packet in enumerate(demuxer.read()):
        kind, flags = _inspect(parser, packet)
        seen.kinds.append(kind)
        seen.log.extend([packet], [flags])
        if packet.is_corrupt:
            seen.flagged.append(ordinal)
        feed(tagged(packet, ordinal), ordinal)
        demuxer.limits.allow_frames(max(len(seen.tags), ordinal // 4))
    if ordinal >= 0:
        feed(None, ordinal)
    demuxer.limits.allow_frames(len(seen.tags))
    if demuxer.format in SPLICED:
        seen.flagged = _gaps(seen)
    return seen


def _inspect(parser: HeaderParser | None, packet: Packet) -> tuple[int, int]:
    kind = _UNREAD
    if parser is not None:
        try:
            return _PICTURE, parser.read(bytes(packet))[0]
        except IndexUnreliable as doubt:
            kind = _GARBLED if isinstance(doubt, BitstreamError) else _ODD
    return kind, RANDOM_ACCESS * packet.is_keyframe


def _gaps(seen: _Pass) -> list[int]:
    """The packets of a broadcast stream that lost bytes.

    The demuxer's mark comes one packet early. On the last packet of a GOP it means a splice, not a loss.
    """
    flags = seen.log.flags
    return [
        ordinal
        for marked in seen.flagged
        if not any(value & RANDOM_ACCESS for value in flags[marked + 2 : marked + 3])
        for ordinal in range(marked, min(marked + 2, len(flags)))
    ]


def _damage(seen: _Pass, packets: Packets, tags: Ints, *, is_framed: bool) -> tuple[Bools, Ints]:
    """Which packets are damaged, and which of those should have shown a frame and did not."""
    kinds, ordinals = np.array(seen.kinds), np.arange(len(packets))
    silent = (
        ~np.isin(ordinals, tags)
        & (packets.flags & (HIDDEN | EDIT_LIST_DISCARD) == 0)
        & bool((tags >= 0).all())
    )
    failed = np.isin(ordinals, list(seen.failed))
    failed &= ~(silent & (kinds == _ODD) & (packets.size < _FILLER_SIZE))
    expected = failed | (kinds == _GARBLED) | ((kinds == _PICTURE) & (not (kinds == _ODD).any()))
    # A stream may start in mid-GOP. What lies before its first keyframe, or refers there, was never a frame.
    start = min([*np.flatnonzero(packets.flags & RANDOM_ACCESS)[:1], *tags[tags >= 0][:1]], default=0)
    start = 0 if is_framed and kinds[0] == _GARBLED else start
    unreachable = ordinals < start
    if kinds[start] != _GARBLED and not packets.flags[start] & CLOSED_GOP:
        # Timestamps may be in decode order, so B-frames that directly follow count as leading too.
        follows = np.logical_and.accumulate((packets.flags & NON_REFERENCE > 0) | (ordinals <= start))
        unreachable |= (follows & (ordinals > start)) | (
            (packets.pts < packets.pts[start]) & (ordinals <= start + 16)
        )
    unreachable &= silent | (packets.flags & EDIT_LIST_DISCARD > 0)
    lost = silent & expected & ~unreachable
    return (failed | lost | np.isin(ordinals, seen.flagged)) & ~unreachable, np.flatnonzero(lost)


def _unconfirmed(seen: _Pass) -> Bools:
    """Packets that neither headers nor decoder call keyframes. AVI may, as for Xvid's placeholders or H.263.

    Some decoders mark no keyframe at all. Then the container's word stands.
    """
    is_key = np.isin(np.arange(len(seen.kinds)), seen.keyframes)
    unconfirmed: Bools = np.isin(seen.kinds, (_ODD, _UNREAD)) & ~is_key & is_key.any()
    return unconfirmed


def _tainted(packet_of: Ints, flags: Ints, bad: Bools, shown_at: Ints) -> Bools:
    """Whether each frame's packet is damaged, or follows a damaged one that it may refer to."""
    spreading = np.concatenate(([0], np.cumsum(bad & (flags & NON_REFERENCE == 0))))
    tainted: Bools = bad[packet_of] | (
        spreading[packet_of] > spreading[entries_for(packet_of, flags, shown_at)]
    )
    return np.where(packet_of < 0, bad.any(), tainted)


def _are_in_order(stamps: Ints, sound: Bools) -> bool:
    """Whether timestamps can be trusted. Those of decoded frames come first, and ``sound`` covers just those."""
    distinct = (stamps != UNSET).all() and len(np.unique(stamps)) == len(stamps)
    decoded = stamps[: len(sound)]
    rising = np.diff(decoded) > 0
    return bool(distinct and rises(decoded[sound]) and 10 * rising.sum() >= 9 * len(rising))
