"""The routing function and the cost model, on their own and in a simulated job."""

import heapq
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sureframe.routing.choice import CLEARLY_SOONER, Candidate, route
from sureframe.routing.costs import CostModel, Workload
from sureframe.runtime.load import Load

seconds = st.floats(0.001, 10)


@st.composite
def loads(draw):
    capacity = draw(st.integers(1, 8))
    running = draw(st.lists(seconds, max_size=capacity))
    waiting = draw(st.integers(0, 50)) if len(running) == capacity else 0
    return Load(capacity, tuple(running), waiting, draw(seconds))


devices = st.builds(Candidate, seconds, loads(), st.just(False), st.booleans())
cpus = st.builds(Candidate, seconds, loads(), st.just(True))
lists = st.lists(devices | cpus, min_size=1, max_size=4)


@given(loads())
def test_the_wait_is_that_of_a_simulated_queue_of_samples_that_take_longest(load):
    each = max([load.seconds_each, *load.running])
    free_at = sorted([*load.running, *[0.0] * (load.capacity - len(load.running))])
    for _ in range(load.waiting):
        heapq.heapreplace(free_at, free_at[0] + each)
    assert Load(load.capacity, load.running, load.waiting, each).wait == pytest.approx(free_at[0])


@given(lists)
def test_a_backend_is_passed_over_only_if_a_later_one_finishes_clearly_sooner(candidates):
    for position in range(route(candidates)):
        later = min(candidate.finish for candidate in candidates[position + 1 :])
        assert candidates[position].finish > CLEARLY_SOONER * later


@given(devices, cpus)
def test_a_device_is_chosen_only_if_that_hardly_delays_the_sample_or_its_batch(device, cpu):
    backlog = (
        sum(cpu.load.running) + cpu.load.waiting * cpu.load.seconds_each + cpu.seconds
    ) / cpu.load.capacity
    if route([device, cpu]) == 0:
        assert device.finish <= max(CLEARLY_SOONER * cpu.seconds, backlog)


@given(devices, cpus, st.floats(0.01, 1))
def test_a_device_that_gets_faster_keeps_its_sample(device, cpu, factor):
    faster = Candidate(device.seconds * factor, device.load, False, device.is_guess)
    assert route([faster, cpu]) <= route([device, cpu])


@given(devices, cpus)
def test_a_stale_backend_is_timed_again_as_soon_as_it_has_room(device, cpu):
    stale = Candidate(device.seconds, device.load, False, device.is_guess, is_stale=True)
    assert route([stale, cpu]) == (route([device, cpu]) if device.wait else 0)


def test_a_device_of_unknown_speed_gets_one_sample_at_a_time():
    cpu = Candidate(1.0, Load(2), on_cpu=True)
    assert route([Candidate(0.0, Load(4), False, is_guess=True), cpu]) == 0
    assert route([Candidate(0.0, Load(4, (0.5,)), False, is_guess=True, is_in_use=True), cpu]) == 1
    assert route([Candidate(0.0, Load(4, (0.5,)), False, is_guess=True), cpu]) == 0, (
        "another backend's sample"
    )


def makespan(samples, workers, sessions, device_seconds):
    """A batch whose samples take 1 s on the CPU. Each is routed when a CPU worker comes free."""
    cpu_free, device_free, queued = [0.0] * workers, [0.0] * sessions, []
    for left in range(samples - 1, -1, -1):
        now = heapq.heappop(cpu_free)
        running = tuple(end - now for start, end in queued if start <= now < end)
        on_device = Load(sessions, running, sum(start > now for start, _ in queued), device_seconds)
        on_cpu = Load(workers, tuple(end - now for end in cpu_free if end > now), left, 1.0)
        if route([Candidate(device_seconds, on_device, False), Candidate(1.0, on_cpu, True)]):
            heapq.heappush(cpu_free, now + 1)
        else:
            start = max(now, device_free[0])
            heapq.heapreplace(device_free, start + device_seconds)
            queued.append((start, start + device_seconds))
            heapq.heappush(cpu_free, now)
    return max(*cpu_free, *device_free)


@given(st.integers(1, 200), st.integers(1, 16), st.integers(1, 14), st.floats(0.01, 100))
def test_no_device_makes_a_batch_much_slower_than_the_cpu_alone(samples, workers, sessions, device_seconds):
    alone = math.ceil(samples / workers)
    assert makespan(samples, workers, sessions, device_seconds) <= CLEARLY_SOONER * alone + 1e-9


@given(st.integers(1, 16), st.integers(1, 14), st.floats(0.25, 4))
def test_a_long_batch_gets_nearly_the_sum_of_both_speeds(workers, sessions, device_seconds):
    rate = workers + sessions / device_seconds
    assert makespan(round(30 * rate), workers, sessions, device_seconds) <= 30 / 0.85


@given(st.floats(0, 1), st.floats(1e-10, 1e-7), st.integers(10**5, 10**9), st.integers(10**5, 10**9))
def test_the_model_learns_a_fixed_overhead_and_a_rate(overhead, rate, timed, asked):
    model = CostModel()
    model.record_overhead("gpu", "h264", overhead)
    assert model.estimate("gpu", Workload("h264", asked)).is_guess
    model.record("gpu", Workload("h264", timed), overhead + rate * timed)
    assert model.estimate("gpu", Workload("h264", asked)).seconds == pytest.approx(overhead + rate * asked)
    assert model.estimate("gpu", Workload("hevc", asked)).is_guess


def test_a_backend_that_passes_half_its_samples_on_costs_twice_as_much():
    model, workload = CostModel(), Workload("h264", 10**6)
    model.record("gpu", workload, 0.1)
    for sample in range(100):
        model.record_outcome("gpu", "h264", succeeded=sample % 2 == 0)
    assert model.estimate("gpu", workload).seconds == pytest.approx(0.2, rel=0.1)


def test_one_slow_sample_does_not_move_an_estimate():
    model, workload = CostModel(), Workload("h264", 10**6)
    for took in (0.1, 0.1, 9.0):
        model.record("gpu", workload, took)
    assert model.estimate("gpu", workload).seconds == pytest.approx(0.1)


def test_a_backend_that_was_slow_gets_another_chance_and_is_believed():
    model, workload, others_seconds = CostModel(), Workload("h264", 10**6), 0
    for _ in range(5):
        model.record("gpu", workload, 2.0)
    while not model.estimate("gpu", workload).is_stale:
        model.passed_over("gpu", workload, 1.0)
        others_seconds += 1
    assert 0.01 < 2.0 / others_seconds <= 0.02, "the share of the job that the new timing may waste"
    model.chosen("gpu", workload, was_stale=True)
    model.record("gpu", workload, 0.1)
    assert model.estimate("gpu", workload).seconds == pytest.approx(0.1)
