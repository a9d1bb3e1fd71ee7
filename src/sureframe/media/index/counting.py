"""Numbers frames by one sequential decode. This is the slowest and surest method, and it also finds damage."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import av
import numpy as np

from sureframe.errors import Reason, VideoError
from sureframe.media.bitstream.base import (
    CLOSED_GOP,
    EDIT_LIST_DISCARD,
    HIDDEN,
    NON_REFERENCE,
    RANDOM_ACCESS,
)
from sureframe.media.container import sniff
from sureframe.media.container.demuxer import Demuxer, encrypted
from sureframe.media.container.losses import Losses, find_losses
from sureframe.media.container.packets import DEEPEST_REORDER, UNSET, Packets, rises
from sureframe.media.index import timestamps
from sureframe.media.index.decode_log import (
    HAS_EXTRADATA,
    MALFORMED,
    PICTURE,
    UNPARSED,
    UNUSUAL,
    DecodeLog,
    decode_all,
)
from sureframe.media.index.describe import SPLICED, describe, last_duration, nominal_rate
from sureframe.media.index.frame_index import CONCEALED, LOST, FrameIndex, random_access_points_for
from sureframe.media.picture.tags import any_is_hdr
from sureframe.sampling.timeline import Bools, Ints

_FILLER_SIZE = 64
"""Decoders may complain of a legal packet this small that holds no picture."""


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
    seen = decode_all(demuxer, demuxer.decoder, demuxer.read())
    if seen.first is None:
        raise demuxer.why_no_frames(seen.error)
    if demuxer.format.endswith("_pipe") and len(seen.tags) == 1 and not demuxer.limits.images:
        raise VideoError(
            Reason.NOT_VIDEO, f"the file is a still image ({demuxer.format.removesuffix('_pipe')})"
        )
    if seen.failed and demuxer.has_strict_mode and not seen.encrypted:
        # Strict mode also rejects harmless streams, so it is used only to find where known damage begins.
        with closing(reopen()) as again:
            again.enable_strict_mode()
            seen.failed |= decode_all(again, again.decoder, again.read()).failed
    packets, durations = seen.log.packets()
    tags = seen.tags.values()
    last = len(packets) - 1
    is_suspect = bool(seen.failed or seen.flagged or demuxer.demux_errors)
    losses = find_losses(demuxer, packets, is_suspect=is_suspect, skips=seen.skips)
    truncated = is_truncated(demuxer) or (last in seen.flagged and demuxer.format not in SPLICED)
    if losses.at_end or seen.is_last_cut:
        truncated = True
    if 2 * (packets.pts != UNSET).sum() >= len(packets):
        times = packets.pts
    else:
        times = packets.dts
    bad, lost = damaged_packets(seen, packets, tags, losses, demuxer.format)
    if seen.is_last_cut or (truncated and demuxer.format in SPLICED):
        bad[last] = True  # Such packets don't state their length, so a cut one looks whole.
    if truncated:
        lost = lost[lost < last]
    if bad.any():
        demuxer.require_memory()

    # Put the frames in display order. ``order`` indexes the decoded frames followed by the lost ones.
    packet_of = np.concatenate((tags, lost))
    order = np.argsort(np.append(np.arange(len(tags)), np.sort(tags).searchsorted(lost) - 0.5), kind="stable")
    if bad.any() and _are_in_order(times[packet_of], ~affected_by_damage(tags, packets.flags, bad, times)):
        order = np.argsort(times[packet_of])  # The order that a packet scan would give.
    elif (np.diff(tags) < 0).any():
        # Where in its GOP a lost frame belongs is a guess, so the numbers of all that GOP's frames are too.
        bad[random_access_points_for(lost, packets.flags, np.arange(len(packets)))] = True
    packet_of = packet_of[order]
    shown_at = np.full(len(packets), -1, np.int64)
    shown_at[packet_of[packet_of >= 0]] = np.flatnonzero(packet_of >= 0)
    state = np.where(
        order >= len(tags), LOST, CONCEALED * affected_by_damage(packet_of, packets.flags, bad, shown_at)
    )
    if losses.before[:1] == (0,) and not state.any():
        state[0] = CONCEALED  # The video's real first frame is gone.
    # Where packets don't say which of them are encrypted, damage shows that none can be trusted.
    if seen.encrypted:
        is_unreadable = bool(state.all())
    else:
        is_unreadable = bool(state.any()) and demuxer.is_encrypted()
    if is_unreadable:
        raise encrypted()
    entry_of = random_access_points_for(packet_of, packets.flags, shown_at)

    last_ticks = last_duration(demuxer, packets, durations, int(packet_of[-1]))
    checksums = np.append(seen.checksums.values(), np.full(len(lost), -1))[order]
    del shown_at, order, durations, tags, seen.tags, seen.checksums  # A long video's arrays are large.

    timeline = timestamps.build_timeline(
        np.where(packet_of < 0, UNSET, times[packet_of]),
        demuxer.time_base,
        last_ticks,
        nominal_rate(demuxer),
        spliced=demuxer.format in SPLICED,
    )
    pts = times[packet_of[:DEEPEST_REORDER]]
    if demuxer.format in SPLICED and packets.pts[packet_of[0]] != UNSET:
        # A later recording's times may be earlier. And decode times, which stand in where few frames have
        # their own, run ahead of the audio's.
        pts = packets.pts[packet_of[:1]]
    needed = np.maximum(packet_of - entry_of, 0) + 1
    info, timeline, cropping = describe(demuxer, seen.first, timeline, packets, pts, needed, "count")
    info = replace(
        info,
        hdr=any_is_hdr(checksums >> 32),  # A recording may turn to HDR midway.
        variable_size=len(seen.sizes) > 1,
        truncated=truncated or _leaves_out_recordings(demuxer),
        damaged_frames=int(np.count_nonzero(state)),
    )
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
        cropping=cropping,
        damage_cause=_cause(demuxer, seen, losses),
        joins=demuxer.joins,
    )
    if bad.any():
        return index, []
    return index, seen.kept


def damaged_packets(
    seen: DecodeLog, packets: Packets, tags: Ints, losses: Losses, container: str
) -> tuple[Bools, Ints]:
    """Which packets are damaged, and which of those gave no frame. It also clears the flags that can't be trusted."""
    bad, lost = _find_damage(seen, packets, tags, has_extradata=container in HAS_EXTRADATA)
    packets.flags[_unconfirmed_keyframes(seen)] &= ~RANDOM_ACCESS
    _mark_losses(bad, packets, losses, seen.zero_ended.values(), is_spliced=container in SPLICED)
    return bad, lost


