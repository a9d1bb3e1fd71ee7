"""Starting a dataset from remote shards and from large manifests, and reading three cameras a row.

python benchmarks/shards.py

Each start from a manifest is a process's first, once it has imported torch.
It needs the repository's history, from which it takes the release that it compares with.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet

import sureframe

from measure import FIXTURES, SCRATCH, laps, quiet, ratio, show, unseen

sys.path += [str(FIXTURES), str(FIXTURES.parent / "tests" / "support")]
from listing import tar_bytes

import numbered
from servers import Server

RELEASE = "76b2aae"
FOLDER = Path(SCRATCH.name)
LATENCY = 0.02
SHARDS = 100
CLIPS = 100
CLIP_SIZES = {"50 kB": 50_000, "1 MB": 1_000_000}
ROWS = 1_000_000
CSV_ROWS = 200_000
CAMERAS = ("top", "left", "right")
STEPS = 320
BUILD = """
import sys, time
import aiohttp, fsspec.implementations.http
from sureframe import VideoDataset
clock = getattr(time, sys.argv[2])
started = clock()
VideoDataset(sys.argv[1], 8, crop=8)
print(clock() - started)
"""


def seconds_to_build(source, clock, code=None):
    """A new process's first build. torch is imported before it, and pyarrow within it."""
    environment = dict(os.environ)
    if code is not None:
        environment["PYTHONPATH"] = str(code)
    return float(subprocess.check_output([sys.executable, "-c", BUILD, source, clock], env=environment))


def released_code():
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=FIXTURES.parent)
    subprocess.run(["tar", "x", "-C", FOLDER], input=archive, check=True)
    return FOLDER / "src"


def serve(clip_size, requests, sender):
    members = []
    for clip in range(CLIPS):
        members += [(f"{clip}.mp4", bytes(clip_size)), (f"{clip}.cls", b"%d" % clip)]
    shard = tar_bytes(members)
    server = Server()
    server.latency = LATENCY
    server.tag = len

    def count(method, number):
        with requests.get_lock():
            requests.value += 1

    server.fault = count
    urls = [server.add(f"{number:03}.tar", shard) for number in range(SHARDS)]
    sender.send(urls)
    server.closing.wait()


@contextlib.contextmanager
def served_shards(clip_size):
    """The shards' URLs, and a function that gives the requests since it was last called."""
    context = multiprocessing.get_context("fork")
    requests = context.Value("q")
    receiver, sender = context.Pipe()
    process = context.Process(target=serve, args=(clip_size, requests, sender), daemon=True)
    process.start()

    def new_requests():
        count = requests.value
        requests.value = 0
        return count

    try:
        yield receiver.recv(), new_requests
    finally:
        process.kill()
        process.join()


def timed(urls):
    build = sureframe.VideoDataset  # The name's first use imports torch.
    started = time.perf_counter()
    dataset = build(urls, 8, index_cache=FOLDER / "cache")
    return dataset, time.perf_counter() - started


def shard_figures(released):
    for name, size in CLIP_SIZES.items():
        with served_shards(size) as (urls, new_requests):
            # The release lists one shard after another, so one is timed for all.
            before = SHARDS * seconds_to_build(urls[0], "perf_counter", released)
            new_requests()
            dataset, seconds = timed(urls)
            assert len(dataset) == SHARDS * CLIPS
            figure = f"{seconds:.1f} s and {new_requests():,} requests: {before / seconds:.0f}x the speed of {RELEASE}"
            yield f"Listing {SHARDS} shards of {CLIPS} clips of {name}", figure
            if size < max(CLIP_SIZES.values()):
                continue
            seconds = timed(urls)[1]
            yield "Listing them again", f"{seconds:.1f} s and {new_requests()} requests"

            path = FOLDER / "saved.parquet"
            dataset.save(path)
            copies = [pyarrow.parquet.read_table(path)] * (ROWS // len(dataset))
            pyarrow.parquet.write_table(pyarrow.concat_tables(copies), path)
            new_requests()
            seconds = seconds_to_build(path, "process_time")
            figure = f"{seconds:.1f} s of CPU and {new_requests()} requests"
            yield f"Starting from a saved manifest of {ROWS:,} such rows", figure


def manifest_figures(released):
    labels = [f"class {row % 400}" for row in range(ROWS)]
    paths = [f"{label}/{row:011}.mp4" for row, label in enumerate(labels)]
    start = np.arange(ROWS) % 50 / 2
    table = pyarrow.table({"path": paths, "label": labels, "start": start, "end": start + 10})
    pyarrow.parquet.write_table(table, FOLDER / "rows.parquet")
    seconds = seconds_to_build(FOLDER / "rows.parquet", "process_time")
    yield f"Starting from {ROWS:,} Parquet rows with labels and spans", f"{seconds:.1f} s of CPU"

    pyarrow.csv.write_csv(table[:CSV_ROWS], FOLDER / "rows.csv")
    before = seconds_to_build(FOLDER / "rows.csv", "process_time", released)
    seconds = seconds_to_build(FOLDER / "rows.csv", "process_time")
    yield (
        f"From {CSV_ROWS:,} CSV rows",
        f"{seconds:.1f} s of CPU: {before / seconds:.2f}x the speed of {RELEASE}",
    )


def camera_figure():
    recording = FOLDER / "camera.mp4"
    recording.write_bytes(numbered.encode(frames=300, rate=30, gop=2, size=(240, 320)))
    files = {camera: str(unseen(recording)) for camera in CAMERAS}
    rows = [files | {"start": step % 10, "end": step % 10 + 1} for step in range(STEPS)]
    singles = [row | {"path": row[camera]} for row in rows for camera in CAMERAS]
    options = {"index_cache": FOLDER / "cache", "size": (240, 320)}
    together = sureframe.VideoDataset(
        rows, sureframe.Window(2), path={one: one for one in CAMERAS}, **options
    )
    apart = sureframe.VideoDataset(singles, sureframe.Window(2), **options)
    with (
        sureframe.VideoLoader(together, 32, shuffle=True) as by_row,
        sureframe.VideoLoader(apart, 32 * len(CAMERAS), shuffle=True) as by_video,
    ):
        epochs = {"together": lambda: sum(map(len, by_row)), "apart": lambda: sum(map(len, by_video))}
        laps(epochs, 1)
        times = laps(epochs, 5)
    speed = ratio(times["apart"], times["together"])
    return "Three cameras a row, two 320x240 frames each", f"{speed:.2f}x the speed of three single reads"


def main():
    quiet()
    released = released_code()
    show(["Job", "Figure"], [*shard_figures(released), *manifest_figures(released), camera_figure()])


if __name__ == "__main__":
    main()
