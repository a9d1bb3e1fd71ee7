"""What a container tells its stream's decoder. An index keeps it, so that a read needs no container."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import av

_STANDS_ALONE = frozenset({"av1", "h264", "hevc", "mpeg4", "vp8", "vp9"})
"""The codecs whose pictures depend on nothing in the container but the packets' bytes and a DecoderSetup."""
_PARAMETERS = (
    "width",
    "height",
    "pix_fmt",
    "codec_tag",
    "bits_per_coded_sample",
    "field_order",
    "colorspace",
    "color_range",
    "color_primaries",
    "color_trc",
    "reorder_depth",
)


@dataclass(frozen=True)
class DecoderSetup:
    decoder: str
    """FFmpeg's name for it."""
    extradata: bytes
    parameters: dict[str, Any]
    """Attributes of PyAV's codec context."""
    chroma_location: str = "unspecified"
    """A VP8, VP9 or AV1 stream may leave this to its container. Scaling depends on it."""
    offset: int = 0
    """How far after its position each packet's bytes start."""

    @classmethod
    def of(cls, decoder: av.VideoCodecContext) -> DecoderSetup | None:
        """From a container's decoder that has decoded nothing yet. None if the codec needs its container."""
        if decoder.codec.canonical_name not in _STANDS_ALONE:
            return None
        values = {name: getattr(decoder, name) for name in _PARAMETERS}
        known = {name: value for name, value in values.items() if value is not None}
        return cls(decoder.name, decoder.extradata or b"", known)

    def new_decoder(self) -> av.VideoCodecContext:
        decoder: Any = av.CodecContext.create(self.decoder, "r")
        for name, value in self.parameters.items():
            setattr(decoder, name, value)
        decoder.extradata = self.extradata or None
        decoder.options = {"chroma_sample_location": self.chroma_location}
        return decoder  # type: ignore[no-any-return]