def _mark_losses(bad: Bools, packets: Packets, losses: Losses, zero_ended: Ints, *, is_spliced: bool) -> None:
    """Mark the packets that lost data damages, and make whatever follows them in their GOPs count as dependent."""
    follows_damage = np.append(bad, losses.at_end)
    follows_damage[list(losses.before)] = True
    bad[zero_ended[follows_damage[zero_ended + 1]]] = True
    bad[list(losses.touched)] = True
    packets.flags[list(losses.touched)] &= ~NON_REFERENCE
    for ordinal in losses.before:
        # The packet after a loss lacks its references. A keyframe needs none, but its leading pictures do, so the
        # packet before it is marked. In a transport stream, that packet may have lost its end.
        is_key = packets.flags[ordinal] & RANDOM_ACCESS
        marked = []
        if ordinal and (is_key or is_spliced):
            marked.append(ordinal - 1)
        if not is_key:
            marked.append(ordinal)
        bad[marked] = True
        packets.flags[marked] &= ~NON_REFERENCE


def _leaves_out_recordings(demuxer: Demuxer) -> bool:
    return not all(join.is_readable for join in demuxer.joins)


def _cause(demuxer: Demuxer, seen: DecodeLog, losses: Losses) -> str:
    if _leaves_out_recordings(demuxer):
        return f"it joins recordings in several codecs, and only those in {demuxer.codec} are read"
    if seen.encrypted:
        return "part of the video is encrypted"
    if losses.before:
        return "the container has lost data, so frames are missing"
    return ""


def _find_damage(seen: DecodeLog, packets: Packets, tags: Ints, *, has_extradata: bool) -> tuple[Bools, Ints]:
    """Which packets are damaged, and which of those should have shown a frame and did not."""
    kinds = np.array(seen.kinds)
    ordinals = np.arange(len(packets))
    no_output = (
        ~np.isin(ordinals, tags)
        & (packets.flags & (HIDDEN | EDIT_LIST_DISCARD) == 0)
        & bool((tags >= 0).all())
    )
    failed = np.isin(ordinals, list(seen.failed))
    failed &= ~(no_output & (kinds == UNUSUAL) & (packets.size < _FILLER_SIZE))
    expected = failed | (kinds == MALFORMED) | ((kinds == PICTURE) & (not (kinds == UNUSUAL).any()))
    # A stream may start in mid-GOP. Packets before its first keyframe, and that keyframe's leading pictures,
    # were never frames.
    start = min([*np.flatnonzero(packets.flags & RANDOM_ACCESS)[:1], *tags[tags >= 0][:1]], default=0)
    if has_extradata and kinds[0] == MALFORMED:
        start = 0
    unreachable = ordinals < start
    if kinds[start] != MALFORMED and not packets.flags[start] & CLOSED_GOP:
        # Timestamps may be in decode order, so B-frames that directly follow count as leading too.
        follows = np.logical_and.accumulate((packets.flags & NON_REFERENCE > 0) | (ordinals <= start))
        unreachable |= (follows & (ordinals > start)) | (
            (packets.pts < packets.pts[start]) & (ordinals <= start + 16)
        )
    unreachable &= no_output | (packets.flags & EDIT_LIST_DISCARD > 0)
    lost = no_output & expected & ~unreachable
    return (failed | lost | np.isin(ordinals, seen.flagged)) & ~unreachable, np.flatnonzero(lost)


def _unconfirmed_keyframes(seen: DecodeLog) -> Bools:
    """The packets that neither the headers nor the decoder confirm as keyframes.

    AVI may flag false keyframes, as for Xvid's placeholders or H.263. Some decoders mark no keyframe at all,
    and then the container's flags are trusted.
    """
    is_key = np.isin(np.arange(len(seen.kinds)), seen.keyframes.values())
    unconfirmed: Bools = np.isin(seen.kinds, (UNUSUAL, UNPARSED)) & ~is_key & is_key.any()
    return unconfirmed


def affected_by_damage(packet_of: Ints, flags: Ints, bad: Bools, shown_at: Ints) -> Bools:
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
