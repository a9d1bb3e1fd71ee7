"""Cuts blocks of frames into overlapping windows, as views."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from sureframe.api import audio
from sureframe.api.results import Batch, Clip, RowInfos
from sureframe.audio.options import Audio

Block = tuple[Clip, NDArray[np.float64] | None]
"""Several windows' frames and, if they have sound, the time at which each frame ends."""


@dataclass(frozen=True)
class WindowSlicer:
    time_axis: int
    length: int
    pitch: int
    """How many frames apart the windows start within a block."""
    audio: Audio | None

    def clips(self, blocks: Iterator[Block]) -> Iterator[Clip]:
        for block, ends in blocks:
            sounds = self._sounds(block, ends)
            for window, (frames, indices, timestamps, mask) in enumerate(zip(*self._cut(block), strict=True)):
                sound = sounds[window] if sounds else None
                yield replace(
                    block, frames=frames, indices=indices, timestamps=timestamps, mask=mask, audio=sound
                )

    def batches(self, blocks: Iterator[Block], size: int, source: object) -> Iterator[Batch]:
        done = 0
        for block, ends in blocks:
            groups, sounds = (torch.split(part, size) for part in self._cut(block)), self._sounds(block, ends)
            for frames, indices, timestamps, mask in zip(*groups, strict=True):
                count, own, sounds = len(frames), sounds[:size], sounds[size:]
                yield Batch(
                    frames=frames,
                    indices=indices,
                    timestamps=timestamps,
                    mask=mask,
                    ok=torch.ones(count, dtype=torch.bool),
                    labels=None,
                    ids=torch.arange(done, done + count),
                    sources=[source] * count,
                    backends=[block.backend] * count,
                    errors=[None] * count,
                    replaced=torch.full((count,), -1),
                    infos=RowInfos([block.info] * count),
                    audio=audio.padded(own) if own else None,
                    audio_lengths=audio.lengths(own) if own else None,
                )
                done += count

    def _cut(self, block: Clip) -> list[torch.Tensor]:
        """The frames and each per-slot tensor, with a new first axis for the window."""
        axis = self.time_axis
        frames = block.frames.unfold(axis, self.length, self.pitch).movedim((axis, -1), (0, axis + 1))
        slots = (block.indices, block.timestamps, block.mask)
        return [frames, *(values.unfold(0, self.length, self.pitch).contiguous() for values in slots)]

    def _sounds(self, block: Clip, ends: NDArray[np.float64] | None) -> list[torch.Tensor]:
        if block.audio is None or self.audio is None or ends is None:
            return [] if block.audio is None else [block.audio]
        starts, rate = block.timestamps.numpy(), self.audio.rate
        windows = (slice(at, at + self.length) for at in range(0, len(starts) - self.length + 1, self.pitch))
        # Times are rounded to the whole video's samples, so that windows which meet have audio that meets.
        zero = round(starts.min() * rate)
        return [
            block.audio[:, round(starts[window].min() * rate) - zero : round(ends[window].max() * rate) - zero]
            for window in windows
        ]
