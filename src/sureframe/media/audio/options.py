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
        rate: Samples a second, from 1,000 to 384,000. None keeps the track's own, which ``clip.audio_rate`` gives.
        channels: 1 gives the mean of the track's channels, and 2 gives stereo. Up to 8 give FFmpeg's usual layout.
            None keeps the track's own, and is refused where the sounds of several files are stacked.
        track: Which of the file's audio tracks to read, counting from 0. None takes the one flagged as default. A
            file that has too few gives sound of length 0, and a warning.

    Raises:
        ValueError: An argument is not allowed.

    Example:
        >>> sureframe.sample("video.mp4", 8, audio=sureframe.Audio(48000, channels=2)).audio.shape  # It has no track.
        torch.Size([2, 0])
    """

    rate: int | None = None
    channels: int | None = 1
    track: int | None = None

    def __post_init__(self) -> None:
        if self.rate is not None:
            rate = arguments.integer("audio rate", self.rate, _LEAST_RATE)
            arguments.number("audio rate", rate, most=_MOST_RATE)
            object.__setattr__(self, "rate", rate)
        if self.channels is not None:
            channels = arguments.integer("audio channels", self.channels, 1)
            arguments.number("audio channels", channels, most=8)
            object.__setattr__(self, "channels", channels)
        if self.track is not None:
            object.__setattr__(self, "track", arguments.integer("audio track", self.track, 0))

    def no_sound(self) -> NDArray[np.float32]:
        """The samples that a video without sound gives: an array of length 0."""
        return np.zeros((self.channels or 1, 0), np.float32)


def require_stackable(audio: Audio | None) -> None:
    """It is refused at the start, since the one file with other channels may come hours into an epoch."""
    if audio is not None and audio.channels is None:
        raise ValueError(
            "Audio(channels=None) is not allowed in a stacked batch, since files may differ in channels: give a "
            "number of channels, or use a VideoLoader with collate='list'"
        )


class AudioSpan(NamedTuple):
    samples: NDArray[np.float32]
    """Channels by samples."""
    warning: str = ""
    event: str = "audio_damaged"
    """The warning's name in the log."""
    lengths: tuple[int, ...] = ()
    """For independent views, each one's length. ``samples`` then has a first axis for the view."""
    rate: int | None = None
    """None if it was to be the track's own, and no track was read."""
