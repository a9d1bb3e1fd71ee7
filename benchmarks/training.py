"""How long a training step waits for its batch, and tar shards against loose files.

python benchmarks/training.py
"""

import shutil
import tarfile
import time
from pathlib import Path

import numpy as np
import torch
from torchvision.transforms import v2

import sureframe

import footage
from measure import SCRATCH, hardware, laps, ratio, show

STEP, ROWS = 0.3, 120
"""A step sleeps, as a thread that waits for a GPU does."""
CLIP = "loop.mp4", ("bikes", "libx264", 256, 250, 50)


def waits(workers):
    transform = v2.Compose(
        [v2.RandAugment(), v2.ColorJitter(0.4, 0.4, 0.4), v2.ToDtype(torch.float32, scale=True)]
    )
    options = {"crop": sureframe.RandomResizedCrop(224), "transform": transform, "index_cache": SCRATCH.name}
    dataset = sureframe.VideoDataset([footage.clip(*CLIP)] * ROWS, sureframe.Window(16, stride=2), **options)
    found = []
    with sureframe.VideoLoader(dataset, 4, transform_workers=workers) as loader:
        asked = time.perf_counter()
        for _ in loader:
            found.append(time.perf_counter() - asked)
            time.sleep(STEP)
            asked = time.perf_counter()
    return 1000 * np.mean(found[1:]), f"{np.mean(found[1:]) / STEP:.1%}", 1000 * found[0]


def shards_over_loose(path):
    (folder := Path(SCRATCH.name, path.stem)).mkdir()
    for row in range(ROWS):
        with tarfile.open(Path(SCRATCH.name, f"{path.stem}-{row % 4}.tar"), "a") as tar:
            tar.add(shutil.copy(path, folder / f"{row}{path.suffix}"), f"{row}{path.suffix}")
    loaders = {
        name: sureframe.VideoLoader(
            sureframe.VideoDataset(source, sureframe.Window(8), crop=224, index_cache=SCRATCH.name), 8, True
        )
        for name, source in (("loose", folder), ("shards", f"{folder}-{{0..3}}.tar"))
    }
    times = laps({name: lambda loader=loader: sum(1 for _ in loader) for name, loader in loaders.items()}, 10)
    loose, shards = (found[1:] for found in times.values())
    return (
        path.name,
        1000 * ROWS / np.median(loose),
        1000 * ROWS / np.median(shards),
        f"{ratio(loose, shards):.2f}x",
    )


if __name__ == "__main__":
    print(hardware(), "\n")
    torch.set_num_threads(1)
    show(
        ["transform_workers", "Wait, ms", "Of a step", "First batch, ms"], ((n, *waits(n)) for n in (0, 1, 2))
    )
    clips = footage.clip(*CLIP), footage.clip("mpeg4_240p.avi")
    show(["Clip", "Loose, clips/s", "Shards, clips/s", "Shards over loose"], map(shards_over_loose, clips))
