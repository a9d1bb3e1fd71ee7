"""Shows what each sample costs when an input has ten times the row groups, members or columns.

    python benchmarks/wide_inputs.py

Times are of this process's CPU, with decoding in it. The clips are tiny, so that the input's share shows.
"""

import csv
import io
import random
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

import sureframe

from measure import FIXTURES, show

sys.path.insert(0, str(FIXTURES))
import numbered

SAMPLES = 100
ROUNDS = 3
CLIPS = [numbered.encode(frames=8, clip=clip, size=(48, 64)) for clip in range(16)]


def video(row):
    """Each differs from all others, so that compression can't shrink the rows together."""
    padding = random.Random(row).randbytes(8192)
    return CLIPS[row % len(CLIPS)] + (8 + len(padding)).to_bytes(4) + b"free" + padding


def row_groups(folder, count):
    table = pyarrow.table({"video": list(map(video, range(2 * count))), "label": range(2 * count)})
    pyarrow.parquet.write_table(table, folder / "a.parquet", row_group_size=2)
    return folder / "a.parquet"


def parquet_columns(folder, count):
    columns = {"video": list(map(video, range(SAMPLES)))} | {f"c{n}": range(SAMPLES) for n in range(count)}
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "a.parquet", row_group_size=2)
    return folder / "a.parquet"


def members(mode):
    def make(folder, count):
        with tarfile.open(folder / "a.tar", mode) as tar:
            for row in range(count // 2):
                for name, data in ((f"{row}.mp4", video(row)), (f"{row}.cls", b"%d" % row)):
                    member = tarfile.TarInfo(name)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        return folder / "a.tar"

    return make


def csv_columns(folder, count):
    with (folder / "a.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", *(f"c{column}" for column in range(count))])
        for row in range(SAMPLES):
            (folder / f"{row}.mp4").write_bytes(video(row))
            writer.writerow([f"{row}.mp4", *range(count)])
    return folder / "a.csv"


def measured(make, count):
    """The median milliseconds to list the input, and for one sample, at that size and at ten times it."""
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        paths = [make(Path(small), count), make(Path(large), 10 * count)]
        listing = [[], []]
        sampling = [[], []]
        for turn in range(ROUNDS):
            for size, path in enumerate(paths):
                started = time.process_time()
                # The sampler takes the row, so that every column is kept.
                dataset = sureframe.VideoDataset(
                    path,
                    lambda info, row: [4],
                    size=(48, 64),
                    on_error="raise",
                    isolate=False,
                    index_cache=False,
                )
                listing[size].append(1000 * (time.process_time() - started))
                rows = random.Random(turn).sample(range(len(dataset)), SAMPLES)
                started = time.process_time()
                with dataset:
                    for row in rows:
                        dataset[row]
                sampling[size].append(1000 * (time.process_time() - started) / SAMPLES)
        return np.median(listing, axis=1), np.median(sampling, axis=1)


def main():
    cases = [
        ("Parquet row groups", row_groups, 500),
        ("Parquet columns", parquet_columns, 200),
        ("Members of a tar", members("w"), 1000),
        ("Members of a gzip tar", members("w:gz"), 1000),
        ("CSV columns", csv_columns, 500),
    ]
    rows = []
    for name, make, count in cases:
        listing, sample = measured(make, count)
        counts = f"{count:,} and {10 * count:,}"
        times = f"{sample[0]:.2f} and {sample[1]:.2f}"
        rows.append([name, counts, times, f"{sample[1] / sample[0]:.2f}x", f"{listing[1] / listing[0]:.1f}x"])
    show(["Input", "Counts", "ms a sample", "Ratio", "Ratio of the time to list"], rows)


if __name__ == "__main__":
    main()
