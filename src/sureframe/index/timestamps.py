"""Turns the timestamps that frames carry, however broken, into a timeline."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from sureframe.container.packets import DEEPEST_REORDER, UNSET, rises
from sureframe.sampling.timeline import Ints, Timeline

_LONGEST_GAP = 10
"""Seconds. In a broadcast stream a longer gap is a splice, as players take it."""
_FINE = 1000


def has_splice(stamps: Ints, time_base: Fraction) -> bool:
    return len(stamps) > 1 and int(np.diff(stamps).max()) * time_base > _LONGEST_GAP


def timeline(stamps: Ints, time_base: Fraction, last: int, rate: Fraction, *, spliced: bool) -> Timeline:
    """``stamps`` are in display order, and ``last`` is the final frame's stated length, or 0.

    ``rate`` spaces frames where stamps say nothing. ``spliced`` containers may jump to another clock.
    """
    known = stamps != UNSET
    if known.all() and rises(stamps) and not (spliced and has_splice(stamps, time_base)):
        ticks = stamps - stamps[0]
        length = last * time_base if last > 0 else _typical(np.diff(ticks), time_base, rate)
        return Timeline(ticks, time_base, int(ticks[-1]) * time_base + length)
    if known.sum() < 2:
        return steady(len(stamps), rate)
    at, values = np.flatnonzero(known), (stamps[known] - stamps[known][0]).astype(np.float64)
    ordered = np.argsort(values, kind="stable")
    is_shuffle = np.abs(ordered - np.arange(len(values))).max() <= DEEPEST_REORDER
    if is_shuffle and 10 * len(np.unique(values)) >= 9 * len(values):
        values = values[ordered]  # Stamps in decode order, as AVI gives B-frames.
    # A stamp that repeats the one before it says nothing.
    fresh = np.diff(values, prepend=-np.inf) != 0
    at, values = at[fresh], values[fresh]
    steps = np.diff(values) / np.diff(at)
    usable = (steps > 0) & (steps < (float(_LONGEST_GAP / time_base) if spliced else 2.0**40))
    if not usable.any():
        return steady(len(stamps), rate)
    usual = float(np.median(steps[usable]))
    gaps = np.full(len(stamps) - 1, usual)
    gaps[at[0] : at[-1]] = np.repeat(np.where(usable, steps, usual), np.diff(at))
    times = np.concatenate(([0.0], np.cumsum(gaps)))
    for pace in (rate, (1 / (Fraction(usual) * time_base)).limit_denominator(1001)):
        if pace and np.abs(times * float(time_base * pace) - np.arange(len(times))).max() <= 2:
            return steady(len(stamps), pace)
    ticks = np.concatenate(([0], np.cumsum(np.maximum(1, np.round(gaps * _FINE)).astype(np.int64))))
    return Timeline(
        ticks, time_base / _FINE, int(ticks[-1]) * time_base / _FINE + Fraction(usual) * time_base
    )


def steady(count: int, rate: Fraction) -> Timeline:
    return Timeline(np.arange(count, dtype=np.int64), 1 / rate, count / rate)


def _typical(gaps: Ints, time_base: Fraction, rate: Fraction) -> Fraction:
    return int(np.median(gaps)) * time_base if len(gaps) else 1 / rate


def constant_rate(line: Timeline, claimed: Iterable[Fraction | None]) -> Fraction | None:
    """The one rate that explains every timestamp, allowing for a container's rounding; else None."""
    count = len(line)
    if count == 1:
        return 1 / line.duration
    times = line.seconds(np.arange(count))
    measured = (count - 1) / line.time_of(count - 1)
    allowed = min(0.25 / float(measured), 1.01 * max(float(line.time_base), 0.001))
    whole = round(measured)
    for rate in (
        measured if (np.diff(line.ticks) == line.ticks[1]).all() else None,
        *claimed,
        whole,
        measured,
    ):
        if rate and np.abs(times - np.arange(count) / float(rate)).max() <= allowed:
            return Fraction(rate)
    return None
