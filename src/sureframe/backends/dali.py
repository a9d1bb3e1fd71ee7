"""DALI's ``fn.decoders.video``, on NVDEC or on its CPU operator.

DALI never seeks, trusts the header's frame count, and returns unwritten memory for frames that it
can't read. So it is given only packets that the index has checked, in a container written here. That container
ends with a keyframe for the second time. If any picture is dropped, DALI never reaches the repeat.
"""

from __future__ import annotations

import ctypes
import importlib.util
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from sureframe.backends import dali_colours, limits, testclip
from sureframe.backends.cuda import process
from sureframe.backends.cuda.context import Gpu
from sureframe.backends.cuda.dali_memory import DaliMemory
from sureframe.backends.headers import FILTERS, HeaderRewriter
from sureframe.backends.pictures import Pictures
from sureframe.backends.remux import Remuxed, remux
from sureframe.backends.spec import BackendSpec, Device
from sureframe.errors import BackendError, DeviceError, Reason
from sureframe.forks import Locked
from sureframe.media.bitstream.base import HIDDEN
from sureframe.media.decode.plan import Run, plan
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import FrameIndex

if TYPE_CHECKING:
    import torch

CPU_CODECS = frozenset({"vp8", "vp9", "mjpeg"})
GPU_CODECS = frozenset({"h264", "hevc", "vp9"})
# Keyframes of these codecs reset the decoder, so runs can be joined end to end.
_JOINABLE = frozenset({"vp8", "vp9", "mjpeg"})
_PIXELS_PER_CALL = 32 << 20
"""DALI returns full-size frames all at once. Joined runs stop growing at this many."""
_MOST_PIXELS_IN_RUN = 128 << 20
_REORDER_BUFFER = 8
"""The GPU operator keeps this many RGB frames, to put them in display order."""
_SPARE_SURFACES = 6
_DECODERS_IF_ENGINES_UNKNOWN = 4


def _is_installed() -> bool:
    try:
        return importlib.util.find_spec("nvidia.dali") is not None
    except (ImportError, ValueError):
        return False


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
        # With affine=True, DALI would pin its thread to one core, the same one for every session and rank.
        # With an index it would map only the wanted pictures, and the others' status would never be asked.
        decoded = fn.decoders.video(
            video, frames=frames, pad_mode="none", device=device, affine=False, build_index=False
        )
        pipeline.set_outputs(decoded)
    pipeline.build()
    return pipeline


@dataclass(frozen=True)
class Dali(BackendSpec):
    name: str
    """``"dali"`` for NVDEC, or ``"dali-cpu"``."""
    is_optional: bool = field(default=False, compare=False)
    accelerated = True

    @property
    def uses_cuda(self) -> bool:
        return self.name == "dali"

    @property
    def takes_hidden_pictures(self) -> bool:
        return not self.uses_cuda

    def preflight(self) -> None:
        if self.uses_cuda:
            process.refuse_loader_worker()
        if not _is_installed():
            raise BackendError(
                Reason.NOT_INSTALLED, "DALI is not installed; sureframe's 'dali' extra adds it"
            )
        if self.uses_cuda:
            process.require_driver()

    def check(self, index: FrameIndex, frames: Sequence[int]) -> None:
        info = index.info
        codecs = GPU_CODECS if self.uses_cuda else CPU_CODECS
        limits.require_codec(info, codecs)
        limits.require_intact(index)
        limits.require_matrix(info)
        if dali_colours.has_other_matrix(info) and (
            info.codec not in FILTERS or info.pixel_format not in limits.EIGHT_BIT
        ):
            message = f"DALI would convert this {info.color_matrix} video as BT.601, beyond correction"
            raise BackendError(Reason.UNSUPPORTED_COLOR, message)
        if not self.uses_cuda:
            return
        limits.require_nvdec_picture(index, limits.EIGHT_BIT)
        for run in plan(index, frames):
            span = slice(run.first, run.last + 1)
            if (index.packets.flags[span] & HIDDEN).any() or index.packets.pts[span].argmin():
                message = (
                    "some packets would show no picture (open GOP or hidden frames), and DALI counts them"
                )
                raise BackendError(Reason.UNTRUSTED_TIMESTAMPS, message)
            if len(run.frames) * math.prod(index.coded_size) > _MOST_PIXELS_IN_RUN:
                message = f"DALI would hold {len(run.frames)} full-size frames of one GOP at once"
                raise BackendError(Reason.UNSUPPORTED_SIZE, message)
        if index.reorder_depth >= _REORDER_BUFFER:
            raise BackendError(
                Reason.UNTRUSTED_TIMESTAMPS, "the frames are reordered further than DALI can undo"
            )

    def open(self, number: int, gpu: Gpu | None) -> Device:
        return DaliDevice(gpu)


