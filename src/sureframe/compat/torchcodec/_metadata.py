"""A stream's clock and metadata, as torchcodec states them."""

from __future__ import annotations

from dataclasses import dataclass, fields
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sureframe.media.index.frame_index import FrameIndex
from sureframe.sampling.timeline import Ints


class Clock:
    """Seconds on the container's clock. They are rounded as torchcodec's are, so a boundary picks the same frame."""

    def __init__(self, index: FrameIndex) -> None:
        self.index = index
        timeline = index.timeline
        self._time_base = timeline.time_base
        self._first_tick = index.info.start_time / float(timeline.time_base)
        if abs(self._first_tick - round(self._first_tick)) < 1e-3:
            self._first_tick = round(self._first_tick)
        self._last_tick = float(timeline.duration / timeline.time_base)
        self.begin = float(self._seconds(self._first_tick))
        self.end = float(self._seconds(self._first_tick + self._last_tick))

    def starts(self, frames: Ints) -> NDArray[np.float64]:
        return self._seconds(self.index.timeline.ticks[frames] + self._first_tick)

    def durations(self, frames: Ints) -> NDArray[np.float64]:
        ticks = self.index.timeline.ticks
        following = (frames + 1) % len(ticks)
        return self._seconds(np.where(following > 0, ticks[following], self._last_tick) - ticks[frames])

    def played_at(self, seconds: Any) -> Ints:
        frames: Ints = np.searchsorted(self._all_starts, seconds, side="right") - 1
        return frames

    def count_before(self, seconds: float) -> int:
        """How many frames start before that time."""
        return int(np.searchsorted(self._all_starts, seconds))

    @cached_property
    def _all_starts(self) -> NDArray[np.float64]:
        return self.starts(np.arange(self.index.info.num_frames))

    def _seconds(self, ticks: Any) -> NDArray[np.float64]:
        return np.asarray(ticks, np.float64) * self._time_base.numerator / self._time_base.denominator


@dataclass(repr=False)
class VideoStreamMetadata:
    """The fields of torchcodec's class."""

    codec: str
    stream_index: int
    media_type: str
    width: int
    height: int
    rotation: float | None
    pixel_format: str
    color_transfer_characteristic: str | None
    num_frames: int
    num_frames_from_header: int | None
    num_frames_from_content: int
    average_fps: float
    duration_seconds: float
    begin_stream_seconds: float
    begin_stream_seconds_from_content: float
    end_stream_seconds: float
    end_stream_seconds_from_content: float
    duration_seconds_from_header: float | None
    begin_stream_seconds_from_header: float | None
    average_fps_from_header: float | None
    bit_rate: float
    time_base: Fraction
    pixel_aspect_ratio: Fraction
    color_primaries: str | None
    color_space: str | None

    def __repr__(self) -> str:
        lines = (f"  {one.name}: {getattr(self, one.name)}\n" for one in fields(self))
        return f"VideoStreamMetadata:\n{''.join(lines)}"


def metadata_of(clock: Clock, header: dict[str, Any], *, is_exact: bool) -> VideoStreamMetadata:
    info = clock.index.geometry(square_pixels=False)
    duration = clock.end - clock.begin
    # In its approximate mode torchcodec gives the nominal rate, by which programs turn times into frame numbers.
    fps = info.num_frames / duration if is_exact else info.fps
    rotation = None
    if info.rotation:
        rotation = float((info.rotation + 180) % 360 - 180)
    return VideoStreamMetadata(
        **header,
        codec=info.codec,
        stream_index=info.stream,
        media_type="video",
        width=info.width,
        height=info.height,
        rotation=rotation,
        pixel_format=info.pixel_format,
        color_transfer_characteristic=info.transfer,
        num_frames=info.num_frames,
        num_frames_from_header=info.header_num_frames,
        num_frames_from_content=info.num_frames,
        average_fps=fps,
        duration_seconds=duration,
        begin_stream_seconds=clock.begin,
        begin_stream_seconds_from_content=clock.begin,
        end_stream_seconds=clock.end,
        end_stream_seconds_from_content=clock.end,
    )
