"""Which audio samples go with a clip. They are numbered from the video's first frame, at the rate that is wanted."""

from __future__ import annotations

from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from sureframe.media.audio.options import Audio
from sureframe.media.index.frame_index import FrameIndex
from sureframe.sampling.timeline import Ints


def samples_for(
    wanted: Audio, index: FrameIndex, frames: Ints, span: tuple[Fraction, Fraction] | None = None
) -> range:
    """The samples of ``span``, which is in seconds, or else those from the earliest frame to the end of the latest."""
    shown = frames[frames >= 0]
    if not len(shown) or not index.info.has_audio:
        return range(0)
    if span is not None:
        # Each end is rounded by itself, so spans that meet have samples that meet.
        return range(round(span[0] * wanted.rate), round(span[1] * wanted.rate))
    start = index.timeline.time_of(int(shown.min()))
    end = index.timeline.end_of(int(shown.max()))
    # The length is rounded by itself, so equal windows have equally many samples, wherever they lie.
    first = round(start * wanted.rate)
    return range(first, first + round((end - start) * wanted.rate))


def no_samples(wanted: Audio, samples: range) -> NDArray[np.float32]:
    """Silence in their place."""
    return np.zeros((wanted.channels, len(samples)), np.float32)
