"""Encodes a video's sound as AAC beside its new frames, on the video's clock. It runs in a worker."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.container import OutputContainer

from sureframe.media.audio.index import index_of
from sureframe.media.audio.options import Audio
from sureframe.media.audio.reading import AudioFormat, format_for, read_audio
from sureframe.media.decode.video import Video

AAC_RATES = (7350, 8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 64000, 88200, 96000)
# FFmpeg's usual layout for each count of channels, as AAC has it.
_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "4.0", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
_BITS_PER_CHANNEL = 80_000
_SAMPLES_AT_ONCE = 1 << 24
_PACKET_SAMPLES = 1024


def _aac_format(wanted: Audio, video: Video) -> AudioFormat:
    """What was left open is the track's own, or the nearest that AAC has."""
    form = format_for(wanted, index_of(video, wanted.track))
    if form is None:
        form = AudioFormat(wanted.rate or 48000, wanted.channels or 2)
    rate = next((one for one in AAC_RATES if one >= form.rate), 48000)
    if form.channels not in _LAYOUTS:
        return AudioFormat(rate, 2)
    return AudioFormat(rate, form.channels)


class Soundtrack:
    """Add it before anything is muxed. Audio is read a few minutes at a time, so a long video needs little memory."""

    def __init__(
        self,
        container: OutputContainer,
        wanted: Audio,
        video: Video,
        seconds: tuple[Fraction, Fraction],
    ) -> None:
        self._video = video
        self._track = wanted.track
        self._audio = _aac_format(wanted, video)
        self._layout = _LAYOUTS[self._audio.channels]
        self._stream = container.add_stream(
            "aac", self._audio.rate, {"aac_coder": "fast"}, layout=self._layout
        )
        self._stream.bit_rate = self._audio.channels * min(_BITS_PER_CHANNEL, 3 * self._audio.rate)
        self._samples = np.zeros((self._audio.channels, 0), np.float32)
        """What has been read and not yet encoded."""
        self._written = 0
        self._first = round(seconds[0] * self._audio.rate)
        """The source's sample that is the output's first."""
        self._end = round(seconds[1] * self._audio.rate)
        self.warning = ""

    def packets_until(self, time: Fraction) -> Iterator[Any]:
        """Encode the sound up to that time. Where the source has none, it is silent."""
        end = round(time * self._audio.rate)
        while self._written < end:
            if not self._samples.shape[1]:
                self._read()
            count = min(end - self._written, self._samples.shape[1], 64 * _PACKET_SAMPLES)
            piece = self._samples[:, :count]
            self._samples = self._samples[:, count:]
            frame = av.AudioFrame.from_ndarray(np.clip(piece, -1, 1, order="C"), "fltp", self._layout)
            frame.sample_rate = self._audio.rate
            frame.time_base = Fraction(1, self._audio.rate)
            frame.pts = self._written
            self._written += count
            self._video.content.heartbeat.beat()
            yield from self._stream.encode(frame)

    def last_packets(self) -> list[Any]:
        return list(self._stream.encode(None))

    def _read(self) -> None:
        audio = self._audio
        start = self._first + self._written
        if start >= self._end:  # The last new frame may outlast the source.
            self._samples = np.zeros((audio.channels, audio.rate), np.float32)
            return
        stop = min(self._end, start + _SAMPLES_AT_ONCE // audio.channels)
        decoded = read_audio(Audio(audio.rate, audio.channels, self._track), range(start, stop), self._video)
        self._samples = decoded.samples
        if not self.warning:
            self.warning = decoded.warning
