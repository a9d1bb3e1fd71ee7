"""Whether anything leaks. With --long it runs ten times as long.

python benchmarks/endurance.py [--long]
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

import sureframe

import footage
from measure import FIXTURES, megabytes, quiet, show


def soak(folder, count):
    good = sorted((FIXTURES / "videos" / "good").iterdir())
    bad = [path.read_bytes() for path in (FIXTURES / "videos" / "broken").iterdir() if path.stat().st_size]
    with sureframe.Decoder(size=(32, 32), quarantine=folder / "soak", index_cache=False) as decoder:
        for start in range(0, count, 100):
            # Each bad file is a new one, so that it is really opened.
            sources = [
                good[n % len(good)] if n % 10 else bad[n // 10 % len(bad)] + b"%d" % n
                for n in range(start, start + 100)
            ]
            assert decoder.sample_batch(sources, 2).ok.sum() == 90
            if start + 100 in (count // 4, count):
                yield f"After {start + 100:,} samples, a tenth of them bad", state()


def small_reads(folder, count):
    """More files than the workers keep open, so that videos are closed and opened all the time."""
    clip = footage.clip("tiny.mp4", ("bikes", "libx264", (32, 32), 100, 2))
    paths, rng = (
        [shutil.copy(clip, folder / f"{number}.mp4") for number in range(150)],
        np.random.default_rng(0),
    )
    with sureframe.Decoder(index_cache=folder / "index") as decoder:
        for done in range(100, count + 1, 100):
            sources = [paths[number] for number in rng.zipf(1.5, 100) % len(paths)]
            assert decoder.sample_batch(sources, rng.integers(100, size=(100, 1))).ok.all()
            if done in (count // 4, count):
                yield f"After {done:,} small reads of {len(paths)} files", state()


def state():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    caller, workers = megabytes(processes[:1], "rss"), megabytes(processes[1:], "rss")
    descriptors = sum(process.num_fds() for process in processes)
    return f"caller {caller:.0f} MB, workers {workers:.0f} MB, {descriptors} descriptors in all"


if __name__ == "__main__":
    quiet()
    scale = 10 if "--long" in sys.argv else 1
    with tempfile.TemporaryDirectory() as temporary:
        rows = [*soak(Path(temporary), 4000 * scale), *small_reads(Path(temporary), 100_000 * scale)]
    show(["Case", "Result"], rows)
