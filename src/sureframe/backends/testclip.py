"""A tiny clip whose every frame shows its own number, for a backend's self-test."""

from __future__ import annotations

import functools
import io

import av
import numpy as np

from sureframe.container.demuxer import StreamLimits
from sureframe.decode.video import Video
from sureframe.forks import Locked
from sureframe.storage.block_cache import BlockCache
from sureframe.storage.heartbeat import Heartbeat
from sureframe.threads import in_thread

WANTED = (0, 1, 2, 7, 13, 14, 19)
"""The frames to test: keyframes, B-frames, and a run that stops short of its GOP's end."""
_FRAMES, _SIDE = 24, 256
_COLOURS = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200), (128, 128, 128)], np.uint8)
_CLOSED_GOPS = {"bf": "2", "flags": "+cgop", "sc_threshold": "1000000000"}
_ENCODERS: dict[str, tuple[str, dict[str, str]]] = {
    "h264": ("libx264", {"x264-params": "bframes=2:b-adapt=0:scenecut=0"}),
    "hevc": (
        "libx265",
        {"x265-params": "bframes=2:b-adapt=0:scenecut=0:open-gop=0:log-level=none:pools=none"},
    ),
    "vp8": ("libvpx", {}),
    "vp9": ("libvpx-vp9", {"cpu-used": "8"}),
    "av1": ("libsvtav1", {"preset": "12"}),
    "mpeg4": ("mpeg4", _CLOSED_GOPS),
    "mpeg2video": ("mpeg2video", _CLOSED_GOPS),
    "mjpeg": ("mjpeg", {}),
}
CODECS = tuple(_ENCODERS)
_encoding = Locked()


def open_clip(codec: str, heartbeat: Heartbeat) -> Video:
    data = encoded(codec)
    return Video(
        BlockCache(lambda at, count: data[at : at + count], len(data), heartbeat, remote=False),
        StreamLimits(),
    )


def encoded(codec: str) -> bytes:
    with _encoding._lock:  # Sessions start together, and one encode serves them all.
        return _encoded(codec)


@functools.cache
def _encoded(codec: str) -> bytes:
    # Under root, SVT-AV1 gives the thread that opens it real-time priority for good.
    return in_thread(lambda: _encode(codec)).result()


def _encode(codec: str) -> bytes:
    encoder, options = _ENCODERS[codec]
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="matroska") as output:
        stream = output.add_stream(encoder, 25, options)
        assert isinstance(stream, av.VideoStream)
        stream.width = stream.height = _SIDE
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.bit_rate, stream.gop_size, stream.thread_count = 1_000_000, _FRAMES // 2, 1
        for number in range(_FRAMES):
            # The number in binary, as bars, above four colour patches.
            picture = np.empty((_SIDE, _SIDE, 3), np.uint8)
            picture[: _SIDE // 2] = np.repeat(30 + 190 * (number >> np.arange(8) & 1), _SIDE // 8)[:, None]
            picture[_SIDE // 2 :] = np.repeat(_COLOURS, _SIDE // 4, axis=0)
            frame = av.VideoFrame.from_ndarray(picture).reformat(format=stream.pix_fmt, threads=1)
            frame.pts = number
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return buffer.getvalue()
