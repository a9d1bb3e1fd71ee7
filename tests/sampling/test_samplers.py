"""Each sampler's guarantees, on timelines alone."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sureframe import AtFps, Fractions, Timestamps, Uniform, Views, Window
from sureframe.sampling.listed import Indices
from sureframe.sampling.request import as_sampler
from sureframe.sampling.slots import SamplingContext
from sureframe.sampling.timeline import Timeline

lengths, counts = st.integers(1, 5000), st.integers(1, 300)
rules = st.sampled_from(["linspace", "round", "start", "center", "random"])
rates = st.sampled_from([Fraction(24), Fraction(25), Fraction(30000, 1001), Fraction(60), Fraction(1, 2)])


def steady(length, rate=Fraction(30)):
    return Timeline(np.arange(length), 1 / rate, length / rate)


def pick(sampler, timeline, **options):
    slots = sampler.pick(
        SamplingContext(steady(timeline) if isinstance(timeline, int) else timeline, **options)
    )
    return slots.indices.tolist(), slots.mask.tolist()


@given(lengths, counts, rules, st.sampled_from(["index", "time"]))
def test_uniform_gives_t_slots_in_range_and_in_order(length, count, rule, by):
    indices, mask = pick(Uniform(count, rule, by), length)
    assert len(indices) == len(mask) == count
    assert indices == sorted(indices)
    assert 0 <= indices[0] <= indices[-1] < length


@given(lengths, counts, rules)
def test_uniform_repeats_only_for_lack_of_frames_and_masks_the_repeats(length, count, rule):
    indices, mask = pick(Uniform(count, rule), length)
    assert len(set(indices)) == sum(mask) == min(length, count)


@given(lengths, st.integers(2, 300), st.sampled_from(["linspace", "round"]))
def test_uniform_includes_both_ends_with_even_gaps(length, count, rule):
    indices, _ = pick(Uniform(count, rule), length)
    assert (indices[0], indices[-1]) == (0, length - 1)
    assert np.ptp(np.diff(indices)) <= 1


@given(lengths, counts)
def test_uniform_rules_equal_their_published_formulas(length, count):
    slots = range(count)
    assert pick(Uniform(count), length)[0] == np.linspace(0, length - 1, count, dtype=int).tolist()
    assert pick(Uniform(count, "start"), length)[0] == [i * length // count for i in slots]
    half = Fraction(1, 2)
    assert pick(Uniform(count, "center"), length)[0] == [
        math.floor((i + half) * length / count) for i in slots
    ]
    dali = [math.floor(Fraction(i * (length - 1), max(1, count - 1)) + half) for i in slots]
    assert pick(Uniform(count, "round"), length)[0] == dali


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 99))
def test_random_rule_takes_one_frame_from_each_segment(count, segment, seed):
    indices, _ = pick(Uniform(count, "random", seed=seed), count * segment)
    assert [index // segment for index in indices] == list(range(count))


@pytest.mark.parametrize(
    "make", [lambda seed: Uniform(8, "random", seed=seed), lambda seed: Window(8, seed=seed)]
)
def test_a_seed_fixes_a_random_sampler(make):
    assert pick(make(1), 9000, entropy=5) == pick(make(1), 9000, entropy=6) != pick(make(2), 9000)


def test_uniform_bounds_are_frames_if_ints_and_otherwise_seconds():
    assert pick(Uniform(3, start=10, end=21), 300)[0] == [10, 15, 20]
    assert pick(Uniform(3, start=1.0, end=2.0), 300)[0] == [30, 44, 59]
    assert pick(Uniform(2, by="time", start=1, end=2), 300)[0] == [30, 59]
    with pytest.raises(IndexError, match="past the end"):
        pick(Uniform(2, start=400), 300)


@given(lengths, rates, st.data())
def test_timestamps_give_the_frame_on_screen_even_as_floats(length, rate, data):
    frame = data.draw(st.integers(0, length - 1))
    times = [float(frame / rate), float((frame + Fraction(9, 10)) / rate), float(length / rate)]
    assert pick(Timestamps(times), steady(length, rate)) == ([frame, frame, length - 1], [True, True, False])


@given(lengths)
def test_fractions_span_first_to_last(length):
    assert pick(Fractions([0, 0.5, 1]), length)[0] == [0, (length - 1) // 2, length - 1]


@given(st.integers(1, 400), rates, rates)
def test_at_fps_gives_the_frame_on_screen_at_each_tick(length, rate, fps):
    indices, mask = pick(AtFps(fps), steady(length, rate))
    assert indices == [math.floor(step * rate / fps) for step in range(math.ceil(length / rate * fps))]
    assert all(mask)


@given(lengths, counts)
def test_at_fps_pads_to_max_frames_with_a_true_mask(length, most):
    real = min(most, math.ceil(length / 30))
    indices, mask = pick(AtFps(1, max_frames=most), length)
    assert indices == [30 * min(step, real - 1) for step in range(most)]
    assert mask == [step < real for step in range(most)]
    assert pick(AtFps(1, max_frames=most, pad=False), length)[0] == indices[:real]


@given(lengths, st.integers(1, 64), st.integers(1, 8), st.sampled_from(["random", "center", 0.0, 0.3, 1.0]))
def test_window_keeps_its_stride_and_fits_when_it_can(length, count, stride, at):
    indices, mask = pick(Window(count, stride, at=at), length)
    real = indices[: sum(mask)]
    assert len(real) == min(count, math.ceil(length / stride))
    assert real == list(range(real[0], length, stride))[:count]
    assert set(indices[len(real) :]) <= {real[-1]}


@given(st.integers(20, 5000), st.integers(2, 10))
def test_views_run_evenly_from_the_start_to_the_end(length, views):
    indices, _ = pick(Views(Window(4, 2), views), length)
    starts = [view[0] for view in indices]
    assert (len(starts), starts[0], indices[-1][-1]) == (views, 0, length - 1)
    assert np.ptp(np.diff(starts)) <= 1


@pytest.mark.parametrize(
    ("short", "expected"),
    [
        ("repeat", [0, 0, 1, 1, 2]),
        ("edge", [0, 1, 2, 2, 2]),
        ("loop", [0, 1, 2, 0, 1]),
        ("zeros", [0, 1, 2, -1, -1]),
    ],
)
def test_short_says_what_fills_the_slots(short, expected):
    indices, mask = pick(Uniform(5), 3, short=short)
    assert (indices, sum(mask)) == (expected, 3)


def test_the_callers_mistakes_raise_builtin_errors():
    with pytest.raises(ValueError, match="short='error'"):
        pick(Uniform(5), 3, short="error")
    with pytest.raises(IndexError, match="3 frames"):
        pick(Indices([3]), 3)
    assert pick(Indices([-1, 0]), 3)[0] == [2, 0]


def test_a_time_before_the_video_is_padding():
    assert pick(Timestamps([-1, 0]), 3) == ([0, 0], [False, True])


@pytest.mark.parametrize("make", [as_sampler, Timestamps, Fractions])
def test_a_list_of_frames_without_a_sane_end_is_refused(make):
    for values in (range(10**10), range(10**30), itertools.repeat(0), np.broadcast_to(0, 10**10)):
        with pytest.raises(ValueError, match="at most 5,000,000 frames"):
            make(values)
