"""Tiny clips whose every frame shows its own number, for a backend's self-test.

A video is decoded only after a clip with the same traits has been, so each trait is proved when it first matters.
"""

from __future__ import annotations

import functools
import io
from dataclasses import dataclass, replace
from typing import Any

import av
import numpy as np
from av.bitstream import BitStreamFilterContext

from sureframe.backends.limits import bit_depth
from sureframe.forks import Locked
from sureframe.media.container.demuxer import StreamLimits
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.picture.colour import FULL_RANGE
from sureframe.storage.block_cache import BlockCache
from sureframe.storage.heartbeat import Heartbeat
from sureframe.threads import in_thread

WANTED = (0, 1, 2, 7, 13, 14, 19)
"""The frames to test: keyframes, B-frames, and a run that stops short of its GOP's end."""
ALIGNED_SIZE = (256, 256)
UNALIGNED_SIZE = (238, 250)
_FRAMES = 24
_GAP = 8
_TOP = 8
_LEFT = 64
_CROP = f"crop_top={_TOP}:crop_bottom=10:crop_left={_LEFT}:crop_right=6"
_UNCROPPED_SIZE = (256, 320)
CODED_SIZES = ALIGNED_SIZE, UNALIGNED_SIZE, _UNCROPPED_SIZE
_COLOURS = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200), (128, 128, 128)], np.uint8)
_CLOSED_GOPS = {"bf": "2", "flags": "+cgop", "sc_threshold": "1000000000"}
_ENCODERS: dict[str, tuple[str, dict[str, str]]] = {
    "h264": ("libx264", {"x264-params": "bframes=2:b-adapt=0:scenecut=0:cpu-independent=1"}),
    "hevc": (
        "libx265",
        {
            "x265-params": "bframes=2:b-adapt=0:scenecut=0:open-gop=0:log-level=none:pools=none:frame-threads=1"
        },
    ),
    "vp8": ("libvpx", {}),
    "vp9": ("libvpx-vp9", {"cpu-used": "5"}),
    "av1": ("libsvtav1", {"preset": "12"}),
    "mpeg4": ("mpeg4", _CLOSED_GOPS),
    "mpeg2video": ("mpeg2video", _CLOSED_GOPS),
    "mjpeg": ("mjpeg", {}),
}
# For each codec that can hide pictures, the options that keep its encoder from doing so, and those that make it.
_HIDING: dict[str, tuple[dict[str, str], dict[str, str]]] = {
    "vp9": ({"auto-alt-ref": "0"}, {"auto-alt-ref": "1", "lag-in-frames": "16", "deadline": "realtime"}),
    "av1": ({"svtav1-params": "pred-struct=1"}, {}),
}
CODECS = tuple(_ENCODERS)
DEEP_CODECS = ("h264", "hevc", "av1")
"""Those that have a 10-bit clip. PyAV's libvpx encodes only 8 bits, so 10-bit VP9 relies on its spot checks."""
_encoding = Locked()


@dataclass(frozen=True)
class Traits:
    """What hardware decoders, and the code around them, get wrong."""

    codec: str
    is_deep: bool = False
    """It has 10 bits."""
    is_bt709: bool = False
    is_unaligned: bool = False
    """Its sides aren't multiples of 16. In H.264 and HEVC it is cropped on all four."""
    has_hidden_pictures: bool = False
    is_full_range: bool = False
    """For BT.601 only. DALI gets every other matrix marked as full range anyway."""

    @classmethod
    def of(cls, index: FrameIndex, *, may_hide_pictures: bool) -> Traits:
        info = index.info
        return cls(
            info.codec,
            is_deep=bit_depth(info) > 8,
            is_bt709=info.color_matrix not in (None, "bt601"),
            is_unaligned=any(side % 16 for side in index.coded_size),
            has_hidden_pictures=may_hide_pictures and info.codec in _HIDING,
            is_full_range=info.full_range and info.color_matrix in (None, "bt601"),
        )

    @property
    def format(self) -> str:
        """What a backend is turned off for. A GPU may decode a codec at 8 bits and not at 10."""
        if self.is_deep:
            return f"{self.codec} 10-bit"
        return self.codec


@dataclass(frozen=True)
class SelfTest:
    """What a backend must pass before it decodes a video."""

    traits: Traits
    with_damage: bool = False
    """It must also notice the damage in clips of that codec."""


