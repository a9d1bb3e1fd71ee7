"""What today's models ask for: Qwen-VL's frames beside qwen-vl-utils, and sound from a long file.

python benchmarks/models.py
"""

import functools
import logging
import os
import subprocess

import numpy as np
import torch

import sureframe

import footage
from measure import SCRATCH, hardware, laps, on_cores, ratio, show, unseen

os.environ["FORCE_QWENVL_VIDEO_READER"] = "decord"


def made(name, *arguments):
    if not (path := footage.FOLDER / name).exists():
        subprocess.run(["ffmpeg", "-loglevel", "error", *map(str, arguments), path], check=True)
    return path


def compared(name, ours, other, rounds=5):
    ours(), other()
    times = laps({"ours": ours, "other": other}, rounds)
    return (
        name,
        *(np.median(found) for found in times.values()),
        f"{ratio(times['ours'], times['other']):.2f}x",
    )


def beside_qwen():
    from qwen_vl_utils import fetch_video

    sampler = sureframe.AtFps(2, 768, pad=False, overflow="spread", min_frames=4, multiple=2)
    size = sureframe.PixelBudget(768 * 784, min_pixels=128 * 784)
    with sureframe.Decoder(size=size, interpolation="bicubic", index_cache=SCRATCH.name) as decoder:
        for name in ("h264_256p.mp4", "h264_720p.mp4", "h264_1080p.mp4"):
            theirs = functools.partial(fetch_video, {"video": str(path := footage.clip(name))})
            assert theirs().shape == decoder.sample(path, sampler).frames.shape
            yield compared(name, theirs, lambda path=path: decoder.sample(unseen(path), sampler), 3)


def sound():
    tone = made("tone.m4a", "-f", "lavfi", "-i", "sine=d=10")
    for suffix in ("mp4", "mkv", "ts"):
        paths = [
            made(
                f"sound_{seconds}.{suffix}",
                "-i",
                footage.looped(seconds),
                "-stream_loop",
                -1,
                "-i",
                tone,
                "-c",
                "copy",
                "-t",
                seconds,
            )
            for seconds in (3600, 60)
        ]
        for audio in (None, 16000):
            with sureframe.Decoder(size=256, audio=audio, index_cache=SCRATCH.name) as decoder:
                calls = (
                    functools.partial(decoder.sample, path, sureframe.Window(16, 4, at=0.5)) for path in paths
                )
                yield compared(f"{suffix}, audio={audio}", *calls, 9)


if __name__ == "__main__":
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    print(hardware(), "\n")
    with on_cores(1):
        show(["Clip", "qwen-vl-utils, ms", "sureframe, ms", "Lead"], beside_qwen())
        show(["A window of 2.5 s", "Of an hour, ms", "Of a minute, ms", "Ratio"], sound())
