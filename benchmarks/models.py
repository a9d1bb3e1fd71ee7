"""Qwen-VL's frames, beside qwen-vl-utils on each of its quick readers.

python benchmarks/models.py
"""

import functools
import os

import peers  # noqa: F401  # isort: skip  # It chooses the FFmpeg that torchcodec loads.

import numpy as np
import torch
from qwen_vl_utils import vision_process

import sureframe

import footage
from measure import SCRATCH, laps, lead, on_cores, quiet, ratio, show, unseen

READERS = ("decord", "torchcodec")
SAMPLER = sureframe.AtFps(2, 768, pad=False, overflow="spread", min_frames=4, multiple=2)
SIZE = sureframe.PixelBudget(768 * 784, min_pixels=128 * 784)


def with_qwen(reader, path):
    vision_process.get_video_reader_backend = lambda: reader
    return vision_process.fetch_video({"video": str(path)})


def compared(decoder, name):
    path = footage.clip(name)
    calls = {reader: functools.partial(with_qwen, reader, path) for reader in READERS}
    calls["sureframe"] = lambda: decoder.sample(unseen(path), SAMPLER).frames
    assert len({call().shape for call in calls.values()}) == 1
    times = laps(calls, 5)
    leads = [ratio(times[reader], times["sureframe"]) for reader in READERS]
    return name, *map(np.median, times.values()), lead(min(leads))


if __name__ == "__main__":
    quiet()
    torch.set_num_threads(1)
    os.environ["TORCHCODEC_NUM_THREADS"] = "1"
    options = {"size": SIZE, "interpolation": "bicubic", "index_cache": SCRATCH.name}
    with on_cores(1), sureframe.Decoder(**options) as decoder:
        rows = [compared(decoder, name) for name in ("h264_256p.mp4", "h264_720p.mp4")]
    show(["Milliseconds", *(f"qwen-vl-utils on {reader}" for reader in READERS), "sureframe", "Lead"], rows)
