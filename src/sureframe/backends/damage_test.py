"""Finds out whether a GPU backend notices damage on this machine, from clips that are damaged on purpose.

Each clip has damage that indexing misses, so that only a decoder can notice it.
"""

from __future__ import annotations

import functools
import io
import random
from collections.abc import Callable
from contextlib import closing

import av
import numpy as np

from sureframe.backends import testclip, verify
from sureframe.backends.cuda import errors
from sureframe.backends.spec import Device
from sureframe.errors import BackendError, Reason
from sureframe.media.decode.plan import plan
from sureframe.media.decode.video import Video
from sureframe.storage.heartbeat import Heartbeat

CODECS = ("h264", "hevc")
"""NVDEC reports errors in no other."""

_ENCODER_OPTIONS = {
    "h264": ("libx264", {"x264-params": "qp=30:bframes=0:scenecut=0:cpu-independent=1"}),
    "hevc": (
        "libx265",
        {"x265-params": "crf=24:bframes=0:scenecut=0:wpp=0:log-level=none:pools=none:frame-threads=1"},
    ),
}
_FRAMES = 4
_CLIPS_OF_EACH_KIND = 3
_MOST_TRIES = 200
_JUNK_BYTES = 32
_LENGTH_BYTES = 4
"""In an MP4, the NAL unit's length comes first."""
_HEADER_BYTES = 8

Damage = Callable[[bytearray, range, random.Random], None]
"""Damages a file within the bytes of one picture."""


def missed_damage(device: Device, codec: str, heartbeat: Heartbeat) -> str:
    """What damage the device passed, or an empty string if it noticed all."""
    # A device that fails on everything would seem to notice everything.
    with closing(testclip.open_bytes(intact_clip(codec), heartbeat)) as video:
        _decode_all(device, video)
    for place, damage in (("bodies", overwrite_body), ("headers", flip_header_bit)):
        clips = damaged_clips(codec, damage, heartbeat)
        if len(clips) < _CLIPS_OF_EACH_KIND:
            return f"no {codec} clip with damaged {place} could be made to test it"
        missed = [clip for clip in clips if not _is_noticed(device, clip, heartbeat)]
        if missed:
            return f"it passed {len(missed)} of {len(clips)} {codec} test clips with damaged {place}"
    return ""


@functools.cache
def intact_clip(codec: str) -> bytes:
    """Noise over a numbered picture, so that every picture has a body to damage."""
    encoder, options = _ENCODER_OPTIONS[codec]
    height, width = testclip.ALIGNED_SIZE
    noise = np.random.default_rng(0)
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as output:
        stream = output.add_stream(encoder, 25, options)
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.height = height
        stream.codec_context.width = width
        stream.codec_context.thread_count = 1
        for number in range(_FRAMES):
            picture = testclip.draw(number, height, width)
            picture[:64, :, :] = noise.integers(64, 192, (64, width, 1))
            frame = av.VideoFrame.from_ndarray(picture).reformat(format="yuv420p", threads=1)
            frame.pts = number
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return buffer.getvalue()


def damaged_clips(codec: str, damage: Damage, heartbeat: Heartbeat) -> list[bytes]:
    """The same on every call. The keyframe is left whole, since indexing decodes it."""
    intact = intact_clip(codec)
    with av.open(io.BytesIO(intact), "r") as container:
        pictures = [
            range(packet.pos + _LENGTH_BYTES, packet.pos + packet.size)
            for packet in container.demux()
            if packet.pos is not None and packet.size and not packet.is_keyframe
        ]
    # Junk can happen to be valid, so the CPU must notice it. But FFmpeg notices almost none in an HEVC body.
    must_fail_on_cpu = (codec, damage) != ("hevc", overwrite_body)
    draw = random.Random(0)
    clips: list[bytes] = []
    for _ in range(_MOST_TRIES):
        data = bytearray(intact)
        damage(data, draw.choice(pictures), draw)
        clip = bytes(data)
        with closing(testclip.open_bytes(clip, heartbeat)) as video:
            seems_intact = not video.index.counted and video.index.info.num_frames == _FRAMES
            if not seems_intact or clip in clips:
                continue
            if not must_fail_on_cpu or verify.fails_on_cpu(video, range(_FRAMES)):
                clips.append(clip)
        if len(clips) == _CLIPS_OF_EACH_KIND:
            break
    return clips


def overwrite_body(data: bytearray, picture: range, draw: random.Random) -> None:
    at = draw.choice(picture[2 * _HEADER_BYTES : len(picture) // 2])
    # Zeros could form a start code, which is noticed without decoding.
    data[at : at + _JUNK_BYTES] = [draw.randrange(1, 256) for _ in range(_JUNK_BYTES)]


def flip_header_bit(data: bytearray, picture: range, draw: random.Random) -> None:
    data[draw.choice(picture[:_HEADER_BYTES])] ^= 1 << draw.randrange(8)


def _is_noticed(device: Device, clip: bytes, heartbeat: Heartbeat) -> bool:
    with closing(testclip.open_bytes(clip, heartbeat)) as video:
        try:
            _decode_all(device, video)
        except Exception as error:
            if isinstance(error, BackendError):
                known = error
            else:
                known = errors.classify(error)
            if known.reason not in (Reason.DAMAGED, Reason.DECODE_FAILED):
                raise  # Such as a lack of memory, which says nothing about the clip.
            return True
    return False


def _decode_all(device: Device, video: Video) -> None:
    list(device.decode(video, plan(video.index, range(_FRAMES))))
