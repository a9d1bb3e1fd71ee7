"""Long videos, tolerance, sliding windows, more cores, and what prepare buys.

python benchmarks/scaling.py
"""

import functools
import itertools
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import av
import numpy as np
import psutil
import torch
from av.video.reformatter import VideoReformatter

import sureframe

import footage
from measure import SCRATCH, hardware, on_cores, race, ratio, show, unseen
from peers import PEERS, cv2

ON_CPU = {"index_cache": SCRATCH.name, "backends": "pyav"}


def long_video():
    minute, hour = footage.looped(60), footage.looped(3600)
    with on_cores(1), sureframe.Decoder(size=256, **ON_CPU) as decoder:
        times = race({path: lambda path=path: decoder.sample(unseen(path), 8) for path in (minute, hour)}, 7)
        _template, worker = psutil.Process().children(recursive=True)
        before = worker.io_counters().read_chars
        decoder.sample(unseen(hour), 8)
        share = (worker.io_counters().read_chars - before) / hour.stat().st_size
        peak = int(Path(f"/proc/{worker.pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
    yield (
        "8 frames of an hour, against a minute",
        f"{times[hour]:.0f} ms and {times[minute]:.0f} ms: {times[hour] / times[minute]:.2f}x",
    )
    yield "The same: share of the file read", f"{share:.1%} of {hour.stat().st_size >> 20} MB"
    yield "The same: the worker's peak memory", f"{peak} MB"


def tolerance():
    path = footage.clip("h264_1080p.mp4")
    half_spacing = sureframe.probe(path, isolate=False).duration / 7 / 2
    with on_cores(1), sureframe.Decoder(size=256, tolerance=half_spacing, **ON_CPU) as decoder:
        routes = [*PEERS["torchcodec exact"], *PEERS["decord"]]
        calls = {route: functools.partial(route, path, 8, (256, 455), 1) for route in routes}
        times = race({"ours": lambda: decoder.sample(unseen(path), 8), **calls})
    ours, peer = times.pop("ours"), min(times.values())
    yield (
        "`tolerance` of half the spacing, against the fastest exact peer",
        f"{ours:.0f} ms and {peer:.0f} ms: {peer / ours:.1f}x",
    )


def windows():
    path = footage.clip("h264_1080p.mp4")

    # Both read a byte from each page of each new frame, so that neither can put off mapping its memory.
    def plain():
        with av.open(path) as container:
            scaler = VideoReformatter()
            for frame in container.decode(video=0):
                scaler.reformat(frame, format="rgb24").to_ndarray().reshape(-1)[::4096].max()

    def sliding(decoder):
        for clip in decoder.windows(unseen(path), 5, 1):
            clip.frames.numpy()[-1].transpose(1, 2, 0).reshape(-1)[::4096].max()

    for cores in (1, 2):
        with on_cores(cores), sureframe.Decoder(**ON_CPU) as decoder:
            times = race({"ours": functools.partial(sliding, decoder), "plain": plain}, 5)
        ours, loop = (300_000 / times[name] for name in ("ours", "plain"))
        yield (
            f"`windows(5, 1)` on {cores} of the cores, against a plain loop",
            f"{ours:.0f} and {loop:.0f} frames/s: {ours / loop:.0%}",
        )


def decode_plainly(path):
    with av.open(path) as container:
        container.streams.video[0].thread_count = 1
        return sum(1 for _ in container.decode(video=0))


def two_cores():
    batch, hour = [footage.clip("h264_256p.mp4")] * 32, footage.looped(3600)
    # One for each, since a decoder that finds itself on one core lets its second worker go.
    decoders = {cores: sureframe.Decoder(size=256, **ON_CPU) for cores in (1, 2)}
    with decoders[1], decoders[2], ProcessPoolExecutor(2, get_context("spawn")) as pool:
        jobs = {
            "A batch of 32 on two cores, against one": lambda decoder: decoder.sample_batch(
                map(unseen, batch), 8
            ),
            "32 frames of an hour on two cores, against one": lambda decoder: decoder.sample(
                unseen(hour), 32
            ),
            "For scale: two plain PyAV processes on two cores, against one": lambda _: list(
                pool.map(decode_plainly, batch[:16], chunksize=8)
            ),
        }
        times = {case: [] for case in itertools.product(jobs, (1, 2))}
        for _, (name, cores) in itertools.product(range(24), times):
            with on_cores(cores):
                times[name, cores].append(race({0: functools.partial(jobs[name], decoders[cores])}, 1)[0])
    for name in jobs:
        one, two = times[name, 1], times[name, 2]
        yield name, f"{np.median(two):.0f} ms and {np.median(one):.0f} ms: {ratio(one, two):.2f}x"


def prepared():
    def sample(decoder, paths, count):
        decoder.sample_batch(map(unseen, paths), count)

    paths = [footage.clip(name) for name in footage.CLIPS]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "list.txt").write_text("\n".join(map(str, paths)))
        result = sureframe.prepare(Path(folder, "list.txt"), Path(folder, "out"), size=256, fps=30)
        outputs = sorted(Path(folder, "out").glob("*.mp4"))
        before, after = (sum(path.stat().st_size for path in group) / 2**20 for group in (paths, outputs))
        yield (
            "`prepare --size 256 --fps 30` on the seven clips",
            f"{result.seconds:.0f} s; {before:.1f} MB becomes {after:.1f} MB",
        )
        for count in (8, 32):
            with on_cores(1), sureframe.Decoder(size=256, crop=224, **ON_CPU) as decoder:
                groups = {"old": paths, "new": outputs}
                times = race(
                    {name: functools.partial(sample, decoder, groups[name], count) for name in groups}
                )
            old, new = times["old"], times["new"]
            yield (
                f"{count} frames of each, prepared against original",
                f"{new:.0f} ms and {old:.0f} ms: {old / new:.1f}x",
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    print(f"{hardware()}\n")
    show(
        ["Case", "Result"],
        [row for case in (long_video, tolerance, windows, two_cores, prepared) for row in case()],
    )
