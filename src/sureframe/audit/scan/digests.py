"""Hashes a video stream's coded pictures, in a way that no container changes. It runs in a worker.

The *head* digest covers the first picture and the stream's shape. It costs almost nothing, and videos with different
heads differ. The *stream* digest covers every picture, and only it shows that two videos are the same.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace

from sureframe.media.bitstream import av1, header_parser_for
from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.bitstream.nal import NalParser
from sureframe.media.decode.picture_video import PictureVideo
from sureframe.media.decode.video import Video
from sureframe.storage.block_cache import fingerprint

_PICTURE_START = {"mpeg1video": b"\0\0\1\0", "mpeg2video": b"\0\0\1\0", "mpeg4": b"\0\0\1\xb6"}
_SEQUENCE_END = b"\0\0\1\xb7"
_AV1_PICTURE_OBUS = (av1.FRAME_HEADER, 4, av1.FRAME)
# For each codec: the shift and mask that give nal_unit_type, the types that hold slices, and the type of a PPS.
_NAL_TYPES = {"h264": (0, 31, range(1, 6), 8), "hevc": (1, 63, range(32), 34)}
_HEX_DIGITS = 32
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Digests:
    """Each is None if it was not asked for, or could not be had."""

    head: str | None = None
    stream: str | None = None
    fingerprint: str | None = None
    content_hash: str | None = None


def file_digests(whole_file: bool, whole_stream: bool, video: Video) -> Digests:
    """As ``stream_digests``, with the file's ``fingerprint``, and with ``whole_file`` its ``content_hash``."""
    content = video.content
    content_hash = None
    if whole_file:
        digest = hashlib.sha256()
        for start in range(0, content.size, _CHUNK):
            digest.update(content.read(start, _CHUNK))
        content_hash = f"sha256:all:{digest.hexdigest()[:_HEX_DIGITS]}"
    ends = fingerprint(content.read, content.size)
    return replace(stream_digests(whole_stream, video), fingerprint=ends, content_hash=content_hash)


def stream_digests(whole: bool, video: Video) -> Digests:
    """The head's digest, and with ``whole`` the stream's. Stored scans are compared with them, so they never change."""
    index = video.index
    found = Digests()
    first = 0
    last = len(index.packets) - 1
    hidden = 0
    if (index.packet_of >= 0).all():
        # A stream may start with packets that can't be decoded, which some muxers drop.
        first = int(index.entry_of.min())
        last = int(index.packet_of.max())
        # An edit list may hide frames, so two files with the same packets can show different parts of them.
        hidden = int(index.packet_of[0]) - first
    shape = index.info.codec, *index.coded_size, index.info.num_frames, hidden
    digest = hashlib.sha256(" ".join(map(str, shape)).encode())
    if not whole:
        last = first
    with suppress(IndexUnreliable), _packets(video, last) as (extradata, packets):
        pictures = _Pictures(index.info.codec, extradata)
        for ordinal, packet in enumerate(packets):
            parts = pictures.parts(packet)  # Even a packet before the first may hold a parameter set.
            if ordinal >= first:
                for part in parts:
                    digest.update(part)
            if ordinal == first:
                found = Digests(head=digest.hexdigest()[:_HEX_DIGITS])
        if whole:
            digest.update(b"".join(sorted(pictures.parameter_sets)))
            found = replace(found, stream=digest.hexdigest()[:_HEX_DIGITS])
    return found


@contextmanager
def _packets(video: Video, last: int) -> Iterator[tuple[bytes, Iterable[bytes]]]:
    """The extradata, and the packets up to ``last``. The container is opened again only if that is needed."""
    extradata, kept = video.left_from_indexing()
    table = video.index.packets
    packets: Iterable[bytes] | None = None
    if kept:
        packets = map(bytes, kept[: last + 1])
    if video.index.info.numbering == "table" or isinstance(video, PictureVideo):
        packets = map(
            video.content.read, table.position[: last + 1].tolist(), table.size[: last + 1].tolist()
        )
    if extradata is not None and packets is not None:
        yield extradata, packets
    else:
        with closing(video.open_demuxer()) as demuxer:
            if packets is None:
                # An index may list unpacked B-frames instead, and a digest must not depend on the numbering.
                packets = map(bytes, itertools.islice(demuxer.read(), last + 1))
            yield demuxer.extradata, packets


class _Pictures:
    """Takes from each packet the bytes that code its picture.

    Muxers change the rest: they add or drop delimiters, repeat headers, and swap start codes for lengths.
    """

    def __init__(self, codec: str, extradata: bytes) -> None:
        self.parameter_sets: set[bytes] = set()
        """Each distinct PPS, whether the container or a packet holds it. It sets the slices' quantiser."""
        self._codec = codec
        self._split: Callable[[bytes], list[bytes]] = lambda data: [data]
        if codec in _NAL_TYPES:
            parser = header_parser_for(codec, extradata)
            if isinstance(parser, NalParser):
                self._slices(parser.extradata_units)
                self._split = lambda data: self._slices(parser.units(data))
        elif codec == "av1":
            self._split = _av1_frames
        elif codec in _PICTURE_START:
            self._split = self._mpeg_picture

    def parts(self, data: bytes) -> list[bytes]:
        try:
            return self._split(data)
        except (IndexUnreliable, IndexError):  # The packet is damaged.
            return [data]

    def _slices(self, units: Iterable[bytes]) -> list[bytes]:
        shift, mask, slice_types, pps_type = _NAL_TYPES[self._codec]
        slices = []
        for unit in filter(None, units):
            kind = (unit[0] >> shift) & mask
            if kind in slice_types:
                slices.append(unit.rstrip(b"\0"))
            elif kind == pps_type:
                self.parameter_sets.add(unit.rstrip(b"\0"))
        return slices

    def _mpeg_picture(self, data: bytes) -> list[bytes]:
        picture = data[max(0, data.find(_PICTURE_START[self._codec])) :]
        return [picture.rstrip(b"\0").removesuffix(_SEQUENCE_END).rstrip(b"\0")]


def _av1_frames(data: bytes) -> list[bytes]:
    return [data[start:end] for kind, start, end in av1.obus(data) if kind in _AV1_PICTURE_OBUS]
