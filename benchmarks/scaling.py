"""Long videos, sliding windows and more cores.

python benchmarks/scaling.py
"""

import functools
from pathlib import Path

import av
import psutil
import torch
from av.video.reformatter import VideoReformatter

import sureframe

import footage
from measure import CPUS, SCRATCH, laps, on_cores, ratio, show, unseen

ON_CPU = {"index_cache": SCRATCH.name, "backends": "pyav"}


def long_video():
    minute = footage.looped(60)
    hour = footage.looped(3600)
    with on_cores(1), sureframe.Decoder(size=256, **ON_CPU) as decoder:
        times = laps({path: lambda path=path: decoder.sample(unseen(path), 8) for path in (minute, hour)}, 7)
        _template, worker = psutil.Process().children(recursive=True)
        before = worker.io_counters().read_chars
        decoder.sample(unseen(hour), 8)
        share = (worker.io_counters().read_chars - before) / hour.stat().st_size
        peak = int(Path(f"/proc/{worker.pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
    yield (
        "8 frames of an hour of MP4 with a cold index, against a minute",
        f"{ratio(times[hour], times[minute]):.2f}x the time, {share:.1%} of the file read, {peak} MB",
    )


def tolerance():
    path = footage.looped(60)
    half_spacing = sureframe.probe(path, isolate=False).duration / 7 / 2
    with (
        on_cores(1),
        sureframe.Decoder(size=256, **ON_CPU) as exact,
        sureframe.Decoder(size=256, tolerance=half_spacing, **ON_CPU) as near,
    ):
        times = laps({one: functools.partial(one.sample, path, 8) for one in (exact, near)}, 7)
    yield (
        "8 frames of that minute with a `tolerance` of half their spacing, against exact ones",
        f"{ratio(times[exact], times[near]):.1f}x the speed",
    )


def windows():
    path = footage.clip("h264_720p.mp4")

    # Both read a byte from each page of each new frame, so that neither can put off mapping its memory.
    def plain():
        with av.open(path) as container:
            scaler = VideoReformatter()
            for frame in container.decode(video=0):
                scaler.reformat(frame, format="rgb24").to_ndarray().reshape(-1)[::4096].max()

    def sliding(decoder):
        for clip in decoder.windows(unseen(path), 5, 1):
            clip.frames.numpy()[-1].transpose(1, 2, 0).reshape(-1)[::4096].max()

    with on_cores(1), sureframe.Decoder(**ON_CPU) as decoder:
        times = laps({"ours": functools.partial(sliding, decoder), "plain": plain}, 3)
    yield (
        "`windows(5, 1)` along a 720p clip on one core, against a plain PyAV loop",
        f"{ratio(times['plain'], times['ours']):.2f}x the speed",
    )


def more_cores():
    batch = [footage.clip("h264_256p.mp4")] * 16

    # One for each, since a decoder that finds itself on one core lets its other workers go.
    with sureframe.Decoder(size=256, **ON_CPU) as one, sureframe.Decoder(size=256, **ON_CPU) as every:

        def read(decoder, cores):
            with on_cores(cores):
                decoder.sample_batch(map(unseen, batch), 8)

        calls = {"one": functools.partial(read, one, 1), "all": functools.partial(read, every, len(CPUS))}
        times = laps(calls, 7)
    yield f"A batch on {len(CPUS)} cores, against one", f"{ratio(times['one'], times['all']):.2f}x the speed"


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = (long_video, tolerance, windows, more_cores)
    show(["Case", "Result"], [row for case in cases for row in case()])
