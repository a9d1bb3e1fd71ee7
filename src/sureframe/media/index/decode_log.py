"""Decodes a stream from start to end, and notes every frame and every sign of damage."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import av

from sureframe.media.bitstream import header_parser_for
from sureframe.media.bitstream.base import (
    EDIT_LIST_DISCARD,
    NON_REFERENCE,
    RANDOM_ACCESS,
    BitstreamError,
    HeaderParser,
    IndexUnreliable,
)
from sureframe.media.bitstream.zero_runs import Zeros, zero_check_for
from sureframe.media.container.column import Column
from sureframe.media.container.demuxer import Demuxer, tag_of, tagged
from sureframe.media.container.formats import transport
from sureframe.media.container.packets import Packet, PacketLog
from sureframe.media.index import slice_ends
from sureframe.media.index.describe import SPLICED
from sureframe.media.picture.convert import checksum
from sureframe.media.picture.tags import packed_tags

_KEPT_PIXELS = 64 << 20
_LEAST_PIXELS = 128 * 128
"""A smaller frame takes about as much memory as one of this size."""
_LONGEST_KEPT = 600
"""In seconds. A longer video's frames would not all fit, and the decoder's pool never frees those that were kept."""
_LARGEST_GOP = 64 << 20
_FEWEST_PADDED = 4
"""An encoder that pads to keep its bit rate pads many pictures. Zeros that end fewer, or under a tenth, are damage."""
HAS_EXTRADATA = frozenset({"mov", "matroska", "flv"})
"""Containers with extradata in the header. An unreadable first packet is then damaged, not just mid-GOP."""
# The result of parsing a packet: one picture, legal but unusual, broken syntax, or no parser for the codec.
PICTURE, UNUSUAL, MALFORMED, UNPARSED = range(4)


@dataclass
class DecodeLog:
    """What one sequential decode saw."""

    log: PacketLog = field(default_factory=PacketLog)
    kinds: bytearray = field(default_factory=bytearray)
    failed: set[int] = field(default_factory=set)
    flagged: list[int] = field(default_factory=list)
    """The packets that the demuxer marked corrupt. ``failed`` has those that the decoder found damaged."""
    encrypted: list[int] = field(default_factory=list)
    zero_ended: Column = field(default_factory=Column)
    """The packets that end in zeros. That is legal, but if damage follows, it began there."""
    padded: list[int] = field(default_factory=list)
    """The packets whose pictures end in many zeros."""
    changes_setup: bool = False
    skips: list[int] = field(default_factory=list)
    """In a program stream, the packets before which the codec's own count of its pictures skips some."""
    is_last_cut: bool = False
    tags: Column = field(default_factory=Column)
    """For each frame that came out, the ordinal of its packet, or -1."""
    keyframes: Column = field(default_factory=Column)
    checksums: Column = field(default_factory=Column)
    sizes: set[tuple[int, int]] = field(default_factory=set)
    first: av.VideoFrame | None = None
    kept: list[av.VideoFrame] = field(default_factory=list)
    error: str = "it holds no picture"


class _LastGop:
    """Keeps the packets that the latest one may refer to, unless they are too large."""

    def __init__(self) -> None:
        self.references: list[bytes] = []
        self._latest: bytes | None = None
        self._bytes = 0

    def add(self, data: bytes, flags: int) -> None:
        if self._latest is not None:
            self.references.append(self._latest)
        if flags & RANDOM_ACCESS:
            self.references.clear()
            self._bytes = 0
        self._bytes += len(data)
        if self._bytes > _LARGEST_GOP:
            self.references.clear()
        if flags & NON_REFERENCE:
            self._latest = None
        else:
            self._latest = data


def may_end_in_a_picture(demuxer: Demuxer) -> bool:
    """Whether an HEVC stream could be cut off inside its last picture, with no sign of that in the container."""
    if demuxer.codec == "hevc" and demuxer.format == "mpegts":
        return not transport.ends_whole(demuxer.demuxed_content, demuxer.stream.id)
    return demuxer.format == "hevc"


