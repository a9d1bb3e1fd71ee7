"""Numbers frames without decoding them, where headers and timestamps prove the numbering."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace

import av
import numpy as np

from sureframe.info import Numbering
from sureframe.media.bitstream import header_parser_for
from sureframe.media.bitstream.base import (
    CLOSED_GOP,
    EDIT_LIST_DISCARD,
    HIDDEN,
    RANDOM_ACCESS,
    HeaderParser,
    IndexUnreliable,
)
from sureframe.media.bitstream.packed_mpeg4 import PackedMpeg4, is_packed
from sureframe.media.container.column import Column
from sureframe.media.container.demuxer import Demuxer
from sureframe.media.container.formats import joins
from sureframe.media.container.losses import find_losses, time_jumps
from sureframe.media.container.packets import (
    DEEPEST_REORDER,
    UNSET,
    Packet,
    PacketLog,
    Packets,
    rises,
)
from sureframe.media.container.sample_table import agrees, read_table
from sureframe.media.index import slice_ends, timestamps
from sureframe.media.index.decode_log import may_end_in_a_picture
from sureframe.media.index.describe import SPLICED, describe, last_duration, nominal_rate
from sureframe.media.index.frame_index import FrameIndex, random_access_points_for
from sureframe.sampling.timeline import Ints

_KEPT_BYTES = 48 << 20
_KEPT_PACKETS = 20_000
# Containers that store timestamps. For raw streams and still pictures, FFmpeg makes them up.
_TIMED = frozenset({"mov", "matroska", "avi", "mpegts", "mpeg", "flv", "asf", "ivf", "nut", "mxf", "dv"})


@dataclass(frozen=True)
class PacketScan:
    """A stream's packets, each known to hold one picture or none, with timestamps in display order."""

    packets: Packets
    durations: Ints
    numbering: Numbering
    variable_size: bool = False
    kept: list[Packet] | None = None
    """The packets themselves, if the file is small."""
    stated: Packets | None = None
    """The container's own packets, if ``packets`` are pictures that were unpacked from them."""

    @functools.cached_property
    def reorder_depth(self) -> int:
        pts = self.packets.pts[self.packets.flags & HIDDEN == 0]
        overtaken = np.zeros(len(pts), np.int8)
        latest = np.maximum.accumulate(pts)
        for back in range(1, min(len(pts), 2 * DEEPEST_REORDER)):
            if not (latest[:-back] > pts[back:]).any():
                break
            overtaken[back:] += pts[:-back] > pts[back:]
        return min(DEEPEST_REORDER, int(overtaken.max()))


def by_table(demuxer: Demuxer) -> PacketScan:
    """Scan the stream from the MP4 sample table, reading only its first packets."""
    return _validated(demuxer, PacketScan(*read_table(demuxer), "table"))


