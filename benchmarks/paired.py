"""This checkout against another, on the cases of docs/performance.md: the ratio of times, and whether pixels match.

git worktree add ../release COMMIT
python benchmarks/paired.py ../release/src [WORD...]

Each side runs in a process of its own, and they take turns. Words choose the cases whose names hold one.
"""

import contextlib
import functools
import itertools
import json
import logging
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np

import footage
from measure import FIXTURES, SCRATCH, hardware, on_cores, ratio, show, unseen
from scanning import links, scan

LEAST_ROUNDS, SECONDS = 6, 6
TINY = FIXTURES / "videos" / "good" / "vp9_two_frames.webm"
_numbers = itertools.count()


def scratch():
    return Path(SCRATCH.name, f"folder{next(_numbers)}")


def cases():
    """Each case's name, its cores, and a function that sets it up and returns the call to time.

    A call returns arrays of pixels, or none.
    """
    import sureframe

    def decoder(stack, **options):
        return stack.enter_context(sureframe.Decoder(**{"index_cache": SCRATCH.name, **options}))

    def sample(path, count, name, stack, **options):
        opened = decoder(stack, **{"size": 256, **options})
        return lambda: [opened.sample(name(path), count).frames.numpy()]

    def batch(paths, count, stack):
        opened = decoder(stack, size=256, crop=224)
        return lambda: [opened.sample_batch(map(unseen, paths), count).frames.numpy()]

    def windows(stack):
        opened, path = decoder(stack), clips["h264_1080p.mp4"]
        return lambda: [
            clip.frames.numpy()[-1, :, ::64, ::64].copy() for clip in opened.windows(unseen(path), 5)
        ]

    def epoch(paths, stack):
        def call():
            options = {"size": 256, "crop": 224, "index_cache": SCRATCH.name}
            dataset = sureframe.VideoDataset(list(map(unseen, paths * (60 // len(paths)))), 8, **options)
            with sureframe.VideoLoader(dataset, 8, on_error="replace", max_failures=1) as loader:
                return [found.frames.numpy()[..., ::8, ::8].copy() for found in loader]

        return call

    def prepare(stack):
        (listed := scratch()).write_text("\n".join(map(str, clips.values())))
        return lambda: sureframe.prepare(listed, scratch(), size=256, fps=30, index_cache=False) and []

    def scanning(source, count, depth, stack):
        return functools.partial(lambda folder: scan(folder, depth) and [], links(scratch(), source, count))

    def ledger(stack):
        sureframe.Decoder(quarantine=(folder := scratch()), isolate=False).sample_batch([b"<html>"], 1)
        (file,) = folder.iterdir()
        line = json.loads(file.read_text())
        file.write_text("".join(json.dumps(line | {"source": f"/{n}.mp4"}) + "\n" for n in range(100_000)))
        return lambda: ("/absent.mp4" in sureframe.Quarantine(folder)) or []

    def manifest(stack):
        rows = (f"class_{row % 400}/clip_{row:07}.mp4,class_{row % 400}\n" for row in range(1_000_000))
        (path := scratch()).write_text("path,label\n" + "".join(rows))
        return lambda: [sureframe.VideoDataset(path, 8, crop=224).labels]

    partial, clips = functools.partial, {name: footage.clip(name) for name in footage.CLIPS}
    small = [clips[name] for name in ("h264_256p.mp4", "vp9_360p.webm", "mpeg4_240p.avi")]
    for cores, (name, path), count in itertools.product((1, 2), clips.items(), (8, 32)):
        yield f"sample: {name}, T={count}, cold", cores, partial(sample, path, count, unseen)
        yield f"sample: {name}, T={count}, warm", cores, partial(sample, path, count, Path)
    yield "8 frames of a minute", 1, partial(sample, footage.looped(60), 8, unseen)
    yield "8 frames of an hour", 1, partial(sample, footage.looped(3600), 8, unseen)
    yield "tolerance", 1, partial(sample, clips["h264_1080p.mp4"], 8, unseen, tolerance=12 / 7 / 2)
    for cores in (1, 2):
        yield "32 frames of an hour", cores, partial(sample, footage.looped(3600), 32, unseen)
        yield "windows(5, 1)", cores, windows
        yield "a batch of 32", cores, partial(batch, small[:1] * 32, 8)
    for count, side in ((1, 16), (32, 256)):
        options = {"size": (side, side), "index_cache": False}
        yield f"isolation: {count} tiny frames", 1, partial(sample, TINY, count, Path, **options)
    bad = FIXTURES / "videos" / "broken" / "cut_before_index.mp4"
    for name, paths in {"H.264": small[:1], "a tenth bad": [*small[:1] * 9, bad], "mixed": small}.items():
        yield f"epoch: {name}", 2, partial(epoch, paths)
    yield "prepare", 2, prepare
    for depth, count in (("index", 200), ("sample", 60), ("full", 20)):
        yield f"scan: {depth}", 2, partial(scanning, small[0], count, depth)
    yield "scan: 1,000 tiny files", 2, partial(scanning, TINY, 1000, "index")
    yield "a ledger of 100,000 entries", 1, ledger
    yield "a manifest of 1,000,000 rows", 1, manifest


def serve():
    """For each line with a case's number, time it once and print the seconds and a hash of the pixels."""
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    listed = list(cases())
    for number, lines in itertools.groupby(sys.stdin):
        _, cores, set_up = listed[int(number)]
        with on_cores(cores), contextlib.ExitStack() as stack:
            call = set_up(stack)
            for _ in lines:
                started = time.perf_counter()
                arrays = call()
                seconds = time.perf_counter() - started
                checksum = zlib.crc32(b"".join(np.ascontiguousarray(array).tobytes() for array in arrays))
                print(json.dumps([seconds, checksum]), flush=True)


def compare(sides, number):
    def once(side):
        print(number, file=side.stdin, flush=True)
        return json.loads(side.stdout.readline())

    checksums, times, started = (
        {once(side)[1] for side in sides},
        {side: [] for side in sides},
        time.monotonic(),
    )
    while len(times[sides[0]]) < LEAST_ROUNDS or time.monotonic() < started + SECONDS:
        for side in sides[:: -1 if len(times[sides[0]]) % 2 else 1]:
            seconds, checksum = once(side)
            times[side].append(1000 * seconds)
            checksums.add(checksum)
    other, this = times.values()
    pixels = "-" if checksums == {0} else "same" if len(checksums) == 1 else "DIFFERENT"
    return np.median(other), np.median(this), f"{ratio(this, other):.3f}", len(this), pixels


def main(other, *words):
    chosen = [
        (n, name, cores)
        for n, (name, cores, _) in enumerate(cases())
        if any(w in name for w in words or [""])
    ]
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env={**os.environ, "PYTHONPATH": str(Path(source).absolute())},
                )
            )
            for source in (other, FIXTURES.parent / "src")
        ]
        print(f"{hardware()}\n")
        header = ["Case", "Cores", "Other, ms", "This, ms", "This over other", "Rounds", "Pixels"]
        show(header, ((name, cores, *compare(sides, number)) for number, name, cores in chosen))


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else serve()
