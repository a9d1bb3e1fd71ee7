"""NVDEC through FFmpeg's CUDA hwaccel. It uses the same plan, and the same checks on each frame, as the CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from av.codec.hwaccel import HWAccel

from sureframe.backends import cuda, limits
from sureframe.backends.protocol import Picture
from sureframe.backends.spec import BackendSpec, Device
from sureframe.decode.plan import Run
from sureframe.decode.video import Video
from sureframe.errors import BackendError, Reason
from sureframe.index.frame_index import FrameIndex

# PyAV opens AV1 with libdav1d, which has no hardware path.
CODECS = frozenset({"h264", "hevc", "vp8", "vp9", "mpeg4", "mpeg2video"})


@dataclass(frozen=True)
class Nvdec(BackendSpec):
    name = "nvdec"
    accelerated = True

    def preflight(self) -> None:
        cuda.refuse_loader_worker()
        cuda.require_driver()

    def check(self, index: FrameIndex, frames: Sequence[int]) -> None:
        limits.require_codec(index.info, CODECS)
        limits.require_sound(index)
        limits.require_nvdec_picture(index, limits.EIGHT_BIT | limits.DEEP)
        if index.info.color_matrix in ("rgb", "other"):
            raise BackendError(Reason.UNSUPPORTED_COLOR, "the colour matrix has no conversion on the GPU")

    def open(self, gpu: int) -> Device:
        return NvdecDevice(gpu)


@dataclass(frozen=True)
class NvdecDevice(Device):
    gpu: int

    def engines(self) -> int | None:
        return cuda.nvdec_engines(self.gpu)

    def decode(self, video: Video, runs: Sequence[Run], threads: int = 1) -> Iterator[tuple[int, Picture]]:
        device = cuda.start(self.gpu)
        import torch

        from sureframe.picture.tensors import semiplanar_to_rgb

        with torch.cuda.device(device):
            # FFmpeg refuses a primary context that torch has started, so it borrows the current one.
            torch.zeros(1, device=device)
            options: dict[str, Any] = {"primary_ctx": "0", "current_ctx": "1"}
            hwaccel = HWAccel(
                "cuda", device.index, allow_software_fallback=False, options=options, is_hw_owned=True
            )
            for number, frame in video.frames(runs, hwaccel):
                if frame.format.name != "cuda":
                    raise BackendError(Reason.UNSUPPORTED_FORMAT, "NVDEC refused the stream")
                # FFmpeg writes on the default stream, and reuses the surface once the frame is dropped.
                torch.cuda.synchronize()
                picture = semiplanar_to_rgb(frame)
                torch.cuda.synchronize()
                yield number, picture