def decode_all(
    demuxer: Demuxer, decoder: av.VideoCodecContext, packets: Iterable[Packet], *, with_checksums: bool = True
) -> DecodeLog:
    """``packets`` are the demuxer's stream, or a part of it."""
    is_long = (demuxer.container.duration or 0) > _LONGEST_KEPT * av.time_base
    seen = DecodeLog()
    pixels = _KEPT_PIXELS if is_long else 0
    parser = header_parser_for(demuxer.codec, demuxer.extradata)
    if parser is not None and demuxer.format == "mpeg":
        parser.skips = seen.skips
    find_zeros = zero_check_for(demuxer.codec, demuxer.extradata)

    def decode(packet: Packet | None, ordinal: int) -> None:
        nonlocal pixels
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError as error:
            seen.failed.add(ordinal)
            seen.error = f"the {demuxer.codec} decoder says: {error.strerror}"
            return
        for frame in frames:
            tag = tag_of(frame, ordinal)
            if frame.is_corrupt:
                failed = ordinal if tag < 0 else tag
                seen.failed.add(failed)
            if frame.key_frame:
                seen.keyframes.append(tag)
            if tag >= 0 and seen.log.flags[tag] & EDIT_LIST_DISCARD:
                continue
            demuxer.limits.allow_size(frame.width, frame.height)
            seen.first = seen.first or frame
            seen.tags.append(tag)
            if with_checksums:
                seen.checksums.append(packed_tags(frame) << 32 | checksum(frame))
            seen.sizes.add((frame.height, frame.width))
            pixels += max(_LEAST_PIXELS, frame.width * frame.height)
            if pixels <= _KEPT_PIXELS:
                seen.kept.append(frame)
            else:
                seen.kept.clear()

    # A NAL unit never ends in a zero, though a start code may follow it. Other codecs' data may end in a few.
    if demuxer.codec not in ("h264", "hevc"):
        zero_end = bytes(4)
    elif demuxer.format in HAS_EXTRADATA:
        zero_end = bytes(1)
    else:
        zero_end = bytes(2)
    ordinal = -1
    data = b""
    last_gop = None
    if may_end_in_a_picture(demuxer):
        last_gop = _LastGop()
    for ordinal, packet in enumerate(packets):
        data = bytes(packet)
        kind, flags = _parse_packet(parser, data, is_keyframe=packet.is_keyframe)
        seen.kinds.append(kind)
        seen.log.extend([packet], [flags])
        if last_gop is not None:
            last_gop.add(data, flags)
        if packet.is_corrupt:
            seen.flagged.append(ordinal)
        if data.endswith(zero_end):
            seen.zero_ended.append(ordinal)
        zeros = None
        if find_zeros is not None:
            zeros = find_zeros(data)
        if zeros is Zeros.PADDING and demuxer.codec != "hevc":
            seen.padded.append(ordinal)
        elif zeros is Zeros.DAMAGE or (zeros and slice_ends.is_cut(demuxer, parser, data)):
            seen.failed.add(ordinal)
        if packet.has_sidedata("encryption_info"):
            seen.encrypted.append(ordinal)
            seen.failed.add(ordinal)
        else:
            decode(tagged(packet, ordinal), ordinal)
        demuxer.limits.allow_frames(max(len(seen.tags), ordinal // 4))
    if ordinal >= 0:
        decode(None, ordinal)
    demuxer.limits.allow_frames(len(seen.tags))
    if len(seen.padded) < max(_FEWEST_PADDED, ordinal // 10) and len(seen.padded) <= ordinal:
        seen.failed.update(seen.padded)
    seen.changes_setup = parser is not None and parser.changes_setup
    if last_gop is not None:
        seen.is_last_cut = slice_ends.is_cut(demuxer, parser, data, last_gop.references)
    if demuxer.format in SPLICED:
        seen.flagged = _packets_with_loss(seen)
    return seen


def _parse_packet(parser: HeaderParser | None, data: bytes, *, is_keyframe: bool) -> tuple[int, int]:
    kind = UNPARSED
    if parser is not None:
        try:
            return PICTURE, parser.read(data)[0]
        except IndexUnreliable as error:
            if isinstance(error, BitstreamError):
                kind = MALFORMED
            else:
                kind = UNUSUAL
    flags = RANDOM_ACCESS if is_keyframe else 0
    return kind, flags


def _packets_with_loss(seen: DecodeLog) -> list[int]:
    """The packets of an MPEG transport or program stream that lost bytes.

    The demuxer's corrupt flag comes one packet early. On a GOP's last packet it means a splice, not a loss.
    """
    flags = seen.log.flags.values()
    ordinals: list[int] = []
    for marked in seen.flagged:
        if not any(value & RANDOM_ACCESS for value in flags[marked + 2 : marked + 3]):
            ordinals += range(marked, min(marked + 2, len(flags)))
    return ordinals
