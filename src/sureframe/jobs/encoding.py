"""Re-encodes one open video as upright, constant-rate, short-GOP H.264. It runs in a worker."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from sureframe.audio.options import Audio
from sureframe.bitstream.base import IndexUnreliable
from sureframe.container.packets import Packet
from sureframe.decode.plan import nearest, plan
from sureframe.decode.video import Video
from sureframe.errors import Reason, UnsatisfiableRequest
from sureframe.index.frame_index import SOUND, FrameIndex
from sureframe.info import VideoInfo
from sureframe.jobs.soundtrack import Soundtrack
from sureframe.picture import convert
from sureframe.picture.cropping import cropped
from sureframe.picture.geometry import ResizeSpec, Size, place
from sureframe.sampling.timeline import Ints
from sureframe.storage.heartbeat import Heartbeat, Wait

# BT.601 is the one matrix that both GPU backends convert correctly.
_BT601, _LIMITED = 6, 1
_LEAST_SIZE, _LONGEST_SIDE = (16, 48), 4096
_ACCURATE_SCALING = Interpolation.BILINEAR | Interpolation.ACCURATE_RND
# Without cpu-independent, x264's AVX-512 code gives different bytes for the same input from run to run.
_X264_PARAMETERS = "scenecut=0:bframes=3:b-pyramid=none:cpu-independent=1"


@dataclass(frozen=True)
class EncodeOptions:
    size: int | None
    fps: Fraction | None
    gop: int
    crf: int
    audio: Audio | Literal[True] | None = None
    """True keeps the sound at its own rate and channels."""

    @property
    def recipe(self) -> list[object]:
        """What an output's record stores of these options. It says nothing of sound unless that is kept."""
        sound = f"{self.audio.rate}x{self.audio.channels}" if isinstance(self.audio, Audio) else "own"
        return [self.size, self.fps, self.gop, self.crf, *[f"audio {sound}"] * bool(self.audio)]

    def output_size(self, info: VideoInfo) -> Size:
        """The output's sides are even, and within NVDEC's limits."""
        box = ResizeSpec(self.size).box(info)
        scale = min(1.0, _LONGEST_SIDE / max(box))
        height, width = (
            max(least, int(side * scale) // 2 * 2) for side, least in zip(box, _LEAST_SIZE, strict=True)
        )
        return height, width

    def rate(self, info: VideoInfo) -> Fraction:
        return self.fps or max(Fraction(1, 1001), Fraction(min(info.fps, 1000)).limit_denominator(1001))

    def frames(self, index: FrameIndex, most: int) -> Ints:
        """The source frame for each output frame. The output has no mask, so a damaged frame is never used."""
        rate, sound = self.rate(index.info), np.flatnonzero(index.state == SOUND)
        count = index.timeline.grid_length(rate)
        if count > most:
            raise UnsatisfiableRequest(
                Reason.TOO_LARGE, f"at {float(rate):g} fps it would have more than max_frames={most}"
            )
        if not len(sound):
            raise UnsatisfiableRequest(Reason.DAMAGED, "every frame is damaged")
        return nearest(sound, index.timeline.on_grid(range(count), rate))


class Written(NamedTuple):
    sound_warning: str


def encode(encoding: EncodeOptions, frames: Ints, target: str, video: Video) -> Written | OSError | None:
    """None if the source proved damaged, and the error if the target can't be written."""
    try:
        return _encode(encoding, frames, target, video)
    except IndexUnreliable:
        return None
    except OSError as error:
        return OSError(error.errno, error.strerror, target)


class _Output:
    """An MP4 file. A wait for its storage is never taken for a hang in the source's decoder."""

    def __init__(self, path: str, heartbeat: Heartbeat) -> None:
        self._writing = functools.partial(heartbeat.waiting_for, Wait.OUTPUT)
        with self._writing():
            self.container = av.open(f"file:{path}", "w", format="mp4", options={"movflags": "+faststart"})

    def mux(self, packets: Sequence[Packet]) -> None:
        with self._writing():
            self.container.mux(packets)

    def close(self) -> None:
        with self._writing():
            self.container.close()


def _encode(encoding: EncodeOptions, frames: Ints, target: str, video: Video) -> Written:
    info, repeats = video.index.info, Counter(frames.tolist())
    size, rate, converter = encoding.output_size(info), encoding.rate(info), VideoReformatter()
    resize, written = ResizeSpec(size, fit="stretch"), 0
    options = {"crf": str(encoding.crf), "preset": "fast", "x264-params": _X264_PARAMETERS}
    with closing(_Output(target, video.content.heartbeat)) as output:
        stream = output.container.add_stream("libx264", rate, options)
        encoder = stream.codec_context
        encoder.height, encoder.width = size
        encoder.pix_fmt, encoder.gop_size, encoder.thread_count = "yuv420p", encoding.gop, 1
        encoder.colorspace, encoder.color_range, encoder.sample_aspect_ratio = _BT601, _LIMITED, Fraction(1)
        sound = (
            Soundtrack(output.container, encoding.audio, video) if encoding.audio and info.has_audio else None
        )
        for number, whole in video.frames(plan(video.index, repeats)):
            frame = cropped(whole, video.index.cropping)
            if not written:
                # The conversion changes neither primaries nor transfer, so their tags carry over.
                encoder.color_primaries, encoder.color_trc = frame.color_primaries or 2, frame.color_trc or 2
            planes = np.empty((3, *size), np.uint8)
            convert.to_rgb(frame, place((frame.height, frame.width), info, resize), True, planes)
            rgb = av.VideoFrame.from_ndarray(np.ascontiguousarray(planes.transpose(1, 2, 0)), "rgb24")
            converted = converter.reformat(
                rgb,
                format="yuv420p",
                dst_colorspace=Colorspace.ITU601,
                dst_color_range="MPEG",
                interpolation=_ACCURATE_SCALING,
                threads=1,
            )
            for _ in range(repeats[number]):
                converted.pts, converted.time_base, written = written, 1 / rate, written + 1
                output.mux(stream.encode(converted))
                if sound is not None:
                    output.mux(list(sound.packets_until(written / rate)))
        output.mux([*stream.encode(None), *(sound.last_packets() if sound else ())])
    return Written(sound.warning if sound else "")
