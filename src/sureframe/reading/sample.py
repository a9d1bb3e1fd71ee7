"""One video's frames as the engine returns them, before torch is involved."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sureframe.backends.cuda.result_buffer import Reservation
from sureframe.info import VideoInfo
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.geometry import ResizeSpec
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
    ends: NDArray[np.float64] | None = None
    """In a block of windows with sound, the time at which each slot's frame ends."""
