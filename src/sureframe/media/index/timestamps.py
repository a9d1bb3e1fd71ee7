"""Turns the timestamps that frames carry, however broken, into a timeline."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from sureframe.media.container.packets import DEEPEST_REORDER, UNSET, rises
from sureframe.media.index.differences import CHUNK
from sureframe.sampling.timeline import Ints, Timeline

_LONGEST_GAP = 10
"""In seconds. Players take a longer gap in a broadcast stream for a splice (a discontinuity)."""
_SUBTICKS = 1000
"""Interpolated timestamps use a time base that is this many times finer."""


def has_splice(pts: Ints, time_base: Fraction) -> bool:
    return len(pts) > 1 and int(np.diff(pts).max()) * time_base > _LONGEST_GAP


def build_timeline(pts: Ints, time_base: Fraction, last: int, rate: Fraction, *, spliced: bool) -> Timeline:
    """Build a timeline from timestamps in display order.

    ``last`` is the final frame's stated duration, or 0. ``rate`` spaces the frames that have no usable
    timestamp. ``spliced`` says that the container may have timestamp discontinuities.
    """
    known = pts != UNSET
    if known.all() and rises(pts) and not (spliced and has_splice(pts, time_base)):
        ticks = pts - pts[0]
        if last > 0:
            length = last * time_base
        else:
            length = _median_duration(np.diff(ticks), time_base, rate)
        return Timeline(ticks, time_base, int(ticks[-1]) * time_base + length)
    if known.sum() < 2:
        return _evenly_spaced(len(pts), rate)
    at = np.flatnonzero(known)
    values = (pts[known] - pts[known][0]).astype(np.float64)
    ordered = np.argsort(values, kind="stable")
    is_shuffle = np.abs(ordered - np.arange(len(values))).max() <= DEEPEST_REORDER
    if is_shuffle and 10 * len(np.unique(values)) >= 9 * len(values):
        values = values[ordered]  # The timestamps are in decode order, as AVI gives them with B-frames.
    # A timestamp that repeats the previous one is ignored.
    changed = np.diff(values, prepend=-np.inf) != 0
    at = at[changed]
    values = values[changed]
    steps = np.diff(values) / np.diff(at)
    longest_step = 2.0**40
    if spliced:
        longest_step = float(_LONGEST_GAP / time_base)
    usable = (steps > 0) & (steps < longest_step)
    if not usable.any():
        return _evenly_spaced(len(pts), rate)
    usual = float(np.median(steps[usable]))
    gaps = np.full(len(pts) - 1, usual)
    gaps[at[0] : at[-1]] = np.repeat(np.where(usable, steps, usual), np.diff(at))
    times = np.concatenate(([0.0], np.cumsum(gaps)))
    for candidate in (rate, (1 / (Fraction(usual) * time_base)).limit_denominator(1001)):
        if candidate and np.abs(times * float(time_base * candidate) - np.arange(len(times))).max() <= 2:
            return _evenly_spaced(len(pts), candidate)
    ticks = np.concatenate(([0], np.cumsum(np.maximum(1, np.round(gaps * _SUBTICKS)).astype(np.int64))))
    return Timeline(
        ticks, time_base / _SUBTICKS, int(ticks[-1]) * time_base / _SUBTICKS + Fraction(usual) * time_base
    )


def _evenly_spaced(count: int, rate: Fraction) -> Timeline:
    return Timeline(np.arange(count, dtype=np.int64), 1 / rate, count / rate)


def _median_duration(gaps: Ints, time_base: Fraction, rate: Fraction) -> Fraction:
    if len(gaps):
        return int(np.median(gaps, overwrite_input=True)) * time_base
    return 1 / rate


def constant_rate(timeline: Timeline, claimed: Iterable[Fraction | None]) -> Fraction | None:
    """The one rate that explains every timestamp, allowing for a container's rounding; else None."""
    count = len(timeline)
    if count == 1:
        return 1 / timeline.duration
    measured = (count - 1) / timeline.time_of(count - 1)
    allowed = min(0.25 / float(measured), 1.01 * max(float(timeline.time_base), 0.001))
    whole = round(measured)
    exact = None
    if (np.diff(timeline.ticks) == timeline.ticks[1]).all():
        exact = measured
    for rate in (exact, *claimed, whole, measured):
        if rate and _keeps_rate(timeline, float(rate), allowed):
            return Fraction(rate)
    return None


def _keeps_rate(timeline: Timeline, rate: float, allowed: float) -> bool:
    chunks = (np.arange(at, min(at + CHUNK, len(timeline))) for at in range(0, len(timeline), CHUNK))
    return all(np.abs(timeline.seconds(frames) - frames / rate).max() <= allowed for frames in chunks)
