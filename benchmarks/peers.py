"""Each peer's quickest way to T uniform frames at a size, from a closed file.

A peer takes (path, count, (height, width), threads), and returns the indices it chose and T x H x W x 3 frames.
It finds the number of frames itself, as its users must.
"""

import contextlib
import functools

import av
import cv2
import numpy as np
import torch
import torchcodec
from av.video.reformatter import VideoReformatter

with contextlib.suppress(ImportError):
    import decord  # After torch: the other order can crash.


def spread(length, count):
    return np.linspace(0, length - 1, count, dtype=int).tolist()


def _torchcodec(mode, resize_inside, path, count, size, threads):
    transforms = [torchcodec.transforms.Resize(size)] if resize_inside else None
    decoder = torchcodec.decoders.VideoDecoder(
        path, seek_mode=mode, num_ffmpeg_threads=threads, transforms=transforms
    )
    indices = spread(len(decoder), count)
    frames = decoder.get_frames_at(indices).data
    if not resize_inside:
        frames = torch.nn.functional.interpolate(frames, size, mode="bilinear", antialias=True)
    return indices, frames.permute(0, 2, 3, 1).numpy()


def _decord(path, count, size, threads):
    reader = decord.VideoReader(str(path), height=size[0], width=size[1], num_threads=threads)
    indices = spread(len(reader), count)
    return indices, reader.get_batch(indices).asnumpy()


def _opencv(seeks, path, count, size, threads):
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads])
    indices, frames, position = spread(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), count), [], 0
    for index in indices:
        if seeks:
            capture.set(cv2.CAP_PROP_POS_FRAMES, position := index)
        while position <= index:
            position += capture.grab() or index + 1
        frames.append(cv2.cvtColor(cv2.resize(capture.retrieve()[1], size[::-1]), cv2.COLOR_BGR2RGB))
    return indices, np.stack(frames)


def plain_pyav(path, count, size, threads, length=None):
    """Decode everything, and convert the frames wanted."""
    lenient = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    with av.open(str(path), **lenient) as container:
        stream, scaler = container.streams.video[0], VideoReformatter()
        stream.thread_type, stream.thread_count = "AUTO", threads
        if not (length := length or stream.frames):
            with av.open(str(path), **lenient) as again:
                length = sum(packet.size > 0 for packet in again.demux(video=0))
        indices = spread(length, count)
        frames = {
            number: scaler.reformat(frame, size[1], size[0], "rgb24", threads=1).to_ndarray()
            for number, frame in enumerate(container.decode(stream))
            if number in indices
        }
    return indices, np.stack([frames[index] for index in indices])


# Where a peer has two routes, the quicker one counts.
PEERS = {
    "torchcodec exact": [functools.partial(_torchcodec, "exact", inside) for inside in (True, False)],
    "torchcodec approx.": [functools.partial(_torchcodec, "approximate", inside) for inside in (True, False)],
    "decord": [_decord],
    "OpenCV": [functools.partial(_opencv, seeks) for seeks in (False, True)],
    "PyAV loop": [plain_pyav],
}
