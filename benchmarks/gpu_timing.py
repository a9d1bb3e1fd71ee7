"""The timings of gpu_check.py: a loader's samples a second, alone and beside a loop that keeps the GPU busy."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import sureframe
from sureframe.backends.cuda import torch_cuda

import footage
from gpu_pixels import known
from measure import show

# Footage, encoder, height, frames and keyframe interval. The largest is timed first.
CLIPS = {
    "h264_1080p_bt709.mp4": ("bigbuckbunny", "libx264", 1080, 150, 50),
    "h264_720p_bt709.mp4": ("bigbuckbunny", "libx264", 720, 150, None),
    "h264_256p_bt709.mp4": ("bikes", "libx264", 256, 250, None),
}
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
    options = {"size": 256, "crop": 224, "device": "cuda", **options}
    dataset = sureframe.VideoDataset([path] * 20_000, 8, **options)
    with dataset, contextlib.closing(iter(sureframe.VideoLoader(dataset, 4))) as batches:
        deadline = time.monotonic() + LONGEST_START
        while time.monotonic() < deadline and set(next(batches).backends) == {"pyav"}:
            # Wait for a GPU that is starting, but not for one that has refused.
            if not any(reasons["busy"] for reasons in dataset.decoder.stats.fallbacks.values()):
                break
        rate(batches, seconds / 2)
        alone = rate(batches, seconds)
        with Trainer() as trainer:
            rate(batches, seconds / 2)  # Batches were decoded ahead while the trainer started.
            return alone, rate(batches, seconds, trainer)


def timing_clip(name):
    """Tagged BT.709, as real HD video is."""
    return footage.clip(name, CLIPS[name], is_bt709=True)


def run(backends, seconds, longest, record):
    """Every backend is timed on every clip. A row that fails, or that has no time left, costs no other row."""
    with ThreadPoolExecutor() as threads:
        paths = [known(path) for path in threads.map(timing_clip, CLIPS)]
    deadline = time.monotonic() + longest
    with Trainer() as trainer:
        before = trainer.steps
        time.sleep(seconds)
        full_speed = (trainer.steps - before) / seconds
    # Speed is measured even where the GPU would by default get only files that have been scanned.
    choices = {"CPU": {"backends": ["pyav"]}}
    choices |= {name: {"backends": [name, "pyav"], "trust_gpu": True} for name in backends}
    choices["together"] = {"backends": [*backends, "pyav"], "schedule": "fastest", "trust_gpu": True}
    failures = []

    def each_row():
        for path, (name, options) in itertools.product(paths, choices.items()):
            if time.monotonic() > deadline:
                failures.append(f"there was no time for {name} on {path.name}")
                continue
            try:
                (alone, on_gpu, _), (beside, _, steps) = time_one(path, options, seconds)
            except Exception as error:
                failures.append(f"{name} on {path.name} raised {error!r}")
                continue
            if name in backends and name != "dali-cpu" and on_gpu < 0.9:
                failures.append(f"{name} decoded only {on_gpu:.0%} of the samples of {path.name}")
            row = path.name, name, alone, f"{on_gpu:.0%}", beside, f"{steps / full_speed:.0%}"
            record(row)
            yield row

    header = ["Clip", "Decoded by", "Samples/s", "On the GPU", "Beside a trainer", "The trainer's speed"]
    show(header, each_row())
    return failures
