"""Turns the decoded rows of one step into a Batch: transforms them, and stacks or lists them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import default_collate

from sureframe.api.batch_buffer import BatchBuffer, Outcome, different_lengths, to_batch
from sureframe.api.results import Batch, each_tensor
from sureframe.api.target import Target
from sureframe.datasets.dataset import IGNORED_LABEL
from sureframe.datasets.feeds.reused_memory import ReusedMemory
from sureframe.datasets.feeds.transform_workers import TransformWorkers
from sureframe.datasets.items import Items
from sureframe.datasets.several import BatchBuffers, joined_batch, outcome_of
from sureframe.datasets.transforming import blank_like, transformed
from sureframe.errors import SureframeError
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.normalisation import Normalisation
from sureframe.media.picture.output import ArraySpec
from sureframe.reading.sample import Sample
from sureframe.sampling.request import shape_of
from sureframe.sampling.timeline import Ints
from sureframe.worker.protocol.frame_buffer import FrameBuffer

Buffer: TypeAlias = BatchBuffer | BatchBuffers

_CPU = Target(torch.device("cpu"))


class RowResult(NamedTuple):
    """What became of one place in a batch. Rows are given by id."""

    asked: int
    row: int
    kind: int
    """The place of the row's options in the collator's ``kinds``."""
    source: Any = None
    label: Any = None
    outcome: Outcome = None
    error: SureframeError | None = None
    """Why the row that was asked for failed."""
    salt: tuple[int, ...] = ()
    columns: Mapping[str, Any] = {}
    is_repeat: bool = False
    """The epoch decodes the row that was asked for more than once, and this is not the first time."""
    is_known_bad: bool = False
    """The manifest showed the row that was asked for to be bad."""
    is_counted: bool = True
    """False for padding, and for all but one of the draws from one decode."""


class Collator:
    """Serves one pass, and must be closed. Make it in the training thread, whose current GPU counts.

    Args:
        kinds: The options of each dataset, in each bucket.
        is_uniform: Each batch has one kind of row.
        in_place: Each row's place in its batch is known before it is decoded.
        memory: For rows that are not decoded in place, and for their batches.
    """

    def __init__(
        self,
        kinds: Sequence[Items],
        columns: Iterable[str],
        *,
        has_float_labels: bool,
        stacks: bool,
        workers: int,
        is_uniform: bool,
        in_place: bool,
        memory: ReusedMemory,
    ) -> None:
        self.kinds = kinds
        self.stacks = stacks
        self._columns = list(dict.fromkeys(columns))
        self._has_float_labels = has_float_labels
        self._first = kinds[0].reader
        self._videos = kinds[0].videos
        self._target = self._first.target_and_options()[0]
        self._has_transform = any(kind.transform is not None for kind in kinds)
        self._fills_buffer = is_uniform and stacks and not self._has_transform
        self._in_place = in_place
        self._memory = memory
        self.workers = workers if self._has_transform else 0
        self.decode_target = _CPU if self.workers else self._target
        self._processes = None
        if self.workers:
            patience = self._first.engine.settings.retry_policy.timeout
            self._processes = TransformWorkers(self._in_worker, workers, patience)

    def close(self) -> None:
        if self._processes is not None:
            self._processes.close()

    def buffer(self, rows: int, kind: int) -> Buffer | None:
        """Memory that a whole batch is decoded into, if its frames need nothing more than stacking."""
        if not (self._fills_buffer and self._in_place):
            return None
        items = self.kinds[kind]
        new = functools.partial(items.reader.batch_buffer, rows, shape_of(items.sampler), self._target)
        if self._videos:
            return BatchBuffers({name: new() for name in self._videos})
        return new()

    def memory_on(self, target: Target) -> FrameBuffer:
        """For frames that no worker writes by itself. torch reuses a GPU's pinned memory."""
        return self._memory if target.gpu is None else target

    @property
    def normalisation(self) -> Normalisation | None:
        """What workers do to the rows that they write in place."""
        if not (self._fills_buffer and self._in_place):
            return None
        return self._first.converter.normalisation(self._target)

    @property
    def is_quick(self) -> bool:
        """Whether ``collate`` leaves the pixels as the workers wrote them."""
        is_as_written = self.normalisation is not None or self._first.engine.settings.item_size == 1
        return self._fills_buffer and self._in_place and is_as_written

    def collate(self, buffer: Buffer | None, results: list[RowResult]) -> Callable[[], Batch]:
        """Does what it can in this thread, and returns the rest for the training thread.

        Transforms use the global random state, and copies to a GPU belong on the training thread's stream.
        """
        if not self._videos:
            assert not isinstance(buffer, BatchBuffers)
            return self._collate_video(buffer, results)
        buffers = buffer.by_name if isinstance(buffer, BatchBuffers) else {}
        parts = {}
        for name in self._videos:
            of_video = [result._replace(outcome=outcome_of(name, result.outcome)) for result in results]
            parts[name] = self._collate_video(buffers.get(name), of_video)
        return lambda: joined_batch({name: finish() for name, finish in parts.items()})

    def _collate_video(self, buffer: BatchBuffer | None, results: list[RowResult]) -> Callable[[], Batch]:
        good = {place: one for place, one in enumerate(results) if isinstance(one.outcome, Sample)}
        if self._processes is not None and good:
            done = self._processes.map(self._call_for(one) for one in good.values())
            batch = self._from_clips(dict(zip(good, done, strict=True)), results)
            return lambda: batch if self._target.gpu is None else self._on_target(batch)

        if self._fills_buffer and not self._in_place and good:
            results = list(results)
            buffer = self._gathered(results)

        def whole() -> Batch:
            if buffer is None or not good:
                return self._from_clips({place: self._clip(one) for place, one in good.items()}, results)
            outcomes = [result.outcome for result in results]
            reader = self.kinds[results[0].kind].reader
            return self._batch(*reader.batch_frames(buffer, outcomes, self._target), results)

        if self._has_transform or self._target.gpu is not None:
            return whole
        batch = whole()
        return lambda: batch

    def _gathered(self, results: list[RowResult]) -> BatchBuffer:
        """Copy rows that were decoded elsewhere. They become floats only now, since they may have waited long.

        Each of ``results`` is then given its floats.
        """
        items = self.kinds[results[0].kind]
        decoded = items.reader.engine.settings.output
        normalisation = self._first.converter.normalisation(self._target)
        output = decoded if normalisation is None else normalisation.output(decoded)
        buffer = BatchBuffer(
            output, len(results), shape_of(items.sampler), self.memory_on(self._target), None
        )
        for place, result in enumerate(results):
            sample = result.outcome
            if not isinstance(sample, Sample):
                continue
            if normalisation is None:
                row = buffer.allocate_row(place, ArraySpec(sample.pixels.shape, sample.pixels.dtype.name))
                if sample.on_gpu is None:
                    row[...] = sample.pixels
                continue
            frames = decoded.view(sample.pixels)
            row = buffer.allocate_row(place, output.array(sample.indices.shape, frames.shape[-2:]))
            normalisation.apply(frames, sample.indices, output.view(row))
            results[place] = result._replace(outcome=replace(sample, pixels=row))
        return buffer

    def _on_target(self, batch: Batch) -> Batch:
        frames, audio = (
            None if value is None else each_tensor(value, lambda tensor: tensor.to(self._target.device))
            for value in (batch.frames, batch.audio)
        )
        return replace(batch, frames=frames, audio=audio)  # type: ignore[arg-type]

    def _call_for(self, result: RowResult) -> tuple[Any, ...]:
        assert isinstance(result.outcome, Sample)
        return result.kind, result.outcome.pixels, result.outcome.indices, result.salt

    def _in_worker(self, kind: int, pixels: Pixels, indices: Ints, salt: tuple[int, ...]) -> Any:
        items = self.kinds[kind]
        return transformed(items.transform, items.reader.converter.frames(pixels, indices, _CPU, {}), salt)

    def _clip(self, result: RowResult) -> Any:
        assert isinstance(result.outcome, Sample)
        items = self.kinds[result.kind]
        frames = items.reader.converter.clip(result.outcome, self._target).frames
        return transformed(items.transform, frames, result.salt)

    def _from_clips(self, clips: dict[int, Any], results: list[RowResult]) -> Batch:
        """``clips`` has the transformed frames of the good places. The others get zeros of the same shape."""
        items = self.kinds[results[0].kind]
        blank = None
        if len(clips) < len(results):
            example = clips[min(clips)] if clips else items.blank(self._target)
            blank = blank_like(example, torch.zeros_like if self.stacks else self._without_frames)
        frames = [clips.get(place, blank) for place in range(len(results))]
        if not self.stacks:
            return self._batch(frames, None, results)
        samples = [result.outcome for result in results if isinstance(result.outcome, Sample)]
        shapes = list(dict.fromkeys(sample.indices.shape for sample in samples))
        if len(shapes) > 1:
            raise different_lengths(*shapes[:2])
        return self._batch(default_collate(frames), shapes[0] if shapes else items.blank_slots, results)

    def _without_frames(self, like: torch.Tensor) -> torch.Tensor:
        axis = 0
        if like.ndim >= 4:
            axis = like.ndim - 4 + self._first.engine.settings.layout.index("T")
        return like.new_zeros([0 if number == axis else side for number, side in enumerate(like.shape)])

    def _batch(self, frames: Any, slots: tuple[int, ...] | None, results: list[RowResult]) -> Batch:
        labels = [one.label if isinstance(one.outcome, Sample) else IGNORED_LABEL for one in results]
        # Nothing says beforehand whether a stream's labels are floats.
        self._has_float_labels |= any(isinstance(label, float) for label in labels)
        label_type = np.float32 if self._has_float_labels else np.int64
        replaced = [-1 if result.row == result.asked else result.asked for result in results]
        outcomes = [result.outcome for result in results]
        batch = self._first.converter.with_audio(
            to_batch(frames, outcomes, slots, [result.source for result in results]),
            outcomes,
            self._first.engine.settings.audio,
            self.decode_target,
            stacks=self.stacks,
        )
        return replace(
            batch,
            labels=torch.from_numpy(np.array(labels, label_type)),
            ids=torch.from_numpy(np.array([result.row for result in results], np.int64)),
            errors=[result.error for result in results],
            replaced=torch.from_numpy(np.array(replaced, np.int64)),
            columns={name: [result.columns.get(name) for result in results] for name in self._columns},
        )
