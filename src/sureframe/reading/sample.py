"""One video's frames as the engine returns them, before torch is involved."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sureframe.backends.cuda.result_buffer import Reservation
from sureframe.info import VideoInfo
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.geometry import ResizeSpec
from sureframe.media.picture.random_crops import CropBox
from sureframe.routing.breaker import Attempt
from sureframe.sampling.timeline import Bools, Ints


@dataclass(eq=False)
class Sample:
    pixels: Pixels
    """In the memory layout of the settings' ``OutputSpec``, or of the call's ``Normalisation``."""
    indices: Ints
    timestamps: NDArray[np.float64]
    mask: Bools
    info: VideoInfo
    backend: str
    attempts: tuple[Attempt, ...]
    warnings: tuple[str, ...]
    on_gpu: Reservation | None
    """If set, the frames are there, and ``pixels`` gives only their shape."""
    name: str
    resize: ResizeSpec
    audio: NDArray[np.float32] | None = None
    audio_rate: int | None = None
    audio_warning: str = ""
    """It is also among the ``warnings``."""
    window_samples: tuple[slice, ...] = ()
    """In a block of windows, each one's part of the audio."""
    index: FrameIndex | None = None
    """For a reader, the index that numbered the frames, if the caller has it."""
    view_audio_lengths: tuple[int, ...] = ()

    @property
    def views(self) -> tuple[ResizeSpec, ...]:
        """The picture of each independent view. It is empty for any other read."""
        return self.resize.views

    @property
    def box(self) -> CropBox | tuple[CropBox, ...] | None:
        regions = tuple(view.region for view in self.views if view.region is not None)
        return regions or self.resize.region

    @property
    def flipped(self) -> bool | tuple[bool, ...]:
        return tuple(view.flipped for view in self.views) or self.resize.flipped

    @property
    def audio_length(self) -> int | tuple[int, ...]:
        if self.audio is None:
            return 0
        return self.view_audio_lengths or self.audio.shape[-1]

    def view(self, number: int) -> Sample:
        """One independent view, as a sample by itself. It shares this one's memory."""
        assert self.on_gpu is None
        audio = None
        if self.audio is not None:
            audio = self.audio[number, :, : self.view_audio_lengths[number]]
        return replace(
            self,
            pixels=self.pixels[number],
            indices=self.indices[number],
            timestamps=self.timestamps[number],
            mask=self.mask[number],
            resize=self.views[number],
            audio=audio,
            view_audio_lengths=(),
        )
