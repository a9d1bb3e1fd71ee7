"""The timings of gpu_check.py: a loader's samples a second, alone and beside a loop that keeps the GPU busy."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import sureframe
from sureframe.gpu import torch_cuda

import footage
from measure import show

CLIPS = ("h264_256p.mp4", "h264_720p.mp4", "h264_1080p.mp4")
LONGEST_START = 30


def side_stream(is_used):
    """A stream other than the default one, where a missing wait would show."""
    is_real = torch_cuda.device(0).type == "cuda"
    return (
        torch.cuda.stream(torch.cuda.Stream() if is_used else None) if is_real else contextlib.nullcontext()
    )


class Trainer:
    """Multiplies matrices in a thread, and waits for the GPU after each step, as a training loop does."""

    def __init__(self):
        self._device, self._stop, self.steps = torch_cuda.device(0), threading.Event(), 0

    def __enter__(self):
        self._thread = threading.Thread(target=self._train, daemon=True)
        self._thread.start()
        while self.steps < 3 and self._thread.is_alive():
            time.sleep(0.01)
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _train(self):
        is_real = self._device.type == "cuda"
        weights = torch.randn((8192, 8192) if is_real else (8, 8), device=self._device).half()
        while not self._stop.wait(0 if is_real else 0.02):
            for _ in range(16):
                weights @ weights
            torch_cuda.event(self._device).synchronize()
            self.steps += 1


def rate(batches, seconds, trainer=None):
    """Samples a second, the share of them that a GPU decoded, and the trainer's steps a second."""
    started, steps, backends = time.perf_counter(), trainer.steps if trainer else 0, []
    while time.perf_counter() < started + seconds:
        backends += next(batches).backends
    took = time.perf_counter() - started
    on_gpu = sum(name != "pyav" for name in backends) / len(backends)
    return len(backends) / took, on_gpu, (trainer.steps - steps) / took if trainer else None


def time_one(path, options, seconds):
    dataset = sureframe.VideoDataset([path] * 20_000, 8, size=256, crop=224, device="cuda", **options)
    with dataset, contextlib.closing(iter(sureframe.VideoLoader(dataset, 4))) as batches:
        deadline, stats = time.monotonic() + LONGEST_START, None
        while time.monotonic() < deadline and set(next(batches).backends) == {"pyav"}:
            stats = (
                dataset.decoder.stats
            )  # Wait for a GPU that is starting, but not for one that has refused.
            if not any(reasons["busy"] for reasons in stats.fallbacks.values()):
                break
        rate(batches, seconds / 2)
        alone = rate(batches, seconds)
        with Trainer() as trainer:
            rate(batches, seconds / 2)  # Batches were decoded ahead while the trainer started.
            return alone, rate(batches, seconds, trainer)


def run(backends, seconds, known, longest):
    """Rows that have not begun after ``longest`` seconds are left out, and that is a failure."""
    deadline, failures = time.monotonic() + longest, []
    with ThreadPoolExecutor() as threads:
        paths = list(threads.map(footage.clip, CLIPS))
    with Trainer() as trainer:
        before = trainer.steps
        time.sleep(seconds)
        full_speed = (trainer.steps - before) / seconds
    choices = {"CPU": {"backends": ["pyav"]}, **{name: {"backends": [name, "pyav"]} for name in backends}}
    choices["together"] = {"backends": [*backends, "pyav"], "schedule": "fastest"}
    rows = []

    def each_row():
        for path, (name, options) in itertools.product(map(known, paths[::-1]), choices.items()):
            if time.monotonic() > deadline:
                failures.append(f"there was no time for {name} on {path.name}")
                continue
            (alone, on_gpu, _), (beside, _, steps) = time_one(path, options, seconds)
            if name in backends and name != "dali-cpu" and on_gpu < 0.9:
                failures.append(f"{name} decoded only {on_gpu:.0%} of the samples of {path.name}")
            rows.append((path.name, name, alone, f"{on_gpu:.0%}", beside, f"{steps / full_speed:.0%}"))
            yield rows[-1]

    show(
        ["Clip", "Decoded by", "Samples/s", "On the GPU", "Beside a trainer", "The trainer's speed"],
        each_row(),
    )
    return failures, rows
