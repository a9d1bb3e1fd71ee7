"""Epochs with a warm index and running workers, beside each peer in a DataLoader, on all cores.

python benchmarks/epochs.py [WORD]

With a word, only the jobs whose names have it are run.
"""

import functools
import itertools
import random
import sys
import time
from dataclasses import dataclass

# This comes first, since it chooses the FFmpeg that torchcodec loads.
from peers import PEERS, cv2, is_right, plain_pyav, routes, torchcodec, uniform, with_torchcodec  # isort: skip

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import sureframe

import footage
from measure import CPUS, SCRATCH, in_child, laps, lead, quiet, ratio, show, unseen

FRAMES = 16
STRIDE = 4
BATCH = 8
ROUNDS = 5
CROP = (224, 224)
WINDOWS = sureframe.Window(FRAMES, STRIDE)
RANDOM_CROP = sureframe.RandomResizedCrop(224, flip=0.5)


@dataclass(frozen=True)
class Job:
    dataset: str
    rows: int
    """In one round."""
    size: tuple[int, int] | None = None
    """With a size, uniform frames are scaled to it. Without one, a random window gets a random crop."""

    @property
    def clips(self):
        if self.dataset == "VP9":
            return [footage.clip("vp9_360p.webm")]
        return footage.dataset(self.dataset)

    def fixed_choice(self, length):
        if self.size:
            return uniform(FRAMES)(length)
        return window(length, random.Random(0))


JOBS = {
    "Kinetics, windows": Job("Kinetics", 64),
    "UCF101, uniform frames": Job("UCF101", 192, (128, 170)),
    "UCF101, windows": Job("UCF101", 192),
    "HMDB51, uniform frames": Job("HMDB51", 192, (128, 170)),
    "VP9, windows": Job("VP9", 32),
}


def window(length, rng=random):
    start = rng.randrange(length - (FRAMES - 1) * STRIDE)
    return list(range(start, start + FRAMES * STRIDE, STRIDE))


def scaled(size, route, path):
    return route(path, uniform(FRAMES), size, 1)[1]


_CROP_AND_FLIP = v2.Compose([v2.RandomResizedCrop(CROP), v2.RandomHorizontalFlip()])


def cropped(route, path):
    return _CROP_AND_FLIP(route(path, window, None, 1)[1])


def cropped_inside(mode, shape, path):
    """torchcodec's own transforms. It is told the video's shape for nothing."""
    box = v2.RandomResizedCrop(CROP).make_params([torch.empty(0, *shape)])
    crop = torchcodec.transforms.RandomCrop((box["height"], box["width"]))
    frames = with_torchcodec(mode, path, window, CROP, 1, [crop])[1]
    return v2.RandomHorizontalFlip()(frames)


@functools.cache
def truth(job, path):
    length = sureframe.probe(path, isolate=False).num_frames
    return plain_pyav(path, job.fixed_choice, job.size, 1, length)


def gives_right_frames(route, job):
    return all(
        is_right(functools.partial(route, path, job.fixed_choice, job.size, 1), *truth(job, path))
        for path in job.clips
    )


def cpu_seconds(read, clips):
    """The least of three tries, on the same draws."""
    times = []
    for _ in range(3):
        random.seed(0)
        torch.manual_seed(0)
        started = time.process_time()
        for path in clips * 2:
            read(path)
        times.append(time.process_time() - started)
    return min(times)


def quickest_read(name, job):
    """The peer's quickest function from a path to frames, and whether they are right. None if all fail."""
    reads = {True: [], False: [], None: []}
    for route in routes(name, scaling=bool(job.size)):
        verdict = in_child(functools.partial(gives_right_frames, route, job), 20)
        if job.size:
            reads[verdict].append(functools.partial(scaled, job.size, route))
        else:
            reads[verdict].append(functools.partial(cropped, route))
    if name == "torchcodec" and not job.size and reads[True]:
        info = sureframe.probe(job.clips[0], isolate=False)
        for mode in ("approximate", "exact"):
            reads[True].append(functools.partial(cropped_inside, mode, (info.height, info.width)))
    finishing = [
        read
        for read in reads[True] or reads[False]
        if in_child(lambda read=read: [read(path) for path in job.clips], 20)
    ]
    if not finishing:
        return None, False
    return min(finishing, key=lambda read: cpu_seconds(read, job.clips)), bool(reads[True])


class NextRows:
    """Each epoch takes rows that no earlier one read, as in a dataset far too large to keep files open."""

    def __init__(self, count):
        self._count = count
        self._rows = itertools.count()

    def __len__(self):
        return self._count

    def __iter__(self):
        return iter(self.rows)

    def advance(self):
        self.rows = list(itertools.islice(self._rows, self._count))


def epoch_of(loader, rows):
    """A function that runs one epoch. The first is run here, and starts the workers."""

    def epoch():
        rows.advance()
        assert sum(map(len, loader)) >= len(rows)

    epoch()
    return epoch


def indexed_names(clips, count):
    paths = [str(unseen(clip)) for clip in itertools.islice(itertools.cycle(clips), count)]
    with sureframe.Decoder(index_cache=SCRATCH.name) as indexer:
        for path in paths:
            indexer.probe(path)
    return paths


def peer_epoch(read, paths, count):
    def collate(batch):
        return torch.utils.data.default_collate([read(path) for path in batch])

    rows = NextRows(count)
    loader = DataLoader(
        paths, BATCH, sampler=rows, num_workers=len(CPUS), persistent_workers=True, collate_fn=collate
    )
    return epoch_of(loader, rows)


def compare(job):
    paths = indexed_names(job.clips, job.rows * (ROUNDS + 1))
    for path in job.clips:
        truth(job, path)  # The children that try the peers inherit it.
    calls = {}
    marks = {}
    for name in PEERS:
        read, has_right_frames = quickest_read(name, job)
        if read is not None:
            calls[name] = peer_epoch(read, paths, job.rows)
            marks[name] = "" if has_right_frames else " (wrong)"
    sampler = WINDOWS
    options = {"crop": RANDOM_CROP}
    if job.size:
        sampler = FRAMES
        options = {"size": job.size, "fit": "stretch"}
    with sureframe.VideoDataset(
        paths, sampler, index_cache=SCRATCH.name, on_error="raise", **options
    ) as dataset:
        rows = NextRows(job.rows)
        calls["sureframe"] = epoch_of(sureframe.VideoLoader(dataset, BATCH, sampler=rows), rows)
        times = laps(calls, ROUNDS)
    cells = {name: f"{1000 * job.rows / np.median(times[name]):.0f}{marks.get(name, '')}" for name in times}
    least = min(ratio(times[name], times["sureframe"]) for name in marks)
    return *(cells.get(name, "-") for name in ("sureframe", *PEERS)), lead(least)


if __name__ == "__main__":
    quiet()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    word = "".join(sys.argv[1:])
    found = ((name, *compare(job)) for name, job in JOBS.items() if word in name)
    show(["Clips a second", "sureframe", *PEERS, "Lead"], found)
