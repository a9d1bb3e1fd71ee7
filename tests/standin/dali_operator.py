"""Imitates DALI 2.4's GPU video operator on the stand-in driver, faults included, as its source describes it.

It decodes on a thread of its own, and hands each packet to the driver's parser. Each picture that comes out takes
the oldest timestamp that is waiting. So after a dropped picture the later ones shift, and the last frame's memory
is left as it was. It converts all video as BT.601, with chroma centred at 127.5.
"""

import contextlib
import ctypes
import io
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import torch
from av.codec.hwaccel import HWAccel

from sureframe.backends.cuda import driver

HAS_TIMESTAMP = 2
BT601 = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]], np.float32)


class Pipeline:
    def __init__(self, gpu):
        self._gpu = gpu
        self._thread = ThreadPoolExecutor(1)
        self._memory = torch.zeros(0, dtype=torch.uint8)

    def run(self, video, frames):
        decoded, timestamps = self._thread.submit(self._decode, video[0].tobytes(), frames[0]).result()
        shape = (len(frames[0]), *next(iter(decoded.values())).shape)
        if self._memory.numel() < np.prod(shape):
            self._memory = torch.zeros(np.prod(shape), dtype=torch.uint8)
        output = self._memory[: np.prod(shape)].view(shape)
        for slot, number in enumerate(frames[0]):
            if timestamps[number] in decoded:
                output[slot] = torch.from_numpy(decoded[timestamps[number]])
        return ([output],)

    def _decode(self, data, numbers):
        """The RGB pictures by timestamp, and all the timestamps in display order."""
        with driver.on_gpu(self._gpu), av.open(io.BytesIO(data)) as container:
            found = container.streams.video[0].codec_context
            hwaccel = HWAccel("cuda", 0, False, {"primary_ctx": "0", "current_ctx": "1"}, is_hw_owned=True)
            decoder = av.CodecContext.create(found.name, "r", hwaccel)
            decoder.extradata, decoder.pix_fmt, decoder.thread_count = found.extradata, found.pix_fmt, 1
            packets = [packet for packet in container.demux() if packet.size]
            waiting = [packet.pts for packet in packets]
            assert max(waiting) < 1 << 31, "DALI keeps timestamps in an int"
            planes = {}
            for position, packet in enumerate(packets):
                _parse(packet.pts)
                packet.pts = position
                planes |= _pictures(decoder, packet)
            planes |= _pictures(decoder, None)
            wanted = {sorted(waiting)[number] for number in numbers} | {waiting[0]}
            decoded = {
                timestamp: _rgb(*planes[position], full_range=found.color_range == 2)
                for timestamp, position in zip(waiting, sorted(planes), strict=False)
                if timestamp in wanted
            }
        return decoded, sorted(waiting)


def _parse(timestamp):
    """The stand-in has no parser, so this call only shows the packet's timestamp to whatever stands before it."""
    packet = (ctypes.c_long * 4)(HAS_TIMESTAMP, 0, 0, timestamp)
    ctypes.CDLL("libnvcuvid.so.1").cuvidParseVideoData(None, packet)


def _pictures(decoder, packet):
    found = {}
    with contextlib.suppress(av.FFmpegError):
        for frame in decoder.decode(packet):
            rows = (frame.height, frame.height // 2)
            found[frame.pts] = [
                np.frombuffer(ctypes.string_at(plane.buffer_ptr, count * plane.line_size), np.uint8).reshape(
                    count, -1
                )[:, : frame.width]
                for plane, count in zip(frame.planes, rows, strict=True)
            ]
    return found


def _rgb(luma, chroma, *, full_range):
    chroma = chroma.reshape(len(chroma), -1, 2).repeat(2, 0).repeat(2, 1)
    centred = np.dstack([luma, chroma]).astype(np.float32) - np.float32([0, 127.5, 127.5])
    if not full_range:
        centred = (centred - np.float32([255 / 16, 0, 0])) * np.float32([255 / 219, 255 / 224, 255 / 224])
    return (centred @ BT601.T).round().clip(0, 255).astype(np.uint8)