def clips_by_format() -> dict[str, list[Traits]]:
    """For each format, a plain clip, and one with every trait that goes wrong."""
    plain = [*(Traits(codec) for codec in CODECS), *(Traits(codec, is_deep=True) for codec in DEEP_CODECS)]
    return {
        one.format: [
            one,
            replace(one, is_bt709=True, is_unaligned=True, has_hidden_pictures=one.codec in _HIDING),
        ]
        for one in plain
    }


def open_clip(traits: Traits, heartbeat: Heartbeat) -> Video:
    return open_bytes(encoded(traits), heartbeat)


def open_bytes(data: bytes, heartbeat: Heartbeat) -> Video:
    return Video(
        BlockCache(lambda at, count: data[at : at + count], len(data), heartbeat, remote=False),
        StreamLimits(),
    )


def encoded(traits: Traits) -> bytes:
    with _encoding._lock:  # Sessions start together, and one encode serves them all.
        return _encoded(traits)


@functools.cache
def _encoded(traits: Traits) -> bytes:
    is_cropped = traits.is_unaligned and traits.codec in ("h264", "hevc")
    # Under root, SVT-AV1 gives the thread that opens it real-time priority for good.
    data = in_thread(lambda: _encode(traits, is_cropped)).result()
    if is_cropped:
        return _cropped(data, traits.codec)
    return data


def _encode(traits: Traits, is_cropped: bool) -> bytes:
    encoder, options = _ENCODERS[traits.codec]
    buffer = io.BytesIO()
    plain_options, hiding_options = _HIDING.get(traits.codec, ({}, {}))
    if traits.has_hidden_pictures:
        options = options | hiding_options
    else:
        options = options | plain_options
    size = UNALIGNED_SIZE if traits.is_unaligned else ALIGNED_SIZE
    colours: dict[str, Any] = {}
    if traits.is_bt709:
        colours["dst_colorspace"] = "ITU709"
    container = "webm" if traits.codec == "vp8" else "mp4"
    with av.open(buffer, "w", format=container) as output:
        stream = output.add_stream(encoder, 25, options)
        assert isinstance(stream, av.VideoStream)
        context = stream.codec_context
        context.height, context.width = _UNCROPPED_SIZE if is_cropped else size
        context.pix_fmt = "yuvj420p" if traits.codec == "mjpeg" else "yuv420p"
        if traits.is_deep and traits.codec in DEEP_CODECS:
            context.pix_fmt = "yuv420p10le"
        context.gop_size = _FRAMES // 2
        context.thread_count = 1
        context.bit_rate = 0 if traits.codec == "av1" else 1_000_000
        if traits.is_bt709:
            context.colorspace = 1
        if traits.is_full_range:
            context.color_range = FULL_RANGE
            colours["dst_color_range"] = "JPEG"
        for number in range(_FRAMES):
            picture = draw(number, *size)
            if is_cropped:
                margins = (
                    (_TOP, context.height - _TOP - size[0]),
                    (_LEFT, context.width - _LEFT - size[1]),
                    (0, 0),
                )
                picture = np.pad(picture, margins, constant_values=100)
            frame = av.VideoFrame.from_ndarray(picture).reformat(format=context.pix_fmt, threads=1, **colours)
            frame.pts = number
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return buffer.getvalue()


def draw(number: int, height: int, width: int) -> Any:
    """The number in binary, as bars, above four colour patches. Grey parts them, so that no edge's colours clip."""
    columns = np.arange(width)
    picture = np.full((height, width, 3), 128, np.uint8)
    picture[: height // 2] = (30 + 190 * (number >> columns * 8 // width & 1))[:, None]
    is_patch = 4 * columns % width >= 4 * _GAP
    picture[height // 2 + _GAP :, is_patch] = _COLOURS[columns * 4 // width][is_patch]
    return picture


def _cropped(data: bytes, codec: str) -> bytes:
    buffer = io.BytesIO()
    with av.open(io.BytesIO(data), "r") as source, av.open(buffer, "w", format="mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0], opaque=True)
        cropper = BitStreamFilterContext(f"{codec}_metadata={_CROP}", source.streams.video[0], stream)
        stream.codec_context.height, stream.codec_context.width = UNALIGNED_SIZE
        for packet in source.demux():
            if not packet.size:
                continue
            for cropped in cropper.filter(packet):
                cropped.stream = stream
                output.mux(cropped)
    return buffer.getvalue()
