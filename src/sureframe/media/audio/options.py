"""The audio that a caller wants, and what a worker gives back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sureframe import arguments

_LEAST_RATE = 1000
_MOST_RATE = 384_000


@dataclass(frozen=True)
class Audio:
    """As ``audio=``, asks for the audio under the frames, or from a sampler's or row's ``start`` to its ``end``.

    Args:
        rate: Samples a second, from 1,000 to 384,000.
        channels: 1 gives the mean of the track's channels, and 2 gives stereo. Up to 8 give FFmpeg's usual layout.

    Raises:
        ValueError: An argument is not allowed.

    Example:
        >>> sureframe.sample("video.mp4", 8, audio=sureframe.Audio(48000, channels=2)).audio.shape  # It has no track.
        torch.Size([2, 0])
    """

    rate: int
    channels: int = 1

    def __post_init__(self) -> None:
        arguments.number(
            "audio rate", arguments.integer("audio rate", self.rate, _LEAST_RATE), most=_MOST_RATE
        )
        arguments.number("audio channels", arguments.integer("audio channels", self.channels, 1), most=8)


class AudioSpan(NamedTuple):
    samples: NDArray[np.float32]
    """Channels by samples."""
    warning: str = ""
    event: str = "audio_damaged"
    """The warning's name in the log."""
