"""Timing, CPU pinning and tables, shared by the benchmarks."""

import contextlib
import itertools
import logging
import os
import platform
import re
import select
import signal
import tempfile
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil

CPUS = sorted(os.sched_getaffinity(0))
FIXTURES = Path(__file__).parent.parent / "fixtures"
SCRATCH = tempfile.TemporaryDirectory()
"""Holds the index cache, and the names that ``unseen`` makes."""
_names = itertools.count()


def quiet():
    logging.getLogger("sureframe").setLevel(logging.ERROR)


def unseen(path):
    """A new name for the file, so that it is indexed again and its index stored, as in a first epoch."""
    alias = Path(SCRATCH.name, f"video{next(_names)}")
    alias.symlink_to(path.absolute())
    return alias


@contextlib.contextmanager
def on_cores(count):
    """Pin every thread of this process and of its children. Workers started meanwhile inherit it."""

    def pin(cpus):
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, cpus)

    pin(CPUS[:count])
    try:
        yield
    finally:
        pin(CPUS)


def laps(calls, rounds=3, seconds=0.0):
    """Each call's wall time in each round, in milliseconds. They take turns, so a noisy spell hits all alike."""
    times, started, done = {name: [] for name in calls}, time.perf_counter(), 0
    while done < rounds or time.perf_counter() < started + seconds:
        for name, call in calls.items():
            before = time.perf_counter()
            call()
            times[name].append(1000 * (time.perf_counter() - before))
        done += 1
    return times


def race(calls, rounds=3, seconds=0.0):
    """Each call's median time."""
    return {name: np.median(times) for name, times in laps(calls, rounds, seconds).items()}


def ratio(times, others):
    """The median of each round's own ratio, which a drift in the machine's speed leaves alone."""
    return np.median(np.divide(times, others))


def lead(value):
    """A ratio against a peer. It is bold where the peer wins."""
    text = f"{value:.2f}x"
    if round(value, 2) < 1:
        return f"**{text}**"
    return text


def in_child(test, seconds):
    """The test's truth, or None if it raises, crashes or hangs, as a peer may."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            os.write(writing, bytes([bool(test())]))
        finally:
            os._exit(0)
    os.close(writing)
    answer = os.read(reading, 1) if select.select([reading], [], [], seconds)[0] else b""
    os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0), os.close(reading)
    return bool(answer[0]) if answer else None


def megabytes(processes, kind="pss"):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += getattr(process.memory_full_info(), kind)
    return total / 2**20


def show(header, rows):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        cells = (
            f"{cell:.{0 if cell >= 100 else 1}f}" if isinstance(cell, float) else str(cell) for cell in row
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    print()


def hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {one.name: one.version for one in metadata.distributions()}
    packages = ("av", "torch", "torchcodec", "video_reader-rs", "decord", "opencv-python-headless")
    versions = ", ".join(f"{name} {installed[name]}" for name in packages if name in installed)
    cpu = model[1] if model else platform.machine()
    return f"{cpu}, {len(CPUS)} cores; Python {platform.python_version()}, {versions}"
