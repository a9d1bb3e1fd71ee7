"""Two neighbouring frames at random from 4 files, in batches of 32, beside torchcodec with its decoders kept open.

python benchmarks/small_reads.py
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torchcodec.decoders import VideoDecoder

import sureframe

import footage
from measure import CPUS, SCRATCH, hardware, laps, on_cores, ratio, show

FILES, FRAMES, BATCH, BATCHES = 4, 3000, 32, 10


def files(size):
    clip = footage.clip(f"robot_{size[0]}.mp4", ("bikes", "libx264", size, FRAMES, 2))
    return [shutil.copy(clip, Path(SCRATCH.name, f"{size[0]}_{number}.mp4")) for number in range(FILES)]


def draws(rng):
    return [
        list(zip(*rng.integers((FILES, FRAMES - 1), size=(BATCH, 2)).T.tolist(), strict=True))
        for _ in range(BATCHES)
    ]


def compare(size, cores):
    """torchcodec gets a thread for each core, each with its own open decoders."""
    paths, rng = files(size), np.random.default_rng(0)
    opened = [[VideoDecoder(path, num_ffmpeg_threads=1) for path in paths] for _ in range(cores)]

    def read_share(decoders, rows):
        return [decoders[file].get_frames_at([frame, frame + 1]).data for file, frame in rows]

    def peer(rows):
        if cores == 1:
            return torch.stack(read_share(opened[0], rows))
        shares = [rows[part * BATCH // cores : (part + 1) * BATCH // cores] for part in range(cores)]
        return torch.stack([clip for share in pool.map(read_share, opened, shares) for clip in share])

    def ours(rows):
        return decoder.sample_batch(
            [paths[file] for file, _ in rows], [[at, at + 1] for _, at in rows]
        ).frames

    def each_batch(read):
        for rows in draws(rng):
            read(rows)

    with (
        on_cores(cores),
        ThreadPoolExecutor(cores) as pool,
        sureframe.Decoder(workers=cores, index_cache=SCRATCH.name) as decoder,
    ):
        rows = draws(rng)[0]
        assert (ours(rows).float() - peer(rows)).abs().mean() < 1.5
        times = laps({"ours": lambda: each_batch(ours), "peer": lambda: each_batch(peer)}, 5, 5)
    rates = [1000 * BATCH * BATCHES / np.median(times[name]) for name in ("peer", "ours")]
    return f"{size[1]}x{size[0]}", cores, *rates, f"{ratio(times['peer'], times['ours']):.2f}x"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(hardware(), "\n")
    rows = (compare(size, cores) for size in ((480, 640), (96, 96)) for cores in sorted({1, len(CPUS)}))
    show(["Frames", "Cores", "torchcodec, reads/s", "sureframe, reads/s", "Ratio"], rows)
