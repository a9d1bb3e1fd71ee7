"""Which audio samples go with a clip. They are numbered from the video's first frame, at the rate that is given."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from sureframe.errors import Reason, UnsatisfiableRequest
from sureframe.media.audio.options import Audio, AudioSpan
from sureframe.media.index.frame_index import FrameIndex
from sureframe.sampling.timeline import Ints


class WantedSamples(NamedTuple):
    """They are named by their times, since the rate may be the track's own, which only reading it shows."""

    start: Fraction
    end: Fraction
    rounds_length: bool
    """Equal windows then have equally many samples. Otherwise spans that meet have samples that meet."""

    def at(self, rate: int) -> range:
        first = round(self.start * rate)
        if self.rounds_length:
            return range(first, first + round((self.end - self.start) * rate))
        return range(first, round(self.end * rate))


def wanted_samples(
    index: FrameIndex, frames: Ints, span: tuple[Fraction, Fraction] | None
) -> WantedSamples | None:
    """The samples of ``span``, which is in seconds, or else those from the earliest frame to the end of the latest."""
    if not index.info.has_audio:
        return None
    shown = frames[frames >= 0]
    if not len(shown):
        return WantedSamples(Fraction(0), Fraction(0), rounds_length=False)
    if span is not None:
        return WantedSamples(*span, rounds_length=False)
    start = index.timeline.time_of(int(shown.min()))
    end = index.timeline.end_of(int(shown.max()))
    return WantedSamples(start, end, rounds_length=True)


def require_room(samples: range, rate: int, channels: int, most_bytes: int) -> None:
    if 4 * len(samples) * channels > most_bytes:
        message = f"{len(samples) / rate:.0f} s of sound are over max_output_bytes"
        raise UnsatisfiableRequest(Reason.TOO_LARGE, message)


def silence(wanted: Audio, samples: WantedSamples | None, most_bytes: int, warning: str = "") -> AudioSpan:
    """What stands in for audio that is not read. It has no length if its rate was to be the track's."""
    if samples is None or wanted.rate is None:
        return AudioSpan(wanted.no_sound(), warning, rate=wanted.rate)
    numbers = samples.at(wanted.rate)
    channels = wanted.channels or 1
    require_room(numbers, wanted.rate, channels, most_bytes)
    return AudioSpan(np.zeros((channels, len(numbers)), np.float32), warning, rate=wanted.rate)
