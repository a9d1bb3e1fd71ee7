"""Qwen-VL's frames, beside qwen-vl-utils.

python benchmarks/models.py
"""

import functools
import os

import numpy as np
import torch

import sureframe

import footage
from measure import SCRATCH, laps, lead, on_cores, quiet, ratio, show, unseen

os.environ["FORCE_QWENVL_VIDEO_READER"] = "decord"


def compared(name, theirs, ours, rounds):
    times = laps({"theirs": theirs, "ours": ours}, rounds)
    return (
        name,
        *(np.median(found) for found in times.values()),
        lead(ratio(times["theirs"], times["ours"])),
    )


def beside_qwen():
    from qwen_vl_utils import fetch_video

    sampler = sureframe.AtFps(2, 768, pad=False, overflow="spread", min_frames=4, multiple=2)
    size = sureframe.PixelBudget(768 * 784, min_pixels=128 * 784)
    with sureframe.Decoder(size=size, interpolation="bicubic", index_cache=SCRATCH.name) as decoder:
        for name in ("h264_256p.mp4", "h264_720p.mp4"):
            theirs = functools.partial(fetch_video, {"video": str(path := footage.clip(name))})
            assert theirs().shape == decoder.sample(path, sampler).frames.shape
            yield compared(name, theirs, lambda path=path: decoder.sample(unseen(path), sampler), 3)


if __name__ == "__main__":
    quiet()
    torch.set_num_threads(1)
    with on_cores(1):
        show(["Milliseconds", "qwen-vl-utils", "sureframe", "Lead"], beside_qwen())
