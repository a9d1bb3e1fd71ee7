"""Where sliding windows lie, against a list of every place."""

import itertools
import random
from fractions import Fraction

import numpy as np

from sureframe.sampling.sliding import Places, Sliding
from sureframe.sampling.timeline import Timeline


def plain_windows(times, duration, sliding):
    """Each window's frames, without any padding."""
    start = sliding.start or 0
    end = min(duration, sliding.end or duration)
    if sliding.fps is None:
        spans = enumerate(itertools.pairwise([*times, duration]))
        frames = [frame for frame, (first, last) in spans if last > start and first < end]
    else:
        moments = (start + step / sliding.fps for step in itertools.count())
        shown = itertools.takewhile(lambda moment: moment < end, moments)
        frames = [sum(time <= moment for time in times) - 1 for moment in shown]
    windows = []
    seen = 0
    for first in range(0, len(frames), sliding.step):
        window = frames[first : first + sliding.length]
        is_kept_tail = sliding.tail == "pad" and seen < len(frames)
        if len(window) == sliding.length or is_kept_tail or not windows:
            windows.append(window)
            seen = first + len(window)
    return windows


def test_windows_hold_the_frames_on_screen():
    rng = random.Random(0)
    for _ in range(500):
        ticks = np.cumsum([0, *(rng.choice([1, 1, 2, 9]) for _ in range(rng.randrange(30)))])
        ticks = np.append(ticks, ticks[-1] + 1)  # A gap of one tick shows that the times are not rounded.
        tick = Fraction(1, 10)
        timeline = Timeline(ticks, tick, int(ticks[-1] + 1) * tick)
        start = rng.choice([None, timeline.duration * Fraction(rng.randrange(20), 20)])
        sliding = Sliding(
            length=rng.randint(1, 8),
            step=rng.randint(1, 10),
            fps=rng.choice([None, Fraction(rng.randint(1, 60), 3)]),
            start=start,
            end=rng.choice([None, (start or 0) + Fraction(rng.randint(1, 60), 7)]),
            tail=rng.choice(["drop", "pad"]),
        )
        expected = plain_windows([int(one) * tick for one in ticks], timeline.duration, sliding)

        places = Places(sliding, timeline)
        each = (places.of_windows(range(number, number + 1)) for number in range(places.windows))
        assert [places.frames_at(one[one < places.count]).tolist() for one in each] == expected, sliding
        assert places.frames_shown().tolist() == sorted(set(itertools.chain(*expected))), sliding


def test_a_huge_rate_or_step_takes_no_memory():
    timeline = Timeline(np.arange(50), Fraction(1, 25), Fraction(2))
    assert Places(Sliding(2, 10**11, fps=1e11), timeline).frames_shown().tolist() == [0, 25]
    assert Places(Sliding(2, 10**30, fps=1e300), timeline).frames_shown().tolist() == [0]
