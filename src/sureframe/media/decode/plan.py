"""Pure decisions on an index: which packets to decode, and which frames to show in place of others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from sureframe import arguments
from sureframe.media.bitstream.base import NON_REFERENCE
from sureframe.media.index.frame_index import INTACT, LOST, FrameIndex
from sureframe.sampling.slots import Slots
from sureframe.sampling.timeline import Ints

_THREADED = frozenset({"av1", "h264", "hevc", "vp9"})
_LEAST_THREADED_PIXELS = 200_000
_MOST_THREADS = 8
_PACKETS_PER_THREAD = 8


@dataclass(frozen=True)
class Run:
    """The packets from ordinal ``first`` to ``last``, which decode to give ``frames`` (in increasing order)."""

    first: int
    last: int
    frames: tuple[int, ...]


def plan(index: FrameIndex, frames: Iterable[int]) -> tuple[Run, ...]:
    """The fewest packets that give these frames, as runs in stream order that don't overlap."""
    spans: list[tuple[int, int, list[int]]] = []
    for frame in sorted(set(map(int, frames)) - {-1}):
        first = index.entry_of.item(frame)
        last = index.packet_of.item(frame)
        if last < 0:
            last = len(index.packets) - 1
        members = [frame]
        while spans and first <= spans[-1][1]:
            before = spans.pop()
            before[2].extend(members)
            first = min(first, before[0])
            last = max(last, before[1])
            members = before[2]
        spans.append((first, last, members))
    return tuple(Run(first, last, tuple(members)) for first, last, members in spans)


def cost(index: FrameIndex, run: Run) -> int:
    """Rough decoding work in pixels. A byte to parse costs about as much as a hundred pixels to predict."""
    span = slice(run.first, run.last + 1)
    needed = index.packets.flags[span] & NON_REFERENCE == 0
    pictures = int(needed.sum()) + 2 * len(run.frames)
    return pictures * index.coded_size[0] * index.coded_size[1] + 100 * int(
        index.packets.size[span][needed].sum()
    )


def partition_runs(index: FrameIndex, runs: tuple[Run, ...], cpus: int) -> list[tuple[Run, ...]]:
    """Split runs into at most ``cpus`` groups of about equal cost. Groups and their runs are in stream order."""
    if cpus == 1 or len(runs) == 1:
        return [runs]
    costs = {run.first: cost(index, run) for run in runs}
    # Each thread opens the file again, so its share of the work must be large enough to repay that.
    worthwhile = 5_000_000 + 200 * len(index.packets)
    loads = [0] * max(1, min(cpus, len(runs), sum(costs.values()) // worthwhile))
    groups: list[list[Run]] = [[] for _ in loads]
    for run in sorted(runs, key=lambda run: -costs[run.first]):
        lightest = loads.index(min(loads))
        loads[lightest] += costs[run.first]
        groups[lightest].append(run)
    ordered = [tuple(sorted(group, key=lambda run: run.first)) for group in groups]
    return sorted(ordered, key=lambda group: group[0].first)


def threads_for(index: FrameIndex, groups: list[tuple[Run, ...]], cpus: int) -> list[int]:
    """How many FFmpeg frame threads each group may use. They get the CPUs that parallel groups leave idle."""
    pixels = index.coded_size[0] * index.coded_size[1]
    if cpus == 1 or index.counted or index.info.codec not in _THREADED or pixels < _LEAST_THREADED_PIXELS:
        return [1] * len(groups)
    loads = [sum(cost(index, run) for run in group) for group in groups]
    # A run's first frame can't be decoded in parallel with any other, so short runs get fewer threads.
    lengths = [sum(run.last + 1 - run.first for run in group) // len(group) for group in groups]
    return [
        max(1, min(_MOST_THREADS, int(cpus * load / sum(loads) + 0.6), length // _PACKETS_PER_THREAD))
        for load, length in zip(loads, lengths, strict=True)
    ]


def snap_to_cheapest(index: FrameIndex, slots: Slots, tolerance: float) -> Slots:
    """Move each frame by up to ``tolerance`` seconds to the cheapest intact one, keeping them distinct and in order."""
    if not tolerance or slots.is_pinned:
        return slots
    asked = np.unique(slots.indices[slots.indices >= 0])
    if not len(asked):
        return slots
    ticks = index.timeline.ticks
    max_shift = min(int(ticks[-1]), int(arguments.exact(tolerance) / index.timeline.time_base))
    lows = np.searchsorted(ticks, ticks[asked] - max_shift)
    highs = np.searchsorted(ticks, ticks[asked] + max_shift, side="right") - 1
    if slots.bounds is not None:
        lows = np.maximum(lows, slots.bounds.start)
        highs = np.minimum(highs, slots.bounds.stop - 1)
    # Each frame leaves room for those after it.
    rank = np.arange(len(asked))
    highs = np.minimum.accumulate((highs - rank)[::-1])[::-1] + rank
    if index.info.damaged_frames:  # Each frame must be able to stay where it is.
        highs[:-1] = np.minimum(highs[:-1], asked[1:] - 1)
    chosen = asked.copy()
    previous = -1
    decoded = -1
    for slot, frame in enumerate(asked.tolist()):
        options = np.arange(max(lows[slot], previous + 1), highs[slot] + 1)
        if index.info.damaged_frames:
            options = options[(index.state[options] == INTACT) | (options == frame)]
        extra = np.maximum(0, index.packet_of[options] - np.maximum(index.entry_of[options] - 1, decoded))
        chosen[slot] = previous = int(options[np.lexsort((np.abs(options - frame), extra))[0]])
        decoded = max(decoded, int(index.packet_of[previous]))
    indices = np.where(slots.indices < 0, -1, chosen[np.searchsorted(asked, slots.indices)])
    return replace(slots, indices=indices)


def replace_lost(index: FrameIndex, slots: Slots) -> Slots:
    """Mask damaged frames, and put the nearest good frame in the place of one that gives no picture."""
    if not index.info.damaged_frames:
        return slots
    state = np.where(slots.indices < 0, INTACT, index.state[slots.indices])
    bounds = slots.bounds or range(len(index.state))
    within = index.state[bounds.start : bounds.stop]
    usable = bounds.start + np.flatnonzero(within == INTACT)
    if not len(usable):
        usable = bounds.start + np.flatnonzero(within != LOST)
    if not len(usable):
        usable = np.flatnonzero(index.state != LOST)
    indices = np.where(state == LOST, nearest(usable, slots.indices), slots.indices)
    return replace(slots, indices=indices, mask=slots.mask & (state == INTACT))


def nearest(usable: Ints, frames: Ints) -> Ints:
    """For each frame, the closest of the sorted ``usable`` ones. A tie goes to the earlier."""
    after = np.searchsorted(usable, frames)
    earlier = usable[np.maximum(after - 1, 0)]
    later = usable[np.minimum(after, len(usable) - 1)]
    return np.where(np.abs(frames - earlier) <= np.abs(later - frames), earlier, later)
