"""Cuts blocks of frames into overlapping windows, as views."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from sureframe.api import audio
from sureframe.api.batch_buffer import crops_of
from sureframe.api.results import Batch, Clip, RowInfos
from sureframe.errors import SureframeError
from sureframe.reading.engine import Engine
from sureframe.reading.sample import Sample


class Block(NamedTuple):
    """Several windows' frames, as the engine gave them and as tensors."""

    sample: Sample
    clip: Clip


class _Windows(NamedTuple):
    """Each has a first axis for the window."""

    frames: torch.Tensor
    indices: torch.Tensor
    timestamps: torch.Tensor
    mask: torch.Tensor


@dataclass(frozen=True)
class WindowSlicer:
    engine: Engine
    length: int
    pitch: int
    """How many frames apart the windows start within a block."""

    def blocks(self, samples: Iterator[Sample], convert: Callable[[Sample], Clip]) -> Iterator[Block]:
        """A block on a GPU lacks the frames that it shares with the block before, so those are copied there."""
        settings = self.engine.settings
        axis = settings.layout.index("T")
        previous = None
        for sample in samples:
            lacking = len(sample.indices) - len(settings.output.view(sample.pixels))
            clip = convert(replace(sample, indices=sample.indices[lacking:]))
            frames = clip.frames
            if lacking:
                assert previous is not None
                frames = torch.cat([previous.narrow(axis, -lacking, lacking), frames], axis)
            previous = frames
            sample.on_gpu = None  # Its part of the GPU buffer can then take the next block.
            yield Block(sample, replace(clip, frames=frames, indices=torch.from_numpy(sample.indices)))

    def clips(self, blocks: Iterator[Block]) -> Iterator[Clip]:
        for block in blocks:
            sounds = self._sounds(block)
            for window, (frames, indices, timestamps, mask) in enumerate(
                zip(*self._cut(block.clip), strict=True)
            ):
                sound = sounds[window] if sounds else None
                yield replace(
                    block.clip, frames=frames, indices=indices, timestamps=timestamps, mask=mask, audio=sound
                )

    def batches(self, blocks: Iterator[Block], size: int, source: object) -> Iterator[Batch]:
        done = 0
        for block in blocks:
            sounds = self._sounds(block)
            groups = zip(*(torch.split(part, size) for part in self._cut(block.clip)), strict=True)
            for number, parts in enumerate(groups):
                own_sounds = sounds[number * size : (number + 1) * size]
                batch = self._batch(block.sample, _Windows(*parts), own_sounds, source, done)
                done += len(batch)
                yield batch

    def _batch(
        self, sample: Sample, windows: _Windows, sounds: list[torch.Tensor], source: object, first_id: int
    ) -> Batch:
        count = len(windows.frames)
        errors: list[SureframeError | None] = []
        for row, mask in enumerate(windows.mask.numpy()):
            audio_bytes = sounds[row].nbytes if sounds else 0
            errors.append(self.engine.row_error(sample, mask, audio_bytes, count))
        failed = [row for row, error in enumerate(errors) if error is not None]
        if failed:
            windows = _blanked(windows, failed)
            sounds = [sound[:, :0] if row in failed else sound for row, sound in enumerate(sounds)]
        outcomes = [error or sample for error in errors]
        boxes, flipped = crops_of(outcomes)
        return Batch(
            frames=windows.frames,
            indices=windows.indices,
            timestamps=windows.timestamps,
            mask=windows.mask,
            ok=torch.tensor([error is None for error in errors]),
            labels=None,
            ids=torch.arange(first_id, first_id + count),
            sources=[source] * count,
            backends=[None if error else sample.backend for error in errors],
            errors=errors,
            replaced=torch.full((count,), -1),
            infos=RowInfos(None if error else sample.info for error in errors),
            audio=audio.padded(sounds) if sounds else None,
            audio_lengths=audio.lengths(sounds) if sounds else None,
            audio_rates=audio.rates(outcomes) if sounds else None,
            boxes=boxes,
            flipped=flipped,
        )

    def _cut(self, block: Clip) -> _Windows:
        axis = self.engine.settings.layout.index("T")
        frames = block.frames.unfold(axis, self.length, self.pitch).movedim((axis, -1), (0, axis + 1))
        slots = (block.indices, block.timestamps, block.mask)
        return _Windows(frames, *(values.unfold(0, self.length, self.pitch).contiguous() for values in slots))

    def _sounds(self, block: Block) -> list[torch.Tensor]:
        """Each window's audio. The list is empty without the ``audio`` option."""
        whole = block.clip.audio
        if whole is None:
            return []
        return [whole[:, part] for part in block.sample.window_samples]


def _blanked(windows: _Windows, rows: list[int]) -> _Windows:
    """A copy with those rows as a failed row is. The windows themselves share frames with their neighbours."""
    copy = _Windows(*(part.clone() for part in windows))
    for row in rows:
        copy.frames[row].zero_()
    copy.indices[rows] = -1
    copy.timestamps[rows] = -1
    copy.mask[rows] = False
    return copy
