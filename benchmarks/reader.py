"""VideoReader and the decord layer, against decord. Each call opens its file, under a name that has no index yet.

python benchmarks/reader.py
"""

import functools
import os

# This comes first, since FFmpeg's libraries must be loaded before torch.
import peers  # isort: skip

import numpy as np

import sureframe
from sureframe.compat import decord as layer

import footage
import measure

CLIPS = ("h264_256p.mp4", "h264_720p.mp4")


def in_turn(open_reader, to_array, path):
    reader = open_reader(str(measure.unseen(path)))
    for number in range(len(reader)):
        frame = to_array(reader[number])
    return frame


def uniform(open_reader, path):
    reader = open_reader(str(measure.unseen(path)))
    return reader.get_batch(peers.spread(len(reader), 8)).asnumpy()


def compare(call, ours, seconds):
    """decord's time, with its quicker number of threads, and each of ours as a speed against that."""
    threads = {1, len(measure.CPUS)}
    calls = {
        count: functools.partial(call, functools.partial(peers.decord.VideoReader, num_threads=count))
        for count in threads
    }
    calls |= ours
    expected = calls[1]()
    for name, one in ours.items():
        assert abs(one().astype(int) - expected).max() <= 1, name
    times = measure.laps(calls, seconds=seconds)
    best = min(threads, key=lambda count: sum(times[count]))
    return [
        float(np.median(times[best])),
        *(measure.lead(measure.ratio(times[best], times[name])) for name in ours),
    ]


def row(name):
    path = footage.clip(name)
    native = functools.partial(sureframe.VideoReader, layout="THWC")
    loop = functools.partial(in_turn, to_array=lambda frame: frame.asnumpy(), path=path)
    loops = {
        "reader": functools.partial(in_turn, native, lambda frame: frame.numpy(), path),
        "layer": functools.partial(loop, layer.VideoReader),
    }
    batch = functools.partial(uniform, path=path)
    batches = {"layer": functools.partial(batch, layer.VideoReader)}
    return [name, *compare(loop, loops, 2), *compare(batch, batches, 3)]


def main():
    measure.quiet()
    os.environ["XDG_CACHE_HOME"] = measure.SCRATCH.name
    header = [
        "Clip",
        "Each frame in turn: decord, ms",
        "`VideoReader`",
        "decord layer",
        "`get_batch` of 8: decord, ms",
        "decord layer",
    ]
    measure.show(header, map(row, CLIPS))


if __name__ == "__main__":
    main()