class DaliDevice(Locked, Device):
    """Keeps one pipeline for each session that has decoded at the same time. ``gpu`` is None for the CPU."""

    def __init__(self, gpu: Gpu | None) -> None:
        import torch  # noqa: F401 (sessions that import it together can break it)

        super().__init__()
        self.gpu = gpu
        self._pipelines: list[Any] = []
        self._idle: list[Any] = []
        if gpu is not None:
            with gpu.activated():
                most_of_a_kind = max(2, gpu.engines() or _DECODERS_IF_ENGINES_UNKNOWN)
            self._memory = DaliMemory(gpu.decoders, gpu.shares.decoders, most_of_a_kind)

    def decode(self, video: Video, runs: Sequence[Run], threads: int = 1) -> Pictures:
        from sureframe.media.picture.tensors import TensorPicture

        index = video.index
        full_range = dali_colours.is_marked_full_range(index.info)
        colours = dali_colours.colours_of(index.info, on_gpu=self.gpu is not None)
        with video.packet_decoder() as packet_decoder:
            headers = HeaderRewriter(packet_decoder, index, full_range=full_range)
            for group in _groups(index, runs):
                numbers = [frame for run in group for frame in run.frames]
                with ExitStack() as memory:
                    with self._watch() as start:
                        remuxed = remux(
                            packet_decoder, index, group, headers, allow_hidden=self.gpu is None, start=start
                        )
                        # The lease counts a decoder for good, so it waits until nothing else can refuse the run.
                        memory.enter_context(self._memory_for(video, headers, len(numbers)))
                        pictures = self._proved_pictures(remuxed, headers)
                    if colours is not None and dali_colours.has_other_matrix(index.info):
                        dali_colours.require_little_lost(pictures, colours)
                    for number, rgb in zip(numbers, pictures, strict=True):
                        yield number, TensorPicture((rgb,), colours)

    def _watch(self) -> AbstractContextManager[int]:
        if self.gpu is None:
            return nullcontext(0)
        return self.gpu.decode_errors.watch()

    def _memory_for(self, video: Video, headers: HeaderRewriter, frames: int) -> AbstractContextManager[None]:
        if self.gpu is None:
            return nullcontext()
        codec = video.index.info.codec
        require_reusable_size(codec, headers.size)
        self.gpu.require(codec, 8, headers.size)
        decoder_bytes = limits.decoder_bytes(headers.size, 8, headers.references + _SPARE_SURFACES)
        if headers.size in testclip.CODED_SIZES:
            decoder_bytes = 0  # A self-test must find room, and these decoders are tiny.
        # DALI's output and our copy of it each hold the wanted frames, the keyframe and its repeat.
        held_frames = 2 * (frames + 2) + _REORDER_BUFFER
        working_bytes = 3 * math.prod(headers.size) * held_frames + self.gpu.shares.pending_results
        kind = codec, headers.size, headers.references, video.index.reorder_depth
        return self._memory.lease(kind, decoder_bytes, working_bytes, video.content.heartbeat.beat)

    def _proved_pictures(self, remuxed: Remuxed, headers: HeaderRewriter) -> list[torch.Tensor]:
        """The wanted pictures. Raises DeviceError unless DALI has shown that it wrote them all."""
        asked = sorted({*remuxed.wanted, remuxed.keyframe, remuxed.repeat})
        pictures = dict(zip(asked, self._run(remuxed.data, asked, headers), strict=True))
        keyframe = pictures[remuxed.keyframe]
        if not keyframe.equal(pictures[remuxed.repeat]):
            raise DeviceError(Reason.DAMAGED, "DALI dropped a picture")
        if keyframe.amin((0, 1)).equal(keyframe.amax((0, 1))):
            message = "a keyframe of one colour can't be told from memory that DALI never wrote"
            raise DeviceError(Reason.UNTRUSTED_TIMESTAMPS, message)
        return [pictures[number] for number in remuxed.wanted]

    def _run(self, data: bytes, numbers: list[int], headers: HeaderRewriter) -> torch.Tensor:
        from torch.utils.dlpack import from_dlpack

        with self._pipeline() as pipeline:
            (output,) = pipeline.run(
                video=[np.frombuffer(data, np.uint8)], frames=[np.array(numbers, np.int32)]
            )
            clip = from_dlpack(output[0])
            if tuple(clip.shape) != (len(numbers), *headers.size, 3):
                raise BackendError(Reason.DECODE_FAILED, f"DALI returned a shape of {tuple(clip.shape)}")
            copy = clip[:, *headers.region].clone()
            # A later run may get this memory as its output, and must not find this keyframe in an unwritten place.
            # DALI's own reorder buffers are out of reach, but would have to lie exactly at that place.
            clip.zero_()
            if self.gpu is not None:
                # DALI reuses its memory on its own streams as soon as we let go, whatever torch has queued.
                self.gpu.synchronize()
        return copy

    @contextmanager
    def _pipeline(self) -> Iterator[Any]:
        with self._lock:
            if not self._idle:
                device = None if self.gpu is None else self.gpu.number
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

    def _after_fork(self) -> None:
        # Running, freeing or shutting down an inherited pipeline hangs, and DALI shuts each down at exit.
        # So the native object is taken from each pipeline, and is never freed.
        super()._after_fork()
        for pipeline in self._pipelines:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((pipeline, getattr(pipeline, "_pipe", None))))
            pipeline._pipe = None
        self._pipelines = []
        self._idle = []


def require_reusable_size(codec: str, size: tuple[int, int]) -> None:
    """DALI 2.4 stores a decoder under its display size, and looks for it under its coded size.

    If they differ, it makes a new decoder for every run, or takes one made for another size. They can differ only
    in HEVC: H.264 is given uncropped, in whole macroblocks, and VP9 is coded at the size that it shows.
    """
    if codec == "hevc" and (size[0] % 16 or size[1] % 16):
        message = f"DALI can't reuse its decoder at {size[1]}x{size[0]}, whose sides aren't multiples of 16"
        raise DeviceError(Reason.UNSUPPORTED_SIZE, message)


def _groups(index: FrameIndex, runs: Sequence[Run]) -> Iterator[list[Run]]:
    height, width = index.coded_size
    room = 0
    if index.info.codec in _JOINABLE:
        room = _PIXELS_PER_CALL // (height * width)
    group: list[Run] = []
    frames = 0
    for run in runs:
        if group and frames + len(run.frames) > room:
            yield group
            group = []
            frames = 0
        group.append(run)
        frames += len(run.frames)
    if group:
        yield group
