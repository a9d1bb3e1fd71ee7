"""Reads and batches rows that have several videos, such as a robot's cameras.

The sampler draws in the first video, and the others then show the same moments. To the rest of the code, such a row
is still one read with one outcome.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np

from sureframe.api.batch_buffer import BatchBuffer, Outcome
from sureframe.api.results import Batch
from sureframe.errors import SureframeError
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine, Read
from sureframe.reading.sample import Sample
from sureframe.routing.grouping import Group
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.following import Following
from sureframe.sampling.request import SampleRequest, Segment
from sureframe.sampling.slots import Sampler
from sureframe.sampling.views import Draws, Views
from sureframe.storage.sources import SourceLike
from sureframe.worker.protocol.frame_buffer import FrameBuffer

_WHOLE = Segment(0.0, None)
_BY_VIDEO = ("frames", "indices", "timestamps", "mask", "boxes", "flipped")
"""The fields of a batch that become dicts."""


class Video(NamedTuple):
    source: SourceLike
    segment: Segment | None


@dataclass(frozen=True)
class Videos:
    """The source of a row with several videos."""

    by_name: Mapping[str, Video]


@dataclass(eq=False)
class Samples(Sample):
    """The outcome of such a row. Its own fields are the first video's."""

    videos: dict[str, Sample] = field(default_factory=dict)

    @classmethod
    def of(cls, videos: dict[str, Sample]) -> Samples:
        return cls(**vars(next(iter(videos.values()))), videos=videos)

    def view(self, number: int) -> Samples:
        return Samples.of({name: sample.view(number) for name, sample in self.videos.items()})


@dataclass(frozen=True)
class BatchBuffers:
    """The pixels of a batch, for each of the videos."""

    by_name: Mapping[str, BatchBuffer]

    def row(self, number: int) -> FrameBuffer:
        return cast(FrameBuffer, {name: buffer.row(number) for name, buffer in self.by_name.items()})


def read_rows(
    engine: Engine, reads: Sequence[Read], options: CallOptions, *, batch_rows: int | None = None
) -> Stages[list[Sample | SureframeError]]:
    """As ``engine.read``. A row with several videos fails with the error of the first one that does."""
    outcomes = yield from engine.read(list(map(_leading, reads)), options, batch_rows=batch_rows)
    followers: dict[tuple[str, int], Read] = {}
    for place, (read, outcome) in enumerate(zip(reads, outcomes, strict=True)):
        if not isinstance(read.source, Videos) or not isinstance(outcome, Sample):
            continue
        first, *others = read.source.by_name
        outcomes[place] = Samples.of({first: outcome})
        for name in others:
            followers[name, place] = _following(read, name, outcome)
    if not followers:
        return outcomes

    # A camera's reads follow one another, since they tend to use one decoder.
    order = sorted(followers)
    found = yield from engine.read([followers[key] for key in order], options, batch_rows=batch_rows)
    by_key = dict(zip(order, found, strict=True))
    for name, place in followers:
        outcome = by_key[name, place]
        row = outcomes[place]
        if not isinstance(row, Samples):
            continue
        if isinstance(outcome, Sample):
            row.videos[name] = outcome
        else:
            outcomes[place] = outcome
    return outcomes


def groups(
    engine: Engine, reads: list[Read], options: CallOptions, seconds: float, at_once: int = 0
) -> list[Group]:
    """As ``engine.groups``. A row goes to the worker that has its first video open, and so most likely the others."""
    if not any(isinstance(read.source, Videos) for read in reads):
        return engine.groups(reads, options, seconds, at_once)
    return engine.groups(list(map(_leading, reads)), options, seconds, at_once)


def samples_in(sample: Sample) -> list[Sample]:
    if isinstance(sample, Samples):
        return list(sample.videos.values())
    return [sample]


def outcome_of(name: str, outcome: Outcome) -> Outcome:
    """One video's part of a row's outcome."""
    if isinstance(outcome, Samples):
        return outcome.videos[name]
    return outcome


def joined_batch(batches: Mapping[str, Batch]) -> Batch:
    """One batch from a batch for each video. What belongs to the row is the first's."""
    by_video = {key: {name: getattr(batch, key) for name, batch in batches.items()} for key in _BY_VIDEO}
    return replace(next(iter(batches.values())), **cast(Any, by_video))


def _leading(read: Read) -> Read:
    if not isinstance(read.source, Videos):
        if isinstance(read.buffer, dict):  # The row failed while it was listed.
            return read._replace(buffer=next(iter(read.buffer.values())))
        return read
    name, video = next(iter(read.source.by_name.items()))
    return Read(video.source, read.request, _buffer_of(name, read))


def _following(read: Read, name: str, leader: Sample) -> Read:
    video = cast(Videos, read.source).by_name[name]
    request = read.request
    segment = video.segment or _WHOLE
    shift = segment.start - (request.segment or _WHOLE).start
    times = np.where(leader.indices < 0, np.nan, leader.timestamps + shift)

    def following(*view: int) -> Following:
        return Following(times[view], leader.mask[view], segment.start, segment.end, leader.info.num_frames)

    sampler: Sampler = following()
    if leader.views:
        sampler = Draws(tuple(map(following, range(len(leader.views)))))
    request = replace(request, sampler=sampler, segment=None, entropy=_crop_seed(request))
    return Read(video.source, request, _buffer_of(name, read))


def _crop_seed(request: SampleRequest) -> int | None:
    """What the leading video's random crop is drawn from."""
    sampler = request.sampler
    while isinstance(sampler, Views):
        sampler = sampler.sampler
    seed: int | None = getattr(sampler, "seed", None)
    return request.entropy if seed is None else seed


def _buffer_of(name: str, read: Read) -> FrameBuffer:
    if isinstance(read.buffer, dict):
        return cast(FrameBuffer, read.buffer[name])
    return read.buffer
