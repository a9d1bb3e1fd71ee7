"""What repeats, copies made for sampling and the frame cache save in an epoch of Kinetics, on all cores.

python benchmarks/doing_less.py
"""

import contextlib
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch

import sureframe

import footage
from measure import SCRATCH, laps, quiet, ratio, show, unseen

ROWS = 96
ROUNDS = 5
BATCH = 8
WINDOWS = {"sampler": sureframe.Window(16, 4), "crop": sureframe.RandomResizedCrop(224, flip=0.5)}
FIXED = {"sampler": 16, "size": 256, "crop": 224}


def copies(clips, folder, **options):
    sureframe.prepare(clips, folder, **options)
    return [next(Path(folder).rglob(clip.name)) for clip in clips]


def decibels(original, copy):
    """The PSNR of 24 frames in RGB."""
    theirs = sureframe.sample(copy, 24).frames.float()
    ours = sureframe.sample(original, 24, size=theirs.shape[2:], fit="stretch").frames.float()
    return float(10 * torch.log10(255**2 / (ours - theirs).square().mean()))


def cost_of(clips, made):
    quality = [decibels(*pair) for pair in zip(clips, made, strict=True)]
    size = sum(path.stat().st_size for path in made) / sum(path.stat().st_size for path in clips)
    return f"{min(quality):.1f} to {max(quality):.1f} dB, {size:.1f}x the size"


def epoch_of(stack, clips, options, repeats=1):
    """A function that runs an epoch of as many samples as any other. The first is run here."""
    paths = [str(unseen(clip)) for clip in itertools.islice(itertools.cycle(clips), ROWS)]
    dataset = stack.enter_context(sureframe.VideoDataset(paths, index_cache=SCRATCH.name, **options))
    loader = sureframe.VideoLoader(dataset, BATCH, shuffle=True, repeats=repeats)

    def epoch():
        assert sum(map(len, loader)) == repeats * ROWS

    epoch()
    return epoch


def main():
    clips = footage.dataset("Kinetics")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        usual = copies(clips, f"{folder}/usual")
        quick = copies(clips, f"{folder}/quick", fast_read=True)
        epochs = {
            "windows": epoch_of(stack, clips, WINDOWS),
            "repeats": epoch_of(stack, clips, WINDOWS, repeats=4),
            "usual": epoch_of(stack, usual, WINDOWS),
            "quick": epoch_of(stack, quick, WINDOWS),
            "fixed": epoch_of(stack, clips, FIXED),
            "cached": epoch_of(stack, clips, {**FIXED, "frame_cache": f"{folder}/frames"}),
        }
        times = laps(epochs, ROUNDS)
        times["repeats"] = np.divide(times["repeats"], 4)
        cases = [
            ("`repeats=4`", "windows", "repeats", "A quarter as many videos in as many steps"),
            ("Copies from `prepare`", "windows", "usual", cost_of(clips, usual)),
            ("Copies from `prepare --fast-read`", "windows", "quick", cost_of(clips, quick)),
            ("A frame cache's second epoch, of 16 uniform frames", "fixed", "cached", "2.4 MB a clip"),
        ]
    rows = [(name, f"{ratio(times[base], times[own]):.1f}x", cost) for name, base, own, cost in cases]
    show(["Kinetics", "Speed", "Cost"], rows)


if __name__ == "__main__":
    quiet()
    torch.set_num_threads(1)
    main()
