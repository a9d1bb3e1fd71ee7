"""Small videos of made-up scenes that move as footage does, and copies of them."""

import functools

import numpy as np
from PIL import Image

import numbered

SIZE = (64, 96)
LENGTH = 50
KINDS = {
    "encoded_again": lambda frames: encode(frames, codec="mpeg4"),
    "resized": lambda frames: encode(frames.reshape(LENGTH, 32, 2, 48, 2, 3).mean((2, 4)).astype(np.uint8)),
    "letterboxed": lambda frames: encode(np.pad(frames, ((0, 0), (16, 16), (0, 0), (0, 0)))),
    "mirrored": lambda frames: encode(frames[:, :, ::-1], crf=32),
    "half_rate": lambda frames: encode(frames[::2], rate=12.5),
    "trimmed_start": lambda frames: encode(frames[10:]),
    "trimmed_end": lambda frames: encode(frames[:40]),
}


@functools.cache
def frames(seed):
    """The camera pans over blurred colours, to the left if the seed is odd, and a bright square falls."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(30, 220, (4, 8, 3), np.uint8))
    scene = np.array(coarse.resize((SIZE[1] + LENGTH, SIZE[0]), Image.BICUBIC))
    lefts = range(LENGTH)[:: (1, -1)[seed % 2]]
    video = np.stack([scene[:, left : left + SIZE[1]] for left in lefts])
    column = random.integers(10, 70)
    for number, frame in enumerate(video):
        frame[number : number + 14, column : column + 14] = 240
    return video


def encode(pictures, codec="libx264", rate=25, crf=16):
    options = {"crf": str(crf)} if codec == "libx264" else {"qmin": "12", "qmax": "12"}
    size = pictures[0].shape[:2]
    muxing = {"movflags": "faststart"}  # A file that is cut off can then still be read.
    return numbered.encode(
        "mp4",
        codec,
        len(pictures),
        rate=rate,
        size=size,
        options=options,
        muxing=muxing,
        picture=pictures.__getitem__,
    )


@functools.cache
def video(seed):
    return encode(frames(seed))


@functools.cache
def copy(seed, kind):
    return KINDS[kind](frames(seed))
