"""What isolation costs, whether anything leaks, and how a large manifest opens.

python benchmarks/endurance.py
"""

import functools
import logging
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
import psutil

import sureframe

import footage
from measure import FIXTURES, hardware, megabytes, on_cores, race, show

TINY = FIXTURES / "videos" / "good" / "vp9_two_frames.webm"


def isolation():
    for count, size in ((1, 16), (32, 256)):
        with on_cores(1):
            decoders = {
                flag: sureframe.Decoder(size=(size, size), isolate=flag, index_cache=False)
                for flag in (True, False)
            }
            calls = {
                flag: functools.partial(decoder.sample, TINY, count) for flag, decoder in decoders.items()
            }
            frames = calls[True]().frames
            rounds = [race(calls | {"copy": frames.numpy().copy}, 1) for _ in range(500)]
            decoders[True].close()
        added, copy = (
            statistics.median(values)
            for values in zip(*((r[True] - r[False], r["copy"]) for r in rounds), strict=True)
        )
        yield (
            f"Isolation adds, to a sample of {frames.nbytes / 1000:,.0f} kB",
            f"{added:.2f} ms (one copy takes {copy:.2f} ms)",
        )


def soak(folder):
    good = sorted((FIXTURES / "videos" / "good").iterdir())
    bad = [path.read_bytes() for path in (FIXTURES / "videos" / "broken").iterdir() if path.stat().st_size]
    with sureframe.Decoder(size=(32, 32), quarantine=folder / "soak", index_cache=False) as decoder:
        for start in range(0, 20_000, 100):
            # Each bad file is a new one, so that it is really opened.
            sources = [
                good[n % len(good)] if n % 10 else bad[n // 10 % len(bad)] + b"%d" % n
                for n in range(start, start + 100)
            ]
            assert decoder.sample_batch(sources, 2).ok.sum() == 90
            if start + 100 in (2000, 10_000, 20_000):
                yield f"After {start + 100:,} samples, a tenth of them bad", state()


def small_reads(folder):
    """More files than the workers keep open, so that videos are closed and opened all the time."""
    clip = footage.clip("tiny.mp4", ("bikes", "libx264", (32, 32), 100, 2))
    paths, rng = (
        [shutil.copy(clip, folder / f"{number}.mp4") for number in range(150)],
        np.random.default_rng(0),
    )
    with sureframe.Decoder(index_cache=folder / "index") as decoder:
        for done in range(100, 1_000_001, 100):
            sources = [paths[number] for number in rng.zipf(1.5, 100) % len(paths)]
            assert decoder.sample_batch(sources, rng.integers(100, size=(100, 1))).ok.all()
            if done in (100_000, 500_000, 1_000_000):
                yield f"After {done:,} small reads of {len(paths)} files", state()


def state():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    caller, workers = megabytes(processes[:1], "rss"), megabytes(processes[1:], "rss")
    descriptors = sum(process.num_fds() for process in processes)
    return f"caller {caller:.0f} MB, workers {workers:.0f} MB, {descriptors} descriptors in all"


def manifest(folder):
    rows = (f"class_{row % 400}/clip_{row:07}.mp4,class_{row % 400}\n" for row in range(1_000_000))
    (folder / "m.csv").write_text("path,label\n" + "".join(rows))
    seconds = race({0: lambda: sureframe.VideoDataset(folder / "m.csv", 8, crop=224)}, 1)[0] / 1000
    yield "A CSV manifest of 1,000,000 rows", f"loads in {seconds:.1f} s"


if __name__ == "__main__":
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    print(f"{hardware()}\n")
    with tempfile.TemporaryDirectory() as temporary:
        later = (row for case in (soak, small_reads, manifest) for row in case(Path(temporary)))
        show(["Case", "Result"], [*isolation(), *later])
