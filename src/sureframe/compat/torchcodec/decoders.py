"""torchcodec's ``VideoDecoder``."""

from __future__ import annotations

import io
import math
import numbers
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch

from sureframe import arguments
from sureframe.api.video_reader import change_options, index_of
from sureframe.compat.frames import NO_STREAM, Frames
from sureframe.compat.torchcodec._frame import Frame, FrameBatch
from sureframe.compat.torchcodec._metadata import Clock, VideoStreamMetadata, metadata_of
from sureframe.compat.torchcodec.transforms import steps_for
from sureframe.compat.unsupported import refusal, unsupported
from sureframe.errors import SureframeError

__all__ = ["SimpleVideoDecoder", "VideoDecoder", "VideoStreamMetadata", "set_cuda_backend"]

_UNSUPPORTED = (
    "AudioDecoder",
    "AudioStreamMetadata",
    "ColorConverter",
    "Demuxer",
    "VideoPacketDecoder",
    "WavDecoder",
    "decode_avif",
    "decode_gif",
    "decode_heic",
    "decode_image",
    "decode_jpeg",
    "decode_png",
    "decode_webp",
    "get_container_metadata",
    "get_image_metadata",
    "get_nvdec_cache_capacity",
    "set_nvdec_cache_capacity",
)
globals().update({name: unsupported(f"torchcodec.decoders.{name}") for name in _UNSUPPORTED})

_BYTES_BEFORE_TRANSFORMS = 128 << 20
"""About the most that full-size frames take while they wait to be scaled or cropped."""


@contextmanager
def set_cuda_backend(backend: str) -> Iterator[None]:
    """It checks the name and changes nothing, since sureframe chooses a backend for each read."""
    arguments.one_of("backend", backend.lower(), ("nvdec", "beta", "ffmpeg"))
    yield


