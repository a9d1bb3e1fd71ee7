"""Epochs with a warm index and running workers, beside torchcodec and decord in a DataLoader, on all cores.

python benchmarks/warm_epochs.py
"""

import functools
import itertools
import logging
import random
import tempfile
import time

import numpy as np
import structlog
import torch
from torch.utils.data import DataLoader
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

import sureframe

import footage
from measure import CPUS, SCRATCH, hardware, laps, ratio, show, unseen
from peers import decord, spread

FRAMES, STRIDE, BATCH, ROUNDS = 16, 4, 8, 5


def ucf_like():
    return [
        footage.clip(f"ucf_{name}.avi", (name, "mpeg4", (240, 320), 180, 12))
        for name in ("bikes", "bigbuckbunny")
    ]


def kinetics_like():
    names = ("bikes", "bigbuckbunny")
    return [footage.clip(f"epoch_{name}_256p.mp4", (name, "libx264", 256, 250, None)) for name in names]


def uniform(length):
    return spread(length, FRAMES)


def window(length):
    start = random.randrange(length - (FRAMES - 1) * STRIDE)
    return list(range(start, start + FRAMES * STRIDE, STRIDE))


def with_torchcodec(mode, path, choose):
    decoder = VideoDecoder(path, seek_mode=mode, num_ffmpeg_threads=1)
    return decoder.get_frames_at(choose(len(decoder))).data


def with_decord(path, choose):
    reader = decord.VideoReader(str(path), num_threads=1)
    return torch.from_numpy(reader.get_batch(choose(len(reader))).asnumpy()).permute(0, 3, 1, 2)


PEERS = {
    "torchcodec exact": functools.partial(with_torchcodec, "exact"),
    "torchcodec approx.": functools.partial(with_torchcodec, "approximate"),
    "decord": with_decord,
}
# The clips, how many make an epoch, then sureframe's sampler and options, and the peers' sampler and transform.
JOBS = {
    "MPEG-4, 16 uniform frames at 320x240": (
        ucf_like,
        240,
        FRAMES,
        {"size": (240, 320)},
        uniform,
        v2.Identity(),
    ),
    "MPEG-4, the same resized to 128 and cropped to 112": (
        ucf_like,
        240,
        FRAMES,
        {"size": 128, "crop": 112},
        uniform,
        v2.Compose([v2.Resize(128), v2.CenterCrop(112)]),
    ),
    "H.264, a random window of 16 x 4 and a random resized crop to 224": (
        kinetics_like,
        64,
        sureframe.Window(FRAMES, STRIDE),
        {"crop": sureframe.RandomResizedCrop(224, flip=0.5)},
        window,
        v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]),
    ),
}


class NextRows:
    """Each epoch takes rows that no earlier one read, as in a dataset far too large to keep files open."""

    def __init__(self, count):
        self._count, self._rows = count, itertools.count()

    def __len__(self):
        return self._count

    def __iter__(self):
        return iter(self.rows)

    def advance(self):
        self.rows = list(itertools.islice(self._rows, self._count))


def epoch_of(loader, rows):
    def epoch():
        rows.advance()
        assert sum(map(len, loader)) == len(rows)

    epoch()
    return epoch


def compare(clips, count, sampler, options, choose, transform):
    paths = [str(unseen(clip)) for clip in itertools.islice(itertools.cycle(clips()), count * (ROUNDS + 1))]
    with sureframe.Decoder(index_cache=SCRATCH.name) as indexer:
        for path in paths:
            indexer.probe(path)

    def collate(read, batch):
        return torch.utils.data.default_collate([transform(read(path, choose)) for path in batch])

    calls = {}
    for name, read in PEERS.items():
        how = {
            "num_workers": len(CPUS),
            "persistent_workers": True,
            "collate_fn": functools.partial(collate, read),
        }
        calls[name] = epoch_of(DataLoader(paths, BATCH, sampler=(rows := NextRows(count)), **how), rows)
    with sureframe.VideoDataset(
        paths, sampler, index_cache=SCRATCH.name, on_error="raise", **options
    ) as dataset:
        calls["sureframe"] = epoch_of(
            sureframe.VideoLoader(dataset, BATCH, sampler=(rows := NextRows(count))), rows
        )
        times = laps(calls, ROUNDS)
    lead = min(ratio(times[name], times["sureframe"]) for name in PEERS)
    return *(1000 * count / np.median(times[name]) for name in ("sureframe", *PEERS)), f"{lead:.2f}x"


def with_frame_cache(clips, count, options):
    paths, seconds, kept = [str(unseen(clip)) for clip in clips() * (count // 2)], [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        sureframe.VideoDataset(
            paths, FRAMES, index_cache=SCRATCH.name, frame_cache=folder, **options
        ) as dataset,
    ):
        loader = sureframe.VideoLoader(dataset, BATCH)
        dataset.decoder.sample_batch(
            clips(), 1
        )  # So that the workers' start is not held against the first epoch.
        for _ in range(2):
            started = time.perf_counter()
            kept.append([batch.frames for number, batch in enumerate(loader) if number % 10 == 0])
            seconds.append(time.perf_counter() - started)
    is_same = torch.cat(kept[0]).equal(torch.cat(kept[1]))
    return (
        count / seconds[0],
        count / seconds[1],
        f"{seconds[0] / seconds[1]:.1f}x",
        "same" if is_same else "DIFFERENT",
    )


if __name__ == "__main__":
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    torch.set_num_threads(1)
    print(f"{hardware()}\nClips a second, in batches of {BATCH}.\n")
    show(["Job", "sureframe", *PEERS, "Lead"], ((name, *compare(*job)) for name, job in JOBS.items()))
    cases = {
        "H.264, 16 frames at 224x224": (kinetics_like, 320, {"size": 256, "crop": 224}),
        "MPEG-4, 16 frames at 112x112": (ucf_like, 960, {"size": 128, "crop": 112}),
    }
    header = ["With `frame_cache`", "First epoch", "Second epoch", "Ratio", "Bytes"]
    show(header, ((name, *with_frame_cache(*case)) for name, case in cases.items()))
