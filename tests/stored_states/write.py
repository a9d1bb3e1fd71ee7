"""Loaders whose states a release has saved here, with the batches that followed each.

Run this file on a release's code to record it: python tests/stored_states/write.py tests/stored_states/VERSION.json
"""

import itertools
import json
import sys
from pathlib import Path

import torch
from torch.utils.data import Subset, WeightedRandomSampler

import sureframe

VIDEOS = Path(__file__).parents[2] / "fixtures" / "videos" / "good"


def dataset(bad=(), **options):
    """Twelve rows. Bytes have the same name on every machine."""
    good = [(VIDEOS / name).read_bytes() for name in ("h264.mp4", "mpeg4.avi", "vp9.webm")]
    rows = [(b"<html>" if row in bad else good[row % 3], row) for row in range(12)]
    return sureframe.VideoDataset(rows, sureframe.Window(2), size=(16, 16), isolate=False, **options)


def weighted():
    return WeightedRandomSampler(range(1, 13), 14, generator=torch.Generator().manual_seed(5))


LOADERS = {
    "default seed": lambda: sureframe.VideoLoader(dataset(), 5, shuffle=True),
    "no seed": lambda: sureframe.VideoLoader(dataset(seed=None), 5, shuffle=True, drop_last=True),
    "bad files": lambda: sureframe.VideoLoader(dataset((2, 7), seed=3), 4, True, seed=5, max_failures=1),
    "in sequence": lambda: sureframe.VideoLoader(dataset((2, 7)), 4, max_failures=1),
    "repeats": lambda: sureframe.VideoLoader(Subset(dataset(), [3, 3, 9, 1, 3, 9]), 2, shuffle=True),
    "sampler": lambda: sureframe.VideoLoader(dataset(), 4, sampler=weighted()),
    "sampler, bad files": lambda: sureframe.VideoLoader(
        dataset((9, 11)), 4, sampler=weighted(), max_failures=1
    ),
    "batch sampler": lambda: sureframe.VideoLoader(
        dataset(seed=None), batch_sampler=[[5], [0, 1, 5], [11, 2]]
    ),
}


def described(batches):
    return [
        {name: getattr(batch, name).tolist() for name in ("ids", "indices", "replaced")} for batch in batches
    ]


def record(make):
    loader = make()
    loader.set_epoch(2)
    batches = iter(loader)
    list(itertools.islice(batches, 1))
    return {"state": loader.state_dict(), "rest": described(batches), "last state": loader.state_dict()}


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(record(make))}" for name, make in LOADERS.items())
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