class VideoDecoder:
    """Reads frames by number or by time, with torchcodec's arguments, types, clock and errors.

    Args:
        source: A path, a URL, bytes, a uint8 tensor or a binary file object.
        stream_index: The stream's index in the file. None means the best video stream.
        dimension_order: ``"NCHW"`` or ``"NHWC"``.
        num_ffmpeg_threads: It changes nothing, since a read takes the CPUs that are idle.
        device: Where frames land. None means torch's default device.
        seek_mode: ``"exact"`` or ``"approximate"``. Frames are exact under both.
        transforms: Any of ``Resize``, ``CenterCrop`` and ``RandomCrop``, from here or from torchvision's v2.
        output_dtype: ``torch.uint8``, ``torch.float32``, or ``"auto"`` for floats from more than 8 bits.
        custom_frame_mappings: Not supported. The index cache does that job.

    Raises:
        RuntimeError: The file can't be opened, the device is missing, or a read fails.
        ValueError: An argument is not allowed, or the file has no such video stream.
        TypeError: The source is of another kind.

    Example:
        >>> from sureframe.compat.torchcodec.decoders import VideoDecoder
        >>> VideoDecoder("video.mp4").get_frames_played_at([0.5, 1.0]).pts_seconds.tolist()
        [0.48, 1.0]
    """

    def __init__(
        self,
        source: Any,
        *,
        stream_index: int | None = None,
        dimension_order: str = "NCHW",
        num_ffmpeg_threads: int = 1,
        device: str | torch.device | None = None,
        seek_mode: str = "exact",
        transforms: Sequence[Any] | None = None,
        output_dtype: torch.dtype | str = torch.uint8,
        custom_frame_mappings: object = None,
    ) -> None:
        arguments.one_of("seek_mode", seek_mode, ("exact", "approximate"))
        arguments.one_of("dimension_order", dimension_order, ("NCHW", "NHWC"))
        arguments.one_of("output_dtype", output_dtype, (torch.uint8, torch.float32, "auto"))
        arguments.integer("num_ffmpeg_threads", num_ffmpeg_threads, 0)
        if custom_frame_mappings is not None:
            raise refusal("torchcodec's custom_frame_mappings")
        is_file = hasattr(source, "read") and not isinstance(source, io.TextIOBase)
        if not is_file and not isinstance(source, str | os.PathLike | bytes | torch.Tensor):
            raise TypeError(
                f"Unknown source type: {type(source)}. Give a str, a Path, bytes, a Tensor or a binary file object"
            )
        device = torch.get_default_device() if device is None else torch.device(device)
        try:
            self._frames = Frames(
                "torchcodec", source, RuntimeError, device, stream=stream_index, layout="THWC"
            )
        except SureframeError as error:
            kind = ValueError if error.reason in NO_STREAM else RuntimeError
            raise kind(str(error)) from error
        self._reader = self._frames.reader
        is_deep = self._reader.info.bit_depth > 8
        if output_dtype == torch.float32 or (output_dtype == "auto" and is_deep):
            change_options(self._reader, {"dtype": torch.float32}, imitates="torchcodec")
        self._is_channels_last = dimension_order == "NHWC"
        self._known_clock = Clock(index_of(self._reader))
        self._is_exact = seek_mode == "exact"
        info = index_of(self._reader).geometry(square_pixels=False)
        self.stream_index = info.stream
        self._frame_bytes = 3 * info.height * info.width
        self._steps = steps_for(transforms or (), (info.height, info.width))

    @cached_property
    def metadata(self) -> VideoStreamMetadata:
        """It takes another look at the header, so it is made when it is first used."""
        return metadata_of(self._clock, self._frames.header(), is_exact=self._is_exact)

    def __len__(self) -> int:
        return len(self._reader)

    @property
    def cpu_fallback(self) -> NoReturn:
        """A backend is chosen for each read, so a decoder has no one answer."""
        raise refusal("torchcodec's cpu_fallback")

    # Programs use these two, though they are private.

    @property
    def _num_frames(self) -> int:
        return len(self)

    def _get_key_frame_indices(self) -> torch.Tensor:
        return self._reader.keyframes

    # By number.

    def __getitem__(self, key: numbers.Integral | int | slice) -> torch.Tensor:
        if isinstance(key, numbers.Integral):
            return self._frame(int(key))
        if isinstance(key, slice):
            return self._data(self._range(key))
        raise TypeError(f"Unsupported key type: {type(key)}. Give an int or a slice")

    def get_frame_at(self, index: int) -> Frame:
        data = self._frame(index)
        number = np.array(int(index) % len(self))
        return Frame(data, float(self._clock.starts(number)), float(self._clock.durations(number)))

    def get_frames_at(self, indices: Any) -> FrameBatch:
        if isinstance(indices, torch.Tensor):
            indices = indices.to(torch.int64)
        if hasattr(indices, "tolist"):
            indices = indices.tolist()
        return self._batch(list(indices))

    def get_frames_in_range(self, start: int, stop: int, step: int = 1) -> FrameBatch:
        return self._batch(self._range(slice(start, stop, step)))

    # By time.

    def get_frame_played_at(self, seconds: float) -> Frame:
        self._require_played(seconds, IndexError)
        return self.get_frame_at(int(self._clock.played_at(float(seconds))))

    def get_frames_played_at(self, seconds: Any) -> FrameBatch:
        if isinstance(seconds, torch.Tensor):
            seconds = seconds.tolist()
        times = [float(time) for time in seconds]
        for time in times:
            self._require_played(time, RuntimeError)
        return self._batch(self._clock.played_at(times).tolist())

    def get_frames_played_in_range(
        self, start_seconds: float, stop_seconds: float, fps: float | None = None
    ) -> FrameBatch:
        """The frames that are on screen from the start up to the stop. With ``fps``, those on that grid."""
        clock = self._clock
        start = float(start_seconds)
        stop = float(stop_seconds)
        self._require_played(start, ValueError)
        if not start <= stop <= clock.end:
            raise ValueError(
                f"Invalid stop seconds: {stop}. It must be from the start, {start}, to {clock.end}"
            )
        if start == stop:
            return self._batch([])
        if fps is None:
            return self._batch(range(int(clock.played_at(start)), clock.count_before(stop)))
        if not fps > 0:
            raise RuntimeError(f"fps must be positive, got {fps}")
        count = math.floor((stop - start) * fps + 0.5)
        times = start + np.arange(count) * (1 / fps)
        data = self._data(clock.played_at(times).tolist())
        return FrameBatch(data, torch.from_numpy(times), torch.from_numpy(np.full(count, 1 / fps)))

    def get_all_frames(self, fps: float | None = None) -> FrameBatch:
        return self.get_frames_played_in_range(self._clock.begin, self._clock.end, fps)

    # Helpers.

    @property
    def _clock(self) -> Clock:
        """Decoding may correct the index."""
        index = index_of(self._reader)
        if self._known_clock.index is not index:
            self._known_clock = Clock(index)
        return self._known_clock

    def _require_played(self, seconds: float, error: type[Exception]) -> None:
        clock = self._clock
        if not clock.begin <= seconds < clock.end:
            raise error(
                f"Invalid pts in seconds: {seconds}. It must be from {clock.begin}, and below {clock.end}"
            )

    def _range(self, key: slice) -> range:
        frames = range(*key.indices(len(self)))
        if frames.step < 0:
            raise RuntimeError(f"Step must be greater than 0; is {frames.step}")
        return frames

    def _batch(self, frames: Sequence[int]) -> FrameBatch:
        data = self._data(frames)
        listed = np.array(frames, np.int64) % len(self)
        clock = self._clock
        return FrameBatch(
            data, torch.from_numpy(clock.starts(listed)), torch.from_numpy(clock.durations(listed))
        )

    def _frame(self, number: int) -> torch.Tensor:
        return self._finished(self._frames.one(number)[None])[0]

    def _data(self, frames: Sequence[int]) -> torch.Tensor:
        if not self._steps:
            return self._finished(self._frames.several(frames))
        length = max(1, _BYTES_BEFORE_TRANSFORMS // self._frame_bytes)
        parts = (frames[at : at + length] for at in range(0, max(1, len(frames)), length))
        return torch.cat([self._finished(self._frames.several(part)) for part in parts])

    def _finished(self, frames: torch.Tensor) -> torch.Tensor:
        frames = frames.permute(0, 3, 1, 2)
        for step in self._steps:
            frames = step(frames)
        # A crop is copied by this too, so it keeps no whole frames alive.
        frames = frames.permute(0, 2, 3, 1).contiguous()
        if self._is_channels_last:
            return frames
        return frames.permute(0, 3, 1, 2)


SimpleVideoDecoder = VideoDecoder
