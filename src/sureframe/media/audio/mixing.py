"""Turns decoded audio into the channels and the rate that are wanted."""

from __future__ import annotations

import math

import av
import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]
"""Channels by samples."""

LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "4.0", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
"""FFmpeg's usual layout for each count of channels."""
_THREADS = 1
"""Only the garbage collector frees a filter graph. In a forked child, it would wait for ever for its threads."""
_NO_CLIPPING = {"rematrix_maxval": "1"}
_CANCELLED = 0.01
"""A mean with less than this share of the channels' energy has lost their audio."""
_INAUDIBLE = 1e-8
"""The energy of a sample at -80 dB."""
_BLOCK = 1 << 15


def _layout_of(channels: int) -> str:
    """More channels than any usual layout has, as ambisonics has them, are given no places."""
    return LAYOUTS.get(channels, f"{channels} channels")


class Mixer:
    """Gives frames as floats in the wanted channels. Each sample depends on no other."""

    def __init__(self, channels: int) -> None:
        self._channels = channels
        self._converter: av.AudioResampler | None = None
        self._kind: tuple[object, ...] = ()
        self._count = 0
        self._energy_in = 0.0
        self._energy_out = 0.0

    @property
    def has_cancelled(self) -> bool:
        """Whether the channels so far were in opposite phase, so that their mean is nearly silent."""
        return self._energy_in > _INAUDIBLE * self._count and self._energy_out < _CANCELLED * self._energy_in

    def mix(self, frames: list[av.AudioFrame]) -> Samples:
        pieces = [self._mix(piece.to_ndarray()) for frame in frames for piece in self._as_floats(frame)]
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate([np.zeros((self._channels, 0), np.float32), *pieces], axis=1)

    def _as_floats(self, frame: av.AudioFrame) -> list[av.AudioFrame]:
        has = frame.layout.nb_channels
        # FFmpeg mixes to and from one channel at equal power, which changes the level. So NumPy does that.
        keeps_layout = has in (1, self._channels) or self._channels == 1
        if keeps_layout and frame.format.name == "fltp":
            return [frame]
        kind = frame.sample_rate, frame.format.name, frame.layout.name
        if self._converter is None or kind != self._kind:
            layout: av.AudioLayout | str
            if keeps_layout:
                layout = frame.layout
            else:
                layout = _layout_of(self._channels)
            self._converter = av.AudioResampler(
                "fltp", layout, frame.sample_rate, options=_NO_CLIPPING, threads=_THREADS
            )
            self._kind = kind
        frame.pts = None
        return self._converter.resample(frame)

    def _mix(self, samples: NDArray[np.generic]) -> Samples:
        floats = np.asarray(samples, np.float32)
        if len(floats) == self._channels:
            return floats
        if len(floats) == 1:
            return floats.repeat(self._channels, axis=0)
        with np.errstate(all="ignore"):  # Damaged audio may hold any value.
            mean: Samples = floats.sum(axis=0, keepdims=True) / np.float32(len(floats))
            self._energy_in += float(np.vdot(floats, floats)) / len(floats)
            self._energy_out += float(np.vdot(mean, mean))
        self._count += floats.shape[1]
        return mean


class Resampler:
    """Resamples part of a run to the very samples that resampling all of it gives, but for the part's edges.

    ``first`` is the number, within the run, of the first sample that will be given. ``at`` is that of the next
    sample to come out, at the new rate.
    """

    def __init__(self, rate: int, new_rate: int, channels: int, first: int) -> None:
        self._rate = rate
        self._layout = _layout_of(channels)
        self._resampler = av.AudioResampler("fltp", self._layout, new_rate, threads=_THREADS)
        # The filter's phase repeats each time the two rates' samples coincide, so silence leads in from such a place.
        lead = first % (rate // math.gcd(rate, new_rate))
        self.at = (first - lead) * new_rate // rate
        self._held = [np.zeros((channels, lead), np.float32)]
        self._count = lead

    @property
    def is_full(self) -> bool:
        return self._count >= _BLOCK

    def add(self, samples: Samples) -> None:
        self._held.append(samples)
        self._count += samples.shape[1]

    def take(self, *, is_last: bool) -> list[tuple[int, Samples]]:
        """The samples that are ready, in pieces, each with the number of its first."""
        frames = []
        if self._count:
            frame = av.AudioFrame.from_ndarray(np.concatenate(self._held, axis=1), "fltp", self._layout)
            frame.sample_rate = self._rate
            frames += self._resampler.resample(frame)
        if is_last:
            frames += self._resampler.resample(None)
        self._held = []
        self._count = 0
        pieces = []
        for frame in frames:
            pieces.append((self.at, np.asarray(frame.to_ndarray(), np.float32)))
            self.at += frame.samples
        return pieces
