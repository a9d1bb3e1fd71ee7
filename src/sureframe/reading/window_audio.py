"""The audio of a block of sliding windows: what to read, and which part of it is each window's."""

from __future__ import annotations

import itertools
import sys
from dataclasses import dataclass, replace

import numpy as np

from sureframe.media.audio.span import WantedSamples
from sureframe.media.index.frame_index import FrameIndex
from sureframe.reading.sample import Sample
from sureframe.sampling.sliding import Places
from sureframe.worker.protocol.messages import ResultOptions

_BLOCK_BYTES = 16 << 20
_LONGEST_GAP = 2
"""Past so many seconds between windows, reading each by itself is quicker than reading through."""
_USUAL_RATE = 48000
_USUAL_CHANNELS = 2


def most_windows_with_audio(options: ResultOptions, places: Places, group: int) -> int:
    """At a low rate a few frames span much audio, which then bounds the block. It is a multiple of ``group``."""
    wanted = options.audio
    if wanted is None or not places.count:
        return sys.maxsize
    sliding = places.sliding
    seconds = min(sliding.step * places.seconds_each, sliding.length * places.seconds_each + _LONGEST_GAP)
    bytes_each = 4 * seconds * (wanted.rate or _USUAL_RATE) * (wanted.channels or _USUAL_CHANNELS)
    budget = min(_BLOCK_BYTES, options.max_output_bytes // 2)
    return group * max(1, budget // (bytes_each * group))


@dataclass(frozen=True)
class BlockAudio:
    """It is read as a ``whole``, or with each window ``apart``, or not at all."""

    each: tuple[WantedSamples, ...]
    whole: WantedSamples | None = None
    apart: tuple[WantedSamples, ...] = ()

    @classmethod
    def of(cls, options: ResultOptions, index: FrameIndex, places: Places, windows: range) -> BlockAudio:
        if options.audio is None:
            return cls(())
        each = tuple(WantedSamples(*places.span_of(window), rounds_length=False) for window in windows)
        if not index.info.has_audio:
            return cls(each)
        if any(later.start - earlier.end > _LONGEST_GAP for earlier, later in itertools.pairwise(each)):
            return cls(each, apart=each)
        return cls(each, whole=each[0]._replace(end=each[-1].end))

    def divide(self, block: Sample) -> Sample:
        """The block with its ``window_samples``."""
        if block.audio is None:
            return block
        if self.apart:
            width = block.audio.shape[-1]
            lengths = enumerate(block.view_audio_lengths)
            parts = tuple(slice(row * width, row * width + length) for row, length in lengths)
            return replace(
                block, audio=np.hstack(list(block.audio)), view_audio_lengths=(), window_samples=parts
            )
        rate = block.audio_rate or 0  # Without a rate there are no samples.
        ranges = [window.at(rate) for window in self.each]
        zero = ranges[0].start
        return replace(
            block, window_samples=tuple(slice(one.start - zero, one.stop - zero) for one in ranges)
        )
