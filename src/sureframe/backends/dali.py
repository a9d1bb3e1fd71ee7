"""DALI's ``fn.decoders.video``, on NVDEC or on its CPU operator.

DALI never seeks, trusts the header's frame count, and returns unwritten memory for frames that it
can't read. So it is given only packets that the index has checked, in a container written here.
"""

from __future__ import annotations

import ctypes
import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from sureframe.backends import cuda, limits
from sureframe.backends.protocol import Picture
from sureframe.backends.remux import remux
from sureframe.backends.spec import BackendSpec, Device
from sureframe.bitstream.base import HIDDEN
from sureframe.decode.plan import Run, plan
from sureframe.decode.video import Video
from sureframe.errors import BackendError, Reason
from sureframe.forks import Locked
from sureframe.index.frame_index import FrameIndex

CPU_CODECS = frozenset({"vp8", "vp9", "mjpeg"})
GPU_CODECS = frozenset({"h264", "hevc", "vp8", "vp9", "av1", "mpeg4"})
# Keyframes of these codecs reset the decoder, so runs can be joined end to end.
_JOINABLE = frozenset({"vp8", "vp9", "av1", "mjpeg"})
_PIXELS_PER_CALL = 128 << 20
"""DALI returns full-size frames all at once. Joined runs stop growing at this many."""


def _build(gpu: int | None) -> Any:
    try:
        from nvidia.dali import Pipeline, fn, types
    except (ImportError, OSError) as error:
        raise BackendError(Reason.NOT_INSTALLED, f"DALI can't be imported ({error}); reinstall it") from error
    pipeline = Pipeline(batch_size=1, num_threads=1, device_id=gpu, prefetch_queue_depth=1)
    with pipeline:
        video = fn.external_source(name="video", dtype=types.UINT8, ndim=1)
        frames = fn.external_source(name="frames", dtype=types.INT32, ndim=1)
        device = "cpu" if gpu is None else "mixed"
        pipeline.set_outputs(fn.decoders.video(video, frames=frames, pad_mode="none", device=device))
    pipeline.build()
    return pipeline


@dataclass(frozen=True)
class Dali(BackendSpec):
    name: str
    """``"dali"`` for NVDEC, or ``"dali-cpu"``."""
    accelerated = True

    @property
    def _on_gpu(self) -> bool:
        return self.name == "dali"

    def preflight(self) -> None:
        if self._on_gpu:
            cuda.refuse_loader_worker()
        try:
            found = importlib.util.find_spec("nvidia.dali") is not None
        except (ImportError, ValueError):
            found = False
        if not found:
            raise BackendError(
                Reason.NOT_INSTALLED, "DALI is not installed; sureframe's 'dali' extra adds it"
            )
        if self._on_gpu:
            cuda.require_driver()

    def check(self, index: FrameIndex, frames: Sequence[int]) -> None:
        limits.require_codec(index.info, GPU_CODECS if self._on_gpu else CPU_CODECS)
        limits.require_sound(index)
        if index.info.color_matrix not in (None, "bt601"):
            message = (
                f"DALI converts all video as BT.601 and clips the result; this is {index.info.color_matrix}"
            )
            raise BackendError(Reason.UNSUPPORTED_COLOR, message)
        if not self._on_gpu:
            return
        limits.require_nvdec_picture(index, limits.EIGHT_BIT)
        for run in plan(index, frames):
            span = slice(run.first, run.last + 1)
            if (index.packets.flags[span] & HIDDEN).any() or index.packets.pts[span].argmin():
                message = (
                    "some packets would show no picture (open GOP or hidden frames), and DALI counts them"
                )
                raise BackendError(Reason.UNTRUSTED_TIMESTAMPS, message)

    def open(self, gpu: int) -> Device:
        return DaliDevice(gpu if self._on_gpu else None)


class DaliDevice(Locked, Device):
    """Keeps one pipeline for each session that has decoded at the same time. ``gpu`` is None for the CPU."""

    def __init__(self, gpu: int | None) -> None:
        super().__init__()
        self._gpu = gpu
        self._pipelines: list[Any] = []
        self._idle: list[Any] = []
        self._sizes: set[tuple[str, int, int]] = set()

    def decode(self, video: Video, runs: Sequence[Run], threads: int = 1) -> Iterator[tuple[int, Picture]]:
        import torch

        index = video.index
        device = None if self._gpu is None else cuda.start(self._gpu).index
        if device is not None:
            self._refuse_confusable_size(index.info.codec, *index.coded_size)
        with video.packet_decoder() as packet_decoder, self._pipeline(device) as pipeline:
            for group in _groups(index, runs):
                data, numbers = remux(packet_decoder, index, group)
                (output,) = pipeline.run(
                    video=[np.frombuffer(data, np.uint8)], frames=[np.array(numbers, np.int32)]
                )
                if device is not None:  # Another session may have left such a decoder meanwhile.
                    self._refuse_confusable_size(index.info.codec, *index.coded_size)
                clip = torch.utils.dlpack.from_dlpack(output[0])
                if tuple(clip.shape) != (len(numbers), *index.coded_size, 3):
                    raise BackendError(Reason.DECODE_FAILED, f"DALI returned a shape of {tuple(clip.shape)}")
                yield from zip((frame for run in group for frame in run.frames), clip, strict=True)

    def engines(self) -> int | None:
        return None if self._gpu is None else cuda.nvdec_engines(self._gpu)

    @contextmanager
    def _pipeline(self, device: int | None) -> Iterator[Any]:
        with self._lock:
            if not self._idle:
                self._pipelines.append(_build(device))
                self._idle.append(self._pipelines[-1])
            pipeline = self._idle.pop()
        try:
            yield pipeline
        except BaseException:
            with self._lock:  # DALI calls a pipeline invalid after any error.
                self._pipelines = [other for other in self._pipelines if other is not pipeline]
            raise
        self._idle.append(pipeline)

    def _refuse_confusable_size(self, codec: str, height: int, width: int) -> None:
        """DALI 2.4 reuses the decoder of a video whose size is this one's when padded (640x368 for 640x360)."""
        padded = {
            (codec, -(-height // block) * block, -(-width // block) * block) for block in (8, 16, 32, 64)
        }
        with self._lock:
            if (padded - {(codec, height, width)}) & self._sizes:
                message = f"DALI could mistake {width}x{height} for an earlier size"
                raise BackendError(Reason.UNSUPPORTED_SIZE, message)
            self._sizes.add((codec, height, width))

    def _after_fork(self) -> None:
        # Running, freeing or shutting down an inherited pipeline hangs, and DALI shuts each down at exit.
        # So the native object is taken from each pipeline, and is never freed.
        super()._after_fork()
        for pipeline in self._pipelines:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((pipeline, getattr(pipeline, "_pipe", None))))
            pipeline._pipe = None
        self._pipelines, self._idle = [], []


def _groups(index: FrameIndex, runs: Sequence[Run]) -> Iterator[list[Run]]:
    height, width = index.coded_size
    room = _PIXELS_PER_CALL // (height * width) if index.info.codec in _JOINABLE else 0
    group: list[Run] = []
    frames = 0
    for run in runs:
        if group and frames + len(run.frames) > room:
            yield group
            group, frames = [], 0
        group.append(run)
        frames += len(run.frames)
    if group:
        yield group
