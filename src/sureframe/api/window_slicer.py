"""Cuts blocks of frames into overlapping windows, as views."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from sureframe.api.results import Batch, Clip, RowInfos


@dataclass(frozen=True)
class WindowSlicer:
    time_axis: int
    length: int
    pitch: int
    """How many frames apart the windows start within a block."""

    def clips(self, blocks: Iterator[Clip]) -> Iterator[Clip]:
        for block in blocks:
            for frames, indices, timestamps, mask in zip(*self._cut(block), strict=True):
                yield replace(block, frames=frames, indices=indices, timestamps=timestamps, mask=mask)

    def batches(self, blocks: Iterator[Clip], size: int, source: object) -> Iterator[Batch]:
        done = 0
        for block in blocks:
            groups = (torch.split(part, size) for part in self._cut(block))
            for frames, indices, timestamps, mask in zip(*groups, strict=True):
                count = len(frames)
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
                )
                done += count

    def _cut(self, block: Clip) -> list[torch.Tensor]:
        """The frames and each per-slot tensor, with a new first axis for the window."""
        axis = self.time_axis
        frames = block.frames.unfold(axis, self.length, self.pitch).movedim((axis, -1), (0, axis + 1))
        slots = (block.indices, block.timestamps, block.mask)
        return [frames, *(values.unfold(0, self.length, self.pitch).contiguous() for values in slots)]
