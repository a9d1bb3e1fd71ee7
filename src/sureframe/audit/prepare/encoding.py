"""Re-encodes one open video as upright, constant-rate, short-GOP H.264. It runs in a worker."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

from sureframe import arguments
from sureframe.audit.prepare.output_pictures import OutputPictures
from sureframe.audit.prepare.soundtrack import Soundtrack
from sureframe.backends.pyav import PyAVSpec
from sureframe.errors import Reason, UnsatisfiableRequest
from sureframe.media.audio.options import Audio
from sureframe.media.bitstream.base import IndexUnreliable
from sureframe.media.container.packets import Packet
from sureframe.media.decode.plan import nearest, plan
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import INTACT, FrameIndex
from sureframe.media.picture.geometry import ResizeSpec, Size
from sureframe.sampling.request import Segment, narrowed
from sureframe.sampling.timeline import Ints, Timeline
from sureframe.storage.heartbeat import Heartbeat, Wait
from sureframe.worker.pictures import pictures_for

# BT.601 is the one matrix that both GPU backends convert correctly.
_BT601 = 6
_LIMITED = 1
# Without cpu-independent, x264's AVX-512 code gives different bytes for the same input from run to run.
_X264_PARAMETERS = "scenecut=0:bframes=3:b-pyramid=none:cpu-independent=1"
# Three frames in four are B-frames, which a sample skips unless it wants them. The tools that are dearest to decode
# are off: CABAC, the loop filter, weighted prediction and small partitions. So are those that trade error for looks.
_FAST_READ_PARAMETERS = (
    "b-adapt=0:cabac=0:no-deblock=1:weightb=0:weightp=0:partitions=none:8x8dct=0:aq-mode=0:psy=0:pbratio=1.05"
)
_MOST_OVERHANG = 0.1
"""Seconds for which a span's first or last frame may be shown outside it. A screen recording holds one for minutes."""


@dataclass(frozen=True)
class EncodeOptions:
    resize: ResizeSpec
    fps: Fraction | None
    gop: int
    crf: int
    audio: Audio | None = None
    fast_read: bool = False
    span: Segment | None = None

    def rate(self, index: FrameIndex) -> Fraction:
        if self.fps:
            return self.fps
        own = index.info.fps
        if self.span is not None and index.info.variable_rate:
            start, end = self.seconds(index)
            own = float(len(self._shown(index)) / (end - start))
        return max(Fraction(1, 1001), Fraction(min(own, 1000)).limit_denominator(1001))

    def frames(self, index: FrameIndex, most: int) -> Ints:
        """The source frame for each output frame. The output has no mask, so a damaged frame is never used."""
        rate = self.rate(index)
        shown = self._shown(index)
        start, end = self.seconds(index)
        time_base = index.timeline.time_base
        ticks = index.timeline.ticks[shown.start : shown.stop] - int(start / time_base)
        timeline = Timeline(ticks.clip(0), time_base, end - start)
        intact = np.flatnonzero(index.state[shown.start : shown.stop] == INTACT)
        count = timeline.grid_length(rate)
        if count > most:
            raise UnsatisfiableRequest(
                Reason.TOO_LARGE, f"at {float(rate):g} fps it would have more than max_frames={most}"
            )
        if not len(intact):
            raise UnsatisfiableRequest(Reason.DAMAGED, "every frame is damaged")
        return shown.start + nearest(intact, timeline.on_grid(range(count), rate))

    def seconds(self, index: FrameIndex) -> tuple[Fraction, Fraction]:
        """When the output starts and ends in the source. That is with whole frames, unless one is held for long."""
        shown = self._shown(index)
        start = index.timeline.time_of(shown[0])
        end = index.timeline.end_of(shown[-1])
        span = self.span
        if span is None:
            return start, end
        most = _MOST_OVERHANG
        if not index.info.variable_rate:  # Only its very last frame can be held.
            most = max(most, 1 / index.info.fps)
        if span.start - start > most:
            start = arguments.exact(span.start)
        if span.end is not None and not span.includes_end and end - span.end > most:
            end = arguments.exact(span.end)
        return start, end

    def _shown(self, index: FrameIndex) -> range:
        shown, _, _ = narrowed(self.span, index.info, index.timeline)
        return shown


class Written(NamedTuple):
    size: Size
    sound_warning: str


class _MetInterlacedFrame(Exception):
    """An encoder must know from its start that it will be given fields."""


def encode(encoding: EncodeOptions, frames: Ints, target: str, video: Video) -> Written | OSError | None:
    """None if the source proved damaged, and the error if the target can't be written."""
    resize = encoding.resize
    try:
        try:
            pictures = OutputPictures(resize, video.index, interlaced=False)
            return _encode(encoding, frames, pictures, target, video)
        except _MetInterlacedFrame:
            pictures = OutputPictures(resize, video.index, interlaced=True)
            return _encode(encoding, frames, pictures, target, video)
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


def _encode(
    encoding: EncodeOptions, frames: Ints, pictures: OutputPictures, target: str, video: Video
) -> Written:
    repeats = Counter(frames.tolist())
    rate = encoding.rate(video.index)
    runs = plan(video.index, repeats)
    decoded = pictures_for(PyAVSpec().open(0, None), video, runs, 1, encoding.resize)
    with closing(_Output(target, video.content.heartbeat)) as output, closing(decoded):
        stream = _add_video_stream(output, encoding, rate, pictures)
        soundtrack = None
        if encoding.audio and video.index.info.has_audio:
            soundtrack = Soundtrack(output.container, encoding.audio, video, encoding.seconds(video.index))
        written = 0
        for number, frame in decoded:
            assert isinstance(frame, av.VideoFrame)
            if frame.interlaced_frame and not pictures.interlaced:
                raise _MetInterlacedFrame
            if not written:
                encoder = stream.codec_context
                encoder.color_primaries, encoder.color_trc = pictures.primaries_and_transfer(frame)
            converted = pictures.convert(frame)
            converted.time_base = 1 / rate
            for _ in range(repeats[number]):
                converted.pts = written
                written += 1
                output.mux(stream.encode(converted))
                if soundtrack is not None:
                    output.mux(list(soundtrack.packets_until(written / rate)))
        output.mux(stream.encode(None))
        if soundtrack is not None:
            output.mux(soundtrack.last_packets())
    if soundtrack is None:
        return Written(pictures.size, "")
    return Written(pictures.size, soundtrack.warning)


def _add_video_stream(
    output: _Output, encoding: EncodeOptions, rate: Fraction, pictures: OutputPictures
) -> av.VideoStream:
    options = {"crf": str(encoding.crf), "preset": "fast", "x264-params": _X264_PARAMETERS}
    if encoding.fast_read:
        options["preset"] = "superfast"
        options["x264-params"] += f":{_FAST_READ_PARAMETERS}"
    if pictures.interlaced:
        options["flags"] = "+ildct+ilme"
    stream = output.container.add_stream("libx264", rate, options)
    assert isinstance(stream, av.VideoStream)
    encoder = stream.codec_context
    encoder.height, encoder.width = pictures.size
    encoder.sample_aspect_ratio = pictures.pixel_aspect
    encoder.pix_fmt = "yuv420p"
    encoder.colorspace = _BT601
    encoder.color_range = _LIMITED
    encoder.gop_size = encoding.gop
    encoder.thread_count = 1
    return stream
