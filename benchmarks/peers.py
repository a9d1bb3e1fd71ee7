"""Each peer's ways to read some frames of a closed file.

A route takes (path, choose, size, threads), and returns the indices and T x 3 x H x W frames. ``choose`` gives the
indices for a number of frames, which the route must find itself, as its users must. A size of None scales nothing.
"""

import contextlib
import ctypes
import functools
import importlib.util
from pathlib import Path

CURRENT_FFMPEG = Path(__file__).parent.parent / ".venv-ffmpeg" / "lib"
"""`make figures` puts conda-forge's FFmpeg here. A distribution's older one would slow torchcodec."""


def _preload():
    """A library that is loaded already is found by its name, so nothing depends on LD_LIBRARY_PATH."""
    for name in ("avutil", "swresample", "swscale", "avcodec", "avformat", "avfilter", "avdevice"):
        for path in CURRENT_FFMPEG.glob(f"lib{name}.so"):
            ctypes.CDLL(path)
    # video_reader-rs's wheel has this library, but can't find it.
    packages = Path(importlib.util.find_spec("video_reader").origin).parent.parent
    for path in packages.glob("video_reader_rs.libs/libsharpyuv*"):
        ctypes.CDLL(path)


_preload()

import av
import cv2
import numpy as np
import torch
import torchcodec
from av.video.reformatter import VideoReformatter
from video_reader import PyVideoReader

with contextlib.suppress(ImportError):
    import decord  # After torch: the other order can crash.


def spread(length, count):
    return np.linspace(0, length - 1, count, dtype=int).tolist()


def uniform(count):
    return functools.partial(spread, count=count)


def _channels_first(frames):
    return torch.from_numpy(frames).permute(0, 3, 1, 2)


def with_torchcodec(mode, path, choose, size, threads, transforms=()):
    if size is not None:
        transforms = [*transforms, torchcodec.transforms.Resize(size)]
    decoder = torchcodec.decoders.VideoDecoder(
        path, seek_mode=mode, num_ffmpeg_threads=threads, transforms=transforms or None
    )
    indices = choose(len(decoder))
    return indices, decoder.get_frames_at(indices).data


def _decord(path, choose, size, threads):
    height, width = size or (-1, -1)
    reader = decord.VideoReader(str(path), height=height, width=width, num_threads=threads)
    indices = choose(len(reader))
    return indices, _channels_first(reader.get_batch(indices).asnumpy())


def _video_reader(is_sequential, path, choose, size, threads):
    height, width = size or (None, None)
    reader = PyVideoReader(
        str(path), threads=threads, target_height=height, target_width=width, log_level="quiet"
    )
    indices = choose(len(reader))
    return indices, _channels_first(reader.get_batch(indices, with_fallback=is_sequential))


def _opencv(seeks, path, choose, size, threads):
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads])
    indices = choose(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
    frames = []
    position = 0
    for index in indices:
        if seeks:
            position = index
            capture.set(cv2.CAP_PROP_POS_FRAMES, index)
        while position <= index and capture.grab():
            position += 1
        frame = capture.retrieve()[1]
        if size is not None:
            frame = cv2.resize(frame, size[::-1])
        frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
    return indices, _channels_first(np.stack(frames))


def plain_pyav(path, choose, size, threads, length=None):
    """Decode everything, and convert the frames wanted."""
    lenient = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    height, width = size or (None, None)
    with av.open(str(path), **lenient) as container:
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        stream.thread_count = threads
        length = length or stream.frames
        if not length:
            with av.open(str(path), **lenient) as again:
                length = sum(packet.size > 0 for packet in again.demux(video=0))
        indices = choose(length)
        scaler = VideoReformatter()
        frames = {
            number: scaler.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
            for number, frame in enumerate(container.decode(stream))
            if number in indices
        }
    return indices, _channels_first(np.stack([frames[index] for index in indices]))


def _scaled_afterwards(route, path, choose, size, threads):
    indices, frames = route(path, choose, None, threads)
    if size is not None:
        frames = torch.nn.functional.interpolate(frames, size, mode="bilinear", antialias=True)
    return indices, frames


PEERS = {
    "torchcodec": [functools.partial(with_torchcodec, mode) for mode in ("approximate", "exact")],
    "video_reader-rs": [functools.partial(_video_reader, is_sequential) for is_sequential in (False, True)],
    "decord": [_decord],
    "OpenCV": [functools.partial(_opencv, seeks) for seeks in (True, False)],
}


def routes(name, *, scaling):
    """All of a peer's routes. The quickest that gives the right frames counts."""
    if not scaling or name == "OpenCV":
        return PEERS[name]
    return [*PEERS[name], *(functools.partial(_scaled_afterwards, route) for route in PEERS[name])]


def is_right(call, indices, expected):
    """Resize filters differ, so a frame need only be nearer its own truth than any other's, and near."""
    try:
        chosen, frames = call()
    except Exception:
        return False
    if chosen != indices or frames.shape != expected.shape:
        return False
    found = torch.nn.functional.avg_pool2d(frames.float(), 8)
    truth = torch.nn.functional.avg_pool2d(expected.float(), 8)
    distances = torch.cdist(found.flatten(1), truth.flatten(1), p=1) / found[0].numel()
    return bool((distances.diag() < torch.clamp(distances.min(1).values + 0.2, max=6)).all())
