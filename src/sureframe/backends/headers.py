"""Rewrites a stream's headers for a hardware decoder, so that it neither crops nor sees the colour tags.

FFmpeg's hwaccel loses left and top cropping, and it and DALI create a new decoder when cropping or a tag differs
from the last stream's. So the caller crops afterwards, and takes the colours from the index.
"""

from __future__ import annotations

import av
from av.bitstream import BitStreamFilterContext

from sureframe.errors import BackendError, Reason
from sureframe.media.bitstream import header_parser_for
from sureframe.media.bitstream.base import RANDOM_ACCESS, IndexUnreliable
from sureframe.media.bitstream.h264 import H264
from sureframe.media.bitstream.nal import NalParser
from sureframe.media.container.demuxer import repacked
from sureframe.media.container.packets import Packet
from sureframe.media.decode.packet_decoder import PacketDecoder
from sureframe.media.index.frame_index import FrameIndex

_START_CODE = b"\0\0\0\1"
_NEUTRAL = (
    "crop_left=0:crop_right=0:crop_top=0:crop_bottom=0:sample_aspect_ratio=1/1:video_format=5:colour_primaries=2"
    ":transfer_characteristics=2:matrix_coefficients=2:chroma_sample_loc_type=0:video_full_range_flag={range}"
)
FILTERS = {
    "h264": f"h264_metadata={_NEUTRAL}",
    "hevc": f"hevc_metadata={_NEUTRAL}:tick_rate=25/1:level=6.2",
    "vp9": "vp9_metadata=color_range={range}",
}
_DEEPEST_SHARED_REORDER = 8
"""FFmpeg adds a surface for each frame that an H.264 SPS may reorder, and assumes up to 15 if the SPS doesn't say.
NVDEC allows 32 surfaces, so such a stream's decoder can't also be given room for other streams' references."""


class HeaderRewriter:
    """``full_range`` is the range to mark the stream with. H.264 and HEVC come out in Annex B form."""

    def __init__(self, packet_decoder: PacketDecoder, index: FrameIndex, *, full_range: bool) -> None:
        codec = index.info.codec
        height, width = index.coded_size
        self.full_range = full_range
        self.extradata = packet_decoder.demuxer.extradata
        self.size = height, width
        """Of the pictures that the rewritten stream decodes to."""
        self.references = 8
        """The most reference pictures that the stream may keep."""
        self.setup = b""
        """Equal for two streams of one codec, size and depth only if FFmpeg can keep its decoder between them."""
        parser = header_parser_for(codec, self.extradata)
        if parser is None:
            raise IndexUnreliable("the stream's headers can't be parsed")
        self.parser = parser
        top = 0
        left = 0
        self._filter: BitStreamFilterContext | None = None
        self._rewritten: dict[bytes, bytes] = {}
        if codec in FILTERS:
            self._filter = BitStreamFilterContext(FILTERS[codec].format(range=int(full_range)), codec)
        if isinstance(parser, NalParser):
            first = bytes(next(packet_decoder.reader.read(0, 0)))
            parser.read(first)
            self.size, (crop_left, crop_right, top, _), self.references, reorder = parser.coding()
            # FFmpeg's software decoders round the left crop down, to keep rows aligned.
            left = 0
            if crop_left:
                left = self.size[1] - crop_right - width
            units = [
                unit
                for unit in (*parser.extradata_units, *parser.units(first))
                if parser.is_parameter_set(unit)
            ]
            self.extradata = b"".join(dict.fromkeys(self._annex_b(parser, unit) for unit in units))
            if codec == "hevc" or reorder is None or reorder > _DEEPEST_SHARED_REORDER:
                self.setup = b"".join(dict.fromkeys(self._rewritten.values()))
        elif codec == "av1":
            self.setup = self.extradata
        self.region = slice(top, top + height), slice(left, left + width)
        """The part of a decoded picture that the CPU shows."""

    def rewrite(self, packet: Packet, flags: int) -> Packet:
        """The packet itself is left as it is."""
        if isinstance(self.parser, NalParser):
            units = self.parser.units(bytes(packet))
            return repacked(b"".join(self._annex_b(self.parser, unit) for unit in units), packet)
        if self._filter is not None and flags & RANDOM_ACCESS:
            return repacked(self._filtered(bytes(packet)), packet)
        return packet

    def _annex_b(self, parser: NalParser, unit: bytes) -> bytes:
        if not parser.is_sequence_header(unit):
            return _START_CODE + unit
        unit = unit.rstrip(b"\0")
        if unit not in self._rewritten:
            # FFmpeg gives monochrome H.264 as 4:2:0, and sets NVDEC up for that. But its macroblocks differ.
            if isinstance(parser, H264) and parser.is_monochrome(unit):
                raise BackendError(Reason.UNSUPPORTED_FORMAT, "NVDEC doesn't decode monochrome H.264")
            self._rewritten[unit] = self._filtered(_START_CODE + unit)
        return self._rewritten[unit]

    def _filtered(self, data: bytes) -> bytes:
        assert self._filter is not None
        return b"".join(map(bytes, self._filter.filter(repacked(data, av.Packet()))))  # type: ignore[arg-type]
