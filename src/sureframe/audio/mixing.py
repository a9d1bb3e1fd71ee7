"""Resamples decoded sound, and puts each piece where its timestamp says."""

from __future__ import annotations

import av
import numpy as np
from numpy.typing import NDArray

from sureframe.audio.options import Audio

_JITTER = 0.008
"""Seconds by which a timestamp may miss the end of the sound before it, and still follow on. Containers round."""
_NO_CLIPPING = {"rematrix_maxval": "1"}
_LAYOUTS = {2: "stereo", 3: "3.0", 4: "4.0", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}


class Mixer:
    """Writes to ``out``, whose first sample is at ``start`` seconds. Where there is no sound, it writes nothing."""

    def __init__(self, out: NDArray[np.float32], start: float, wanted: Audio) -> None:
        self._out, self._start, self._wanted = out, start, wanted
        self._resampler: av.AudioResampler | None = None
        self._kind: tuple[object, ...] = ()
        self._expected = 0.0
        self._at = 0

    def add(self, frame: av.AudioFrame, time: float | None) -> None:
        """A frame with no ``time`` follows on from the one before."""
        kind, time = (
            (frame.sample_rate, frame.format.name, frame.layout.name),
            self._expected if time is None else time,
        )
        if self._resampler is None or kind != self._kind or abs(time - self._expected) > _JITTER:
            self.flush()
            has, wants = frame.layout.nb_channels, self._wanted.channels
            # FFmpeg mixes to and from one channel at equal power, which changes the level. So NumPy does that.
            layout = frame.layout if 1 in (has, wants) or has == wants else _LAYOUTS[wants]
            self._resampler = av.AudioResampler("fltp", layout, self._wanted.rate, options=_NO_CLIPPING)
            self._kind, self._expected, self._at = kind, time, round((time - self._start) * self._wanted.rate)
        self._expected += frame.samples / frame.sample_rate
        frame.pts = None
        self._write(self._resampler.resample(frame))

    def flush(self) -> None:
        resampler, self._resampler = self._resampler, None
        if resampler is not None:
            self._write(resampler.resample(None))

    def _write(self, frames: list[av.AudioFrame]) -> None:
        for frame in frames:
            at, self._at = self._at, self._at + frame.samples
            first, last = max(0, at), min(self._out.shape[1], self._at)
            if first < last:
                samples = frame.to_ndarray()[:, first - at : last - at]
                self._out[:, first:last] = samples.mean(0) if len(self._out) == 1 < len(samples) else samples
