"""The audio of independent views."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sureframe.media.audio.options import AudioSpan


def stacked_audio(views: Sequence[AudioSpan]) -> AudioSpan:
    """Views by channels by samples, with silence after the shorter ones. It has the first view's warning, if any."""
    lengths = tuple(view.samples.shape[1] for view in views)
    # Where the track's own form was asked for, a view that could not be read has one silent channel, and no rate.
    channels = max(len(view.samples) for view in views)
    rate = next((view.rate for view in views if view.rate), None)
    samples = np.zeros((len(views), channels, max(lengths)), np.float32)
    for row, view, length in zip(samples, views, lengths, strict=True):
        row[:, :length] = view.samples
    warned = next((view for view in views if view.warning), views[0])
    return warned._replace(samples=samples, lengths=lengths, rate=rate)
