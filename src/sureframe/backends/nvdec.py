"""NVDEC through FFmpeg's CUDA hwaccel. It uses the same plan, and the same checks on each frame, as the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import av
from av.codec.hwaccel import HWAccel

from sureframe.backends import limits
from sureframe.backends.cuda import process
from sureframe.backends.cuda.context import Gpu
from sureframe.backends.cuda.decoder_pool import PooledDecoder
from sureframe.backends.cuda.memory import DeviceArray
from sureframe.backends.ffmpeg_log import device_errors
from sureframe.backends.headers import HeaderRewriter
from sureframe.backends.pictures import Pictures
from sureframe.backends.spec import BackendSpec, Device
from sureframe.errors import BackendError, Reason
from sureframe.media.bitstream.nal import NalParser
from sureframe.media.container.demuxer import repacked
from sureframe.media.container.packets import Packet
from sureframe.media.decode.plan import Run
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.picture.colour import Colours

if TYPE_CHECKING:
    import torch

CODECS = frozenset({"h264", "hevc", "vp9", "av1"})
_MOST_H264_REFERENCES = 16
_USUAL_REORDER = 3
_SPARE_SURFACES = 8
"""For pictures that are being decoded or wait to be shown."""
_WAITING_FRAMES = 4
"""Decoded frames that wait for the check on their references."""


@dataclass(frozen=True)
class Nvdec(BackendSpec):
    is_optional: bool = field(default=False, compare=False)
    name = "nvdec"
    accelerated = True

    @property
    def uses_cuda(self) -> bool:
        return True

    def preflight(self) -> None:
        process.refuse_loader_worker()
        process.require_driver()

    def check(self, index: FrameIndex, frames: Sequence[int]) -> None:
        limits.require_codec(index.info, CODECS)
        limits.require_intact(index)
        limits.require_nvdec_picture(index, limits.EIGHT_BIT | limits.DEEP)
        limits.require_matrix(index.info)

    def open(self, number: int, gpu: Gpu | None) -> Device:
        assert gpu is not None
        return NvdecDevice(gpu)


class NvdecDevice(Device):
    """Its codec contexts belong to no file. They wait in the GPU's pool, and any session may take one."""

    gpu: Gpu

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def decode(self, video: Video, runs: Sequence[Run], threads: int = 1) -> Pictures:
        from sureframe.media.picture.tensors import TensorPicture

        index = video.index
        info = video.index.info
        depth = limits.bit_depth(video.index.info)
        colours = Colours(info.color_matrix, info.full_range, depth)
        with video.packet_decoder() as packet_decoder:
            headers = HeaderRewriter(packet_decoder, index, full_range=False)
            self.gpu.require(info.codec, depth, headers.size)
            with self._lease(video, headers) as entry, self.gpu.decode_errors.watch():
                if entry.decoder is None:
                    entry.decoder = self._create(index, headers)
                with closing(_FileDecoder(entry.decoder, headers)) as decoder:
                    packet_decoder.use(decoder)
                    for run in runs:
                        for number, frame in packet_decoder.decode(index, run):
                            planes = self._planes(frame, headers, depth)
                            del frame
                            yield number, TensorPicture(planes, colours)

    def _lease(self, video: Video, headers: HeaderRewriter) -> AbstractContextManager[PooledDecoder]:
        info = video.index.info
        depth = limits.bit_depth(info)
        reorder = max(_USUAL_REORDER, video.index.reorder_depth)
        kind = info.codec, depth, headers.size, headers.setup, reorder
        references = {"h264": _MOST_H264_REFERENCES, "av1": 16}.get(info.codec, headers.references)
        converting = self.gpu.shares.batch_length(math.prod(headers.size))
        frames = references + _SPARE_SURFACES + _WAITING_FRAMES + converting
        nbytes = limits.decoder_bytes(headers.size, depth, frames) + self.gpu.shares.pending_results
        return self.gpu.decoders.lease(kind, nbytes, video.content.heartbeat.beat)

    def _create(self, index: FrameIndex, headers: HeaderRewriter) -> Any:
        # FFmpeg refuses a primary context that torch has started, so it borrows the current one.
        options: dict[str, Any] = {"primary_ctx": "0", "current_ctx": "1"}
        hwaccel = HWAccel("cuda", self.gpu.number, False, options, is_hw_owned=True)
        with device_errors():
            context: Any = av.CodecContext.create(index.info.codec, "r", hwaccel)
            context.thread_count = 1
            # AV1 creates its decoder only if the format isn't yet "cuda".
            context.height, context.width = headers.size
            context.pix_fmt = index.info.pixel_format
            if index.info.codec == "h264" and not headers.setup:  # A later file may keep more references.
                spare = _MOST_H264_REFERENCES - headers.references
                context.options = {"extra_hw_frames": str(spare + 1)}
            context.open()
        return context

    def _planes(self, frame: av.VideoFrame, headers: HeaderRewriter, depth: int) -> tuple[torch.Tensor, ...]:
        """The NV12 or P010 planes, cropped.

        They are copies, so that no frame of FFmpeg's outlives the lease on its decoder. Freeing one holds the GIL
        and waits for the decoder's lock, while the next session may hold that lock and wait for the GIL to log.
        """
        if frame.format.name != "cuda" or (frame.height, frame.width) != headers.size:
            message = f"FFmpeg gave {frame.width}x{frame.height} in {frame.format.name}, against the headers"
            raise BackendError(Reason.DECODE_FAILED, message)
        rows, columns = headers.region
        if depth == 8:
            item = 1
            typestr = "|u1"
        else:
            item = 2
            typestr = "<i2"
        height = rows.stop - rows.start
        width = columns.stop - columns.start
        planes = []
        # A chroma sample covers two rows and two columns, and has two channels.
        for plane, step in zip(frame.planes, (1, 2), strict=True):
            pointer = plane.buffer_ptr + rows.start // step * plane.line_size + columns.start * item
            shape = (height // step, width // step, step)
            strides = (plane.line_size, step * item, item)
            view = self.gpu.tensor(DeviceArray(pointer, shape, strides, typestr, frame))
            planes.append(view.clone())
        return tuple(planes)


class _FileDecoder:
    """A pooled codec context, as one file's PacketDecoder sees it."""

    def __init__(self, context: Any, headers: HeaderRewriter) -> None:
        self._context = context
        self._headers = headers
        self._parameter_sets = headers.extradata
        self.skip_frame = "DEFAULT"
        if context.name == "h264":
            context.reorder_depth = 0

    @property
    def reorder_depth(self) -> int:
        return int(self._context.reorder_depth)

    @reorder_depth.setter
    def reorder_depth(self, depth: int) -> None:
        self._context.reorder_depth = depth

    def flush_buffers(self) -> None:
        self._context.flush_buffers()

    def decode(self, packet: Packet | None) -> list[av.VideoFrame]:
        if packet is not None and isinstance(self._headers.parser, NalParser):
            packet = self._headers.rewrite(packet, 0)
            if self._parameter_sets:
                packet = repacked(self._parameter_sets + bytes(packet), packet)
                self._parameter_sets = b""
        self._context.skip_frame = self.skip_frame
        with device_errors():
            frames: list[av.VideoFrame] = self._context.decode(packet)
        return frames

    def close(self) -> None:
        """Let go of the context, so that an error's traceback can't keep its GPU memory."""
        self._context = None
