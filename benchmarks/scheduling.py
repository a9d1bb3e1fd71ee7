"""What a device adds beside the CPU. The devices are simulated: they sleep, then give the CPU's frames.

python benchmarks/scheduling.py
"""

import contextlib
import logging
import time

import numpy as np

import sureframe

import footage
from devices import Remembering, Sleeping
from measure import CPUS, FIXTURES, SCRATCH, hardware, laps, race, ratio, show, unseen

BATCH, FRAMES, ROUNDS = 32, 8, 9
OPTIONS = {"size": 256, "crop": 224, "index_cache": SCRATCH.name}


def batch(dataset, sources):
    assert dataset.decoder.sample_batch(sources, FRAMES).ok.all()


def new_batch(dataset, sources):
    batch(dataset, [unseen(source) for source in sources])


def tiny_clips():
    return [unseen(FIXTURES / "videos" / "good" / "h264_rotated_180.mov") for _ in range(96)]


def epoch(dataset, sources):
    assert all(found.ok.all() for found in sureframe.VideoLoader(dataset, 8))


def one_by_one(dataset, sources):
    for source in sources[:8]:
        dataset.decoder.sample(source, FRAMES)


def compare(name, job, sources, options, baseline, warm_up=4, rounds=ROUNDS):
    """Both sides run the job in turn, once the device has had time to start."""
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(sureframe.VideoDataset(sources, FRAMES, **(OPTIONS | chosen)))
            for chosen in (options, baseline)
        ]
        calls = {side: lambda side=side: job(side, sources) for side in sides}
        laps(calls, 1, seconds=warm_up)
        before = sides[0].decoder.stats.samples
        times = list(laps(calls, rounds).values())
        samples = sides[0].decoder.stats.samples - before
    rates = (1000 * samples.total() / rounds / np.median(side) for side in times)
    return name, *rates, f"{1 - samples['pyav'] / samples.total():.0%}", f"{ratio(times[1], times[0]):.2f}x"


def first_batch(sources, options):
    """Seconds for a new decoder's first batch, in which the device is still starting."""
    with sureframe.Decoder(**OPTIONS, **options) as decoder:
        started = time.perf_counter()
        decoder.sample_batch(sources, FRAMES)
        return time.perf_counter() - started


def main():
    clips = [footage.clip("h264_256p.mp4")] * BATCH
    mixed = [footage.clip("h264_720p.mp4") if row % 8 == 3 else clip for row, clip in enumerate(clips)]
    cpu = {"backends": ["pyav"]}
    with sureframe.VideoDataset(clips, FRAMES, **OPTIONS, **cpu) as dataset:
        seconds_each = race({0: lambda: batch(dataset, clips)})[0] / 1000 / BATCH

    def beside_cpu(device):
        return {"backends": [device, "pyav"], "schedule": "fastest"}

    # Each of four sessions takes four times as long as the whole CPU pool does for a sample.
    slow, very_slow, equal = Sleeping(0.5), Sleeping(3), Remembering(4 * seconds_each)
    four, one = ({"backends": [Remembering(0.1), "pyav"], "gpu_sessions": n} for n in (4, 1))
    tiny_sides = [side | {"size": None, "crop": None} for side in (beside_cpu(Sleeping(0.1)), cpu)]
    cases = [
        ("A slow device (0.5 s a sample), a batch", batch, clips, beside_cpu(slow), cpu),
        ("The same, a loader's epoch", epoch, clips * 2, beside_cpu(slow), cpu),
        ("The same, one sample at a time", one_by_one, clips, beside_cpu(slow), cpu),
        ("The same, a batch of 256p and 720p", batch, mixed, beside_cpu(slow), cpu),
        ("96 tiny clips beside a device of 0.1 s", batch, tiny_clips(), *tiny_sides),
        ("The same, never seen before", new_batch, tiny_clips(), *tiny_sides),
        ("A very slow device (3 s), a batch", batch, clips, beside_cpu(very_slow), cpu),
        ("A device as fast as the CPU pool, a batch", batch, clips, beside_cpu(equal), cpu),
        ("The same, a loader's epoch", epoch, clips * 2, beside_cpu(equal), cpu),
        ('`gpu_sessions=4` against 1, `schedule="ordered"`', batch, clips, four, one),
    ]
    print(f"{hardware()}\nSimulated devices beside {len(CPUS)} CPU workers.\n")
    header = ["Case", "Samples/s", "Baseline", "On the device", "Ratio"]
    show(header, (compare(*case) for case in cases))
    firsts = [[first_batch(clips, options) for options in (beside_cpu(slow), cpu)] for _ in range(5)]
    print(
        f"A new decoder's first batch, while the slow device starts: {ratio(*np.array(firsts).T[::-1]):.2f}x"
    )


if __name__ == "__main__":
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    main()
