"""Stands in for torchcodec's video reading."""

import av

from sureframe.compat.torchcodec import decoders, samplers, transforms
from sureframe.compat.torchcodec._frame import Frame, FrameBatch
from sureframe.compat.unsupported import submodule, unsupported

# Later releases also decode audio and images. Libraries such as transformers go by this number, so with it they take
# those from elsewhere.
__version__ = "0.2.1+sureframe"

ffmpeg_major_version = av.library_versions["libavutil"][0] - 52

AudioSamples = unsupported("torchcodec.AudioSamples")
encoders = submodule(
    f"{__name__}.encoders",
    **{
        name: unsupported(f"torchcodec.encoders.{name}")
        for name in ("AudioEncoder", "Encoder", "VideoEncoder")
    },
)

__all__ = ["AudioSamples", "Frame", "FrameBatch", "decoders", "encoders", "samplers", "transforms"]
