"""The forms in which callers ask for frames."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sureframe import arguments
from sureframe.info import VideoInfo
from sureframe.sampling.following import frames_between
from sureframe.sampling.functions import UserFunction
from sureframe.sampling.listed import Indices
from sureframe.sampling.slots import Sampler, SamplingContext, Slots, Span
from sureframe.sampling.timeline import Timeline
from sureframe.sampling.uniform import Uniform
from sureframe.sampling.views import Draws, Views, stacked, view_seeds
from sureframe.sampling.window import Window

Choice: TypeAlias = int | Sequence[int] | Sampler
Request: TypeAlias = Choice | Callable[..., Choice]

_FUNCTION_STREAM = 0x7069636B
"""Keeps a sampler function's random numbers apart from those of the sampler that it returns."""


class Segment(NamedTuple):
    """The span, in seconds, to which a video is narrowed before the sampler sees it."""

    start: float
    end: float | None
    includes_end: bool = False
    """Also take the first frame at or after ``end``, as DALI's file lists do."""


@dataclass(frozen=True)
class SampleRequest:
    """One request, with all that its result may depend on besides the video."""

    sampler: Sampler | UserFunction
    salt: tuple[int, ...] = ()
    entropy: int | None = None
    """The seed of a sampler that has none. None asks for a fresh one."""
    segment: Segment | None = None
    row: Mapping[str, Any] | None = None
    """In a dataset, the columns for a sampler or size function."""
    is_prefetched: bool = False
    """A loader decodes it in the background, while the user's thread runs the user's code."""


def as_sampler(choice: Any) -> Sampler:
    if isinstance(choice, Sampler):
        return choice
    if isinstance(choice, list):
        return Indices(choice)
    plain = choice.tolist() if getattr(choice, "ndim", None) == 0 else choice
    if arguments.is_integer(plain):
        return Uniform(plain)
    if isinstance(plain, Iterable) and not isinstance(plain, str | bytes):
        return Indices(plain)  # type: ignore[arg-type]
    raise ValueError(
        f"{choice!r} is not a way to choose frames: give a count, a list of frame indices, a sampler, "
        "or a function from VideoInfo to one of those"
    )


def checked(request: Request) -> Sampler | UserFunction:
    """Refuse a bad request before any file is touched."""
    return UserFunction(request) if callable(request) else as_sampler(request)


def independent_views(request: Sampler | UserFunction, count: int) -> Sampler | UserFunction:
    """A request for that many independent draws of this one, from one decode."""
    if isinstance(request, Sampler):
        return Views(request, count, independent=True)
    return _FunctionViews(request, count)


class _FunctionViews(UserFunction):
    """Calls a sampler function once for each view."""

    def __init__(self, function: UserFunction, count: int) -> None:
        vars(self).update(vars(function))
        self._count = count

    def __call__(self, info: VideoInfo, row: Mapping[str, Any] | None, seeds: Sequence[int]) -> Draws:
        call = super().__call__
        return Draws(tuple(as_sampler(call(info, row, view_seeds(seeds, n))) for n in range(self._count)))


def shape_of(request: Sampler | UserFunction) -> tuple[int, ...] | None:
    return request.shape if isinstance(request, Sampler) else None


def narrowed(
    segment: Segment | None, info: VideoInfo, timeline: Timeline
) -> tuple[range, Timeline, VideoInfo]:
    """The frames of the segment, and the video as a sampler sees it."""
    if segment is None:
        return range(len(timeline)), timeline, info
    frames = frames_between(segment.start, segment.end, timeline)
    if segment.includes_end:
        frames = range(frames.start, min(len(timeline), frames.stop + 1))
    section = timeline.section(frames)
    return frames, section, replace(info, num_frames=len(frames), duration=float(section.duration))


def call_sampler(
    function: UserFunction,
    info: VideoInfo,
    row: Mapping[str, Any] | None,
    entropy: int,
    salt: tuple[int, ...],
) -> Sampler:
    return as_sampler(function(info, row, (_FUNCTION_STREAM, entropy, *salt)))


def choose(sampler: Sampler, segment: Segment | None, info: VideoInfo, context: SamplingContext) -> Slots:
    """Run the sampler, with the seeds in ``context``. Indices are those of the whole video, even for a segment."""
    context.allow(math.prod(sampler.shape or ()))
    if sampler.draws:
        return stacked(choose_each(sampler, segment, info, context))
    whole = context.timeline
    frames, timeline, _ = narrowed(segment, info, whole)
    if segment is None:
        slots = sampler.pick(context)
        return replace(slots, span=sampler.span(whole))
    slots = sampler.pick(replace(context, timeline=timeline))
    indices = np.where(slots.indices < 0, -1, slots.indices + frames.start)
    span = sampler.span(timeline)
    # A window may lie anywhere in its segment, so the whole segment's sound would be out of step with its frames.
    if not _is_window(sampler):
        span = _within(segment, span, whole, frames)
    return Slots(indices, slots.mask, span, frames)


def choose_each(
    sampler: Sampler, segment: Segment | None, info: VideoInfo, context: SamplingContext
) -> list[Slots]:
    """The slots of each independent view."""
    context.allow(math.prod(sampler.shape or ()))
    draws = sampler.draws
    share = context.most_slots // len(draws)
    return [
        choose(draw, segment, info, replace(context, salt=view_seeds(context.salt, view), most_slots=share))
        for view, draw in enumerate(draws)
    ]


def _is_window(sampler: Sampler) -> bool:
    if isinstance(sampler, Views):
        return _is_window(sampler.sampler)
    return isinstance(sampler, Window)


def _within(segment: Segment, span: Span | None, timeline: Timeline, frames: range) -> Span:
    """The segment's span in the video, narrowed to the sampler's, which counts from the first of ``frames``."""
    start = arguments.exact(segment.start)
    end = timeline.end_of(frames[-1])
    if segment.end is not None and not segment.includes_end:
        end = min(arguments.exact(segment.end), timeline.duration)
    if span is None:
        return start, end
    zero = timeline.time_of(frames[0])
    return max(start, zero + span[0]), max(start, min(end, zero + span[1]))


def per_source(request: Any, count: int) -> list[Sampler | UserFunction]:
    """One request for each of ``count`` sources. A flat list of ints is one request: frame indices."""
    is_one_list = getattr(request, "ndim", None) == 1 and request.dtype != object
    plain = request.tolist() if hasattr(request, "tolist") and not is_one_list else request
    if not isinstance(plain, list | tuple) or not any(
        isinstance(item, Sampler | list | tuple | range) or callable(item) or getattr(item, "ndim", 0)
        for item in plain
    ):
        return [checked(request)] * max(1, count)
    if len(plain) != count:
        raise ValueError(
            f"{len(plain)} requests for {count} sources are not allowed: give one, or one for each"
        )
    return [checked(item) for item in plain]
