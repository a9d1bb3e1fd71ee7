"""torchcodec's samplers. Each returns a ``FrameBatch`` of clips by frames, and draws from torch's generator."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from sureframe import arguments
from sureframe.compat.torchcodec._frame import FrameBatch
from sureframe.compat.torchcodec.decoders import VideoDecoder


def clips_at_random_indices(decoder: VideoDecoder, *, num_clips: int = 1, **options: Any) -> FrameBatch:
    """Clips that start at random frames. The options are those of ``_clips_by_number``."""
    count = arguments.integer("num_clips", num_clips, 1)
    return _clips_by_number(decoder, lambda start, end: torch.randint(start, end, (count,)), **options)


def clips_at_regular_indices(decoder: VideoDecoder, *, num_clips: int = 1, **options: Any) -> FrameBatch:
    """Clips that start at evenly spaced frames. The options are those of ``_clips_by_number``."""
    count = arguments.integer("num_clips", num_clips, 1)
    return _clips_by_number(
        decoder, lambda start, end: torch.linspace(start, end - 1, count, dtype=torch.int32), **options
    )


def clips_at_random_timestamps(decoder: VideoDecoder, *, num_clips: int = 1, **options: Any) -> FrameBatch:
    """Clips that start at random times. The options are those of ``_clips_by_time``."""
    count = arguments.integer("num_clips", num_clips, 1)
    return _clips_by_time(
        decoder, lambda start, end: start + (end - start) * torch.rand(count, dtype=torch.float64), **options
    )


def clips_at_regular_timestamps(
    decoder: VideoDecoder, *, seconds_between_clip_starts: float, **options: Any
) -> FrameBatch:
    """Clips that start at evenly spaced times. The options are those of ``_clips_by_time``."""
    gap = arguments.number("seconds_between_clip_starts", seconds_between_clip_starts, above_zero=True)

    def starts_in(start: float, end: float) -> torch.Tensor:
        starts = torch.arange(start, end, gap, dtype=torch.float64)
        return starts[starts < end]  # Rounding can put the last one at the end.

    return _clips_by_time(decoder, starts_in, **options)


def _clips_by_number(
    decoder: VideoDecoder,
    starts_in: Callable[[int, int], torch.Tensor],
    *,
    num_frames_per_clip: int = 1,
    num_indices_between_frames: int = 1,
    sampling_range_start: int = 0,
    sampling_range_end: int | None = None,
    policy: str = "repeat_last",
) -> FrameBatch:
    length = arguments.integer("num_frames_per_clip", num_frames_per_clip, 1)
    step = arguments.integer("num_indices_between_frames", num_indices_between_frames, 1)
    count = len(decoder)
    if sampling_range_end is None:
        sampling_range_end = max(1, count - step * (length - 1))
    start, end, _ = slice(sampling_range_start, sampling_range_end).indices(count)
    _require_range(start, end)
    clips = (range(first, count, step)[:length] for first in starts_in(start, end).tolist())
    return _read(decoder.get_frames_at, clips, length, policy)


def _clips_by_time(
    decoder: VideoDecoder,
    starts_in: Callable[[float, float], torch.Tensor],
    *,
    num_frames_per_clip: int = 1,
    seconds_between_frames: float | None = None,
    sampling_range_start: float | None = None,
    sampling_range_end: float | None = None,
    policy: str = "repeat_last",
) -> FrameBatch:
    length = arguments.integer("num_frames_per_clip", num_frames_per_clip, 1)
    metadata = decoder.metadata
    begins = metadata.begin_stream_seconds
    ends = metadata.end_stream_seconds
    if seconds_between_frames is None:
        seconds_between_frames = 1 / metadata.average_fps
    step = arguments.number("seconds_between_frames", seconds_between_frames, above_zero=True)
    start = begins if sampling_range_start is None else sampling_range_start
    if start < begins:
        raise ValueError(f"sampling_range_start ({start}) must be at least {begins}")
    if sampling_range_end is None:
        sampling_range_end = ends - (length - 1) * step
    end = min(sampling_range_end, ends)
    _require_range(start, end)

    def times_from(first: float) -> list[float]:
        times = (first + slot * step for slot in range(length))
        return [time for time in times if time < ends]

    return _read(
        decoder.get_frames_played_at, map(times_from, starts_in(start, end).tolist()), length, policy
    )


def _require_range(start: float, end: float) -> None:
    if start >= end:
        raise ValueError(f"sampling_range_start ({start}) must be smaller than sampling_range_end ({end})")


def _read(
    read: Callable[[list[float]], FrameBatch], clips: Iterable[Sequence[float]], length: int, policy: str
) -> FrameBatch:
    """``policy`` says what fills a clip that the video's end has cut short."""
    arguments.one_of("policy", policy, ("repeat_last", "wrap", "error"))
    wanted: list[float] = []
    for clip in clips:
        if policy == "error" and len(clip) < length:
            raise ValueError(
                "a clip goes beyond the number of frames in the video, and the policy is 'error'"
            )
        filling = itertools.cycle(clip if policy == "wrap" else clip[-1:])
        wanted += itertools.islice(itertools.chain(clip, filling), length)
    frames = read(wanted)
    shape = len(wanted) // length, length
    return FrameBatch(
        frames.data.view(*shape, *frames.data.shape[1:]),
        frames.pts_seconds.view(shape),
        frames.duration_seconds.view(shape),
    )
