"""Numbers frames by one sequential decode. This is the slowest and surest method, and it also finds damage."""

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
from sureframe.index.frame_index import CONCEALED, LOST, FrameIndex, random_access_points_for
from sureframe.picture.convert import checksum
from sureframe.sampling.timeline import Bools, Ints

_KEPT_PIXELS = 64 << 20
_FILLER_SIZE = 64
"""Decoders may complain of a legal packet this small that holds no picture."""
_HAS_EXTRADATA = frozenset({"mov", "matroska", "flv"})
"""Containers with extradata in the header. An unreadable first packet is then damaged, not just mid-GOP."""
# The result of parsing a packet: one picture, legal but unusual, broken syntax, or no parser for the codec.
_PICTURE, _UNUSUAL, _MALFORMED, _UNPARSED = range(4)


@dataclass
class _DecodeLog:
    """What one sequential decode saw."""

    log: PacketLog = field(default_factory=PacketLog)
    kinds: list[int] = field(default_factory=list)
    failed: set[int] = field(default_factory=set)
    flagged: list[int] = field(default_factory=list)
    """The packets that the demuxer marked corrupt. ``failed`` has those that the decoder found damaged."""
    tags: list[int] = field(default_factory=list)
    """For each frame that came out, the ordinal of its packet, or -1."""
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
    demuxer: Demuxer, reopen: Callable[[], Demuxer], reason: str
) -> tuple[FrameIndex, list[av.VideoFrame]]:
    """Index a newly opened demuxer. Also returns all the frames, if they are few and undamaged."""
    seen = _decode_all(demuxer)
    if seen.first is None:
        raise demuxer.why_no_frames(seen.error)
    if demuxer.format.endswith("_pipe") and len(seen.tags) == 1:
        raise VideoError(
            Reason.NOT_VIDEO, f"the file is a still image ({demuxer.format.removesuffix('_pipe')})"
        )
    if seen.failed and demuxer.has_strict_mode:
        # Strict mode also rejects harmless streams, so it is used only to find where known damage begins.
        with closing(reopen()) as again:
            again.enable_strict_mode()
            seen.failed |= _decode_all(again).failed
    (packets, durations), tags = seen.log.packets(), np.array(seen.tags, np.int64)
    last = len(packets) - 1
    truncated = is_truncated(demuxer) or (last in seen.flagged and demuxer.format not in SPLICED)
    times = packets.pts if 2 * (packets.pts != UNSET).sum() >= len(packets) else packets.dts
    bad, lost = _find_damage(seen, packets, tags, has_extradata=demuxer.format in _HAS_EXTRADATA)
    packets.flags[_unconfirmed_keyframes(seen)] &= ~RANDOM_ACCESS
    for ordinal in matroska.after_skips(demuxer.content, packets) if demuxer.format == "matroska" else ():
        # The packet after skipped data lacks its references. A keyframe needs none, so the packet before it
        # is marked instead.
        bad[ordinal - 1 if packets.flags[ordinal] & RANDOM_ACCESS else ordinal] = True
        packets.flags[ordinal] &= ~NON_REFERENCE
    if truncated and demuxer.format in SPLICED:
        bad[last] = True  # Such packets don't state their length, so a cut one looks whole.
    if truncated:
        lost = lost[lost < last]

    # Put the frames in display order. ``order`` indexes the decoded frames followed by the lost ones.
    packet_of = np.concatenate((tags, lost))
    places = np.concatenate((np.arange(len(tags)), np.searchsorted(np.sort(tags), lost) - 0.5))
    order = np.argsort(places, kind="stable")
    if bad.any() and _are_in_order(times[packet_of], ~_affected_by_damage(tags, packets.flags, bad, times)):
        order = np.argsort(times[packet_of])  # The order that a packet scan would give.
    elif (np.diff(tags) < 0).any():
        # Where in its GOP a lost frame belongs is a guess, so the numbers of all that GOP's frames are too.
        bad[random_access_points_for(lost, packets.flags, np.arange(len(packets)))] = True
    packet_of = packet_of[order]
    shown_at = np.full(len(packets), -1, np.int64)
    shown_at[packet_of[packet_of >= 0]] = np.flatnonzero(packet_of >= 0)
    state = np.where(
        order >= len(tags), LOST, CONCEALED * _affected_by_damage(packet_of, packets.flags, bad, shown_at)
    )
    entry_of = random_access_points_for(packet_of, packets.flags, shown_at)

    timeline = timestamps.build_timeline(
        np.where(packet_of < 0, UNSET, times[packet_of]),
        demuxer.time_base,
        int(durations[packet_of[-1]]),
        nominal_rate(demuxer),
        spliced=demuxer.format in SPLICED,
    )
    info, timeline = describe(demuxer, seen.first, timeline, np.maximum(packet_of - entry_of, 0) + 1, "count")
    info = replace(
        info,
        variable_size=len(seen.sizes) > 1,
        truncated=truncated,
        damaged_frames=int(np.count_nonzero(state)),
    )
    checksums = np.array(seen.checksums + [-1] * len(lost), np.int64)[order]
    size = seen.first.height, seen.first.width
    index = FrameIndex(
        info,
        timeline,
        size,
        packets,
        packet_of,
        entry_of,
        state,
        checksums,
        audited=True,
        count_reason=reason,
    )
    return index, [] if bad.any() else seen.kept