def by_scan(demuxer: Demuxer) -> PacketScan:
    """Scan the stream by parsing every packet's headers."""
    parser = _parser_for(demuxer)
    if parser is None or demuxer.format not in _TIMED:
        raise IndexUnreliable(
            f"packets of {demuxer.codec} in {demuxer.format} don't prove how frames are numbered"
        )
    log = PacketLog()
    orders = Column()
    sets_at = Column()
    is_small = demuxer.content.size <= _KEPT_BYTES
    kept: list[Packet] | None = [] if is_small else None
    reader = itertools.islice(demuxer.read(), 2 * demuxer.limits.max_frames + 2)
    # Each step takes a batch at a time, which keeps its code in the CPU's caches.
    batch_size = 128 if is_small else 4
    for batch in iter(lambda: list(itertools.islice(reader, batch_size)), []):
        if any(packet.is_corrupt or _is_new_or_encrypted(packet) for packet in batch):
            raise IndexUnreliable(
                "a packet is incomplete or encrypted, or the stream's set-up changes midway"
            )
        found = [(*parser.read(bytes(packet)), parser.parameter_sets_at) for packet in batch]
        flags, order, set_at = zip(*found, strict=True)
        log.extend(batch, flags)
        orders.extend(order)
        last = batch[-1]
        sets_at.extend(set_at)
        if kept is not None:
            kept += batch
            if len(kept) > _KEPT_PACKETS:
                kept = None
    demuxer.limits.allow_frames(len(orders) // 2)
    packets, durations = log.packets()
    if parser.parameter_sets_changed:
        # A packet stays a random access point only if no later picture uses a parameter set sent before it.
        uses_earlier = np.minimum.accumulate(sets_at.values()[::-1])[::-1] < np.arange(len(packets))
        packets.flags[1:][uses_earlier[1:]] &= ~(RANDOM_ACCESS | CLOSED_GOP)
    del sets_at  # A long video's arrays are large.
    unpacked = None
    if isinstance(parser, PackedMpeg4) and parser.has_packing:
        unpacked = _unpacked(demuxer, parser, packets, orders.values())
    is_in_order = _is_in_display_order(unpacked or packets, orders.values())
    del orders
    if demuxer.demux_errors or not len(packets) or find_losses(demuxer, packets):
        raise IndexUnreliable("the container can't be read through")
    if _has_joins(demuxer, packets):
        raise IndexUnreliable("the video's PID changes midway")
    if demuxer.format == "mpeg" and len(time_jumps(packets)):
        raise IndexUnreliable("timestamps jump, as they would if packs were lost")
    if parser.needs_counting:
        raise IndexUnreliable(parser.needs_counting)
    if may_end_in_a_picture(demuxer) and slice_ends.is_cut(demuxer, parser, bytes(last)):
        raise IndexUnreliable("the last picture is cut off")
    if not is_in_order:
        raise IndexUnreliable("timestamps are missing, repeated or not in display order")
    if unpacked is not None:
        return _validated(demuxer, PacketScan(unpacked, durations, "scan", stated=packets))
    return _validated(demuxer, PacketScan(packets, durations, "scan", len(parser.sizes) > 1, kept))


def _parser_for(demuxer: Demuxer) -> HeaderParser | None:
    if demuxer.codec == "mpeg4" and is_packed(demuxer.extradata):
        return PackedMpeg4(demuxer.extradata)
    return header_parser_for(demuxer.codec, demuxer.extradata)


def _unpacked(demuxer: Demuxer, parser: PackedMpeg4, stated: Packets, orders: Ints) -> Packets:
    """A packet for each picture's own bytes. Its pts is just its place in display order."""
    if demuxer.setup() is None or parser.ends_in_placeholder or (stated.pts == UNSET).any():
        raise IndexUnreliable("the packed B-frames can't be read one by one")
    ordinals, offsets, sizes = np.array(parser.places, np.int64).T
    ranks = orders.argsort(kind="stable").argsort()
    return Packets(stated.position[ordinals] + offsets, sizes.copy(), ranks, stated.dts, stated.flags)


def _has_joins(demuxer: Demuxer, packets: Packets) -> bool:
    content = demuxer.content
    pid = demuxer.stream.id
    if not (demuxer.may_have_joins and joins.may_be_joined(content, pid, packets)):
        return False
    content.expect([(0, content.size)])
    return bool(joins.find_joins(content, pid))


def _is_in_display_order(packets: Packets, orders: Ints) -> bool:
    pts = packets.pts
    is_picture = packets.flags & HIDDEN == 0
    if not is_picture.all():
        pts = pts[is_picture]
        orders = orders[is_picture]
    return not (pts == UNSET).any() and agrees(pts, orders)


def _is_new_or_encrypted(packet: Packet) -> bool:
    has_any = next(packet.iter_sidedata(), None) is not None
    return has_any and (packet.has_sidedata("new_extradata") or packet.has_sidedata("encryption_info"))


def _validated(demuxer: Demuxer, scan: PacketScan) -> PacketScan:
    packets = scan.packets
    shown = np.sort(packets.pts[packets.flags & (HIDDEN | EDIT_LIST_DISCARD) == 0])
    if not len(shown) or not packets.flags[0] & RANDOM_ACCESS or shown[0] < packets.pts[0]:
        raise IndexUnreliable("the stream starts in the middle of a group of pictures")
    if not rises(shown) or (demuxer.format in SPLICED and timestamps.has_splice(shown, demuxer.time_base)):
        raise IndexUnreliable("timestamps repeat or jump")
    demuxer.limits.allow_frames(len(shown))
    return scan


def to_index(demuxer: Demuxer, scan: PacketScan, first: av.VideoFrame) -> FrameIndex:
    if demuxer.codec == "mpeg4" and first.interlaced_frame and scan.reorder_depth:
        raise IndexUnreliable("interlaced MPEG-4 times its B-frames by the first one that the decoder met")
    packets = scan.packets
    shown = np.flatnonzero(packets.flags & (HIDDEN | EDIT_LIST_DISCARD) == 0)
    packet_of = shown[np.argsort(packets.pts[shown], kind="stable")]
    del shown
    entry_of = random_access_points_for(packet_of, packets.flags, packets.pts)
    stated = scan.stated or packets
    last = last_duration(demuxer, stated, scan.durations, int(packet_of[-1]))
    timeline = timestamps.build_timeline(
        stated.pts[packet_of], demuxer.time_base, last, nominal_rate(demuxer), spliced=False
    )
    info, timeline, cropping = describe(
        demuxer,
        first,
        timeline,
        stated,
        stated.pts[packet_of[:DEEPEST_REORDER]],
        packet_of - entry_of + 1,
        scan.numbering,
    )
    return FrameIndex(
        info=replace(info, variable_size=scan.variable_size),
        timeline=timeline,
        coded_size=(first.height, first.width),
        packets=packets,
        packet_of=packet_of,
        entry_of=entry_of,
        state=np.zeros(len(packet_of), np.int64),
        checksums=np.zeros(0, np.int64),
        reorder_depth=scan.reorder_depth,
        cropping=cropping,
    )