def _decode_all(demuxer: Demuxer) -> _DecodeLog:
    seen, pixels = _DecodeLog(), 0
    parser = header_parser_for(demuxer.codec, demuxer.extradata)

    def decode(packet: Packet | None, ordinal: int) -> None:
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
        kind, flags = _parse_packet(parser, packet)
        seen.kinds.append(kind)
        seen.log.extend([packet], [flags])
        if packet.is_corrupt:
            seen.flagged.append(ordinal)
        decode(tagged(packet, ordinal), ordinal)
        demuxer.limits.allow_frames(max(len(seen.tags), ordinal // 4))
    if ordinal >= 0:
        decode(None, ordinal)
    demuxer.limits.allow_frames(len(seen.tags))
    if demuxer.format in SPLICED:
        seen.flagged = _packets_with_loss(seen)
    return seen


def _parse_packet(parser: HeaderParser | None, packet: Packet) -> tuple[int, int]:
    kind = _UNPARSED
    if parser is not None:
        try:
            return _PICTURE, parser.read(bytes(packet))[0]
        except IndexUnreliable as error:
            kind = _MALFORMED if isinstance(error, BitstreamError) else _UNUSUAL
    return kind, RANDOM_ACCESS * packet.is_keyframe


def _packets_with_loss(seen: _DecodeLog) -> list[int]:
    """The packets of an MPEG transport or program stream that lost bytes.

    The demuxer's corrupt flag comes one packet early. On a GOP's last packet it means a splice, not a loss.
    """
    flags = seen.log.flags
    return [
        ordinal
        for marked in seen.flagged
        if not any(value & RANDOM_ACCESS for value in flags[marked + 2 : marked + 3])
        for ordinal in range(marked, min(marked + 2, len(flags)))
    ]


def _find_damage(
    seen: _DecodeLog, packets: Packets, tags: Ints, *, has_extradata: bool
) -> tuple[Bools, Ints]:
    """Which packets are damaged, and which of those should have shown a frame and did not."""
    kinds, ordinals = np.array(seen.kinds), np.arange(len(packets))
    no_output = (
        ~np.isin(ordinals, tags)
        & (packets.flags & (HIDDEN | EDIT_LIST_DISCARD) == 0)
        & bool((tags >= 0).all())
    )
    failed = np.isin(ordinals, list(seen.failed))
    failed &= ~(no_output & (kinds == _UNUSUAL) & (packets.size < _FILLER_SIZE))
    expected = failed | (kinds == _MALFORMED) | ((kinds == _PICTURE) & (not (kinds == _UNUSUAL).any()))
    # A stream may start in mid-GOP. Packets before its first keyframe, and that keyframe's leading pictures,
    # were never frames.
    start = min([*np.flatnonzero(packets.flags & RANDOM_ACCESS)[:1], *tags[tags >= 0][:1]], default=0)
    start = 0 if has_extradata and kinds[0] == _MALFORMED else start
    unreachable = ordinals < start
    if kinds[start] != _MALFORMED and not packets.flags[start] & CLOSED_GOP:
        # Timestamps may be in decode order, so B-frames that directly follow count as leading too.
        follows = np.logical_and.accumulate((packets.flags & NON_REFERENCE > 0) | (ordinals <= start))
        unreachable |= (follows & (ordinals > start)) | (
            (packets.pts < packets.pts[start]) & (ordinals <= start + 16)
        )
    unreachable &= no_output | (packets.flags & EDIT_LIST_DISCARD > 0)
    lost = no_output & expected & ~unreachable
    return (failed | lost | np.isin(ordinals, seen.flagged)) & ~unreachable, np.flatnonzero(lost)


def _unconfirmed_keyframes(seen: _DecodeLog) -> Bools:
    """The packets that neither the headers nor the decoder confirm as keyframes.

    AVI may flag false keyframes, as for Xvid's placeholders or H.263. Some decoders mark no keyframe at all,
    and then the container's flags are trusted.
    """
    is_key = np.isin(np.arange(len(seen.kinds)), seen.keyframes)
    unconfirmed: Bools = np.isin(seen.kinds, (_UNUSUAL, _UNPARSED)) & ~is_key & is_key.any()
    return unconfirmed


def _affected_by_damage(packet_of: Ints, flags: Ints, bad: Bools, shown_at: Ints) -> Bools:
    """Whether each frame's packet is damaged, or follows a damaged one that it may refer to."""
    bad_references = np.concatenate(([0], np.cumsum(bad & (flags & NON_REFERENCE == 0))))
    affected: Bools = bad[packet_of] | (
        bad_references[packet_of] > bad_references[random_access_points_for(packet_of, flags, shown_at)]
    )
    return np.where(packet_of < 0, bad.any(), affected)


def _are_in_order(pts: Ints, undamaged: Bools) -> bool:
    """Whether the timestamps give the display order.

    ``pts`` lists the decoded frames and then the lost ones. ``undamaged`` covers only the decoded frames.
    """
    distinct = (pts != UNSET).all() and len(np.unique(pts)) == len(pts)
    decoded = pts[: len(undamaged)]
    rising = np.diff(decoded) > 0
    return bool(distinct and rises(decoded[undamaged]) and 10 * rising.sum() >= 9 * len(rising))
