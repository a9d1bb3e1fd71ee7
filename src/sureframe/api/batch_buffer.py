"""The pixels of a batch. Each read goes from its worker straight into its row."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from sureframe.api.results import Batch, RowInfos
from sureframe.errors import SureframeError
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.output import ArraySpec, OutputSpec
from sureframe.options.groups import LimitGroup
from sureframe.reading.sample import Sample
from sureframe.sampling.timeline import Ints
from sureframe.worker.protocol.batch_memory import BatchBlock, BatchMemory
from sureframe.worker.protocol.frame_buffer import FrameBuffer, NewArray, SharedPlace

Shape = tuple[int, ...]
Outcome = Sample | SureframeError | None
"""None is a row of padding."""


def different_lengths(one: Shape, other: Shape) -> ValueError:
    return ValueError(
        f"a batch needs the same number of slots in each clip, but two have {one} and {other}: use a sampler "
        "of fixed length, such as AtFps with max_frames=, call sample() for each video, or give a loader collate='list'"
    )


def is_unaffordable(output: OutputSpec, slots: Shape) -> bool:
    """Whether even a failed row of that shape would be over the default ``max_output_bytes``."""
    return output.array(slots, output.resize.fixed_size or (16, 16)).nbytes > LimitGroup.max_output_bytes


class BatchBuffer:
    """``slots`` is the shape of a row's slots, if the sampler has one. With ``shared``, workers write the rows.

    The rows' shape is settled by a guess, or else by the first read to allocate. Another shape is no error yet,
    since that read may still fail: it gets an array of its own.
    """

    def __init__(
        self,
        output: OutputSpec,
        rows: int,
        slots: Shape | None,
        memory: FrameBuffer,
        shared: BatchMemory | None,
    ) -> None:
        self._output = output
        self._rows = rows
        self._slots = slots
        self._memory = memory
        self._shared = shared
        self._lock = threading.Lock()
        self._pixels: Pixels | None = None
        self._row: ArraySpec | None = None
        self._block: BatchBlock | None = None
        guess = self._guess()
        if guess is not None:
            self._take_shared(guess)

    def row(self, number: int) -> FrameBuffer:
        return _Row(self, number)

    def allocate_row(self, number: int, spec: ArraySpec) -> Pixels:
        if self._pixels is None:
            with self._lock:
                if self._pixels is None and not self._take_shared(spec):
                    self._row = spec
                    self._pixels = self._memory.allocate(ArraySpec((self._rows, *spec.shape), spec.dtype))
        if spec != self._row:
            return NewArray().allocate(spec)
        assert self._pixels is not None
        row: Pixels = self._pixels[number]
        return row

    def place_of(self, number: int) -> SharedPlace | None:
        if self._block is None:
            return None
        return SharedPlace(self._block.descriptor, number * self._block.size // self._rows, self._row)

    def _guess(self) -> ArraySpec | None:
        if self._shared is None:
            return None
        latest = self._shared.latest
        if latest is not None and latest[0] == (self._output, self._slots):
            return latest[1]
        size = self._output.resize.fixed_size
        if self._slots is None or size is None or is_unaffordable(self._output, self._slots):
            return None
        return self._output.array(self._slots, size)

    def _take_shared(self, row: ArraySpec) -> bool:
        if self._shared is None:
            return False
        taken = self._shared.take(ArraySpec((self._rows, *row.shape), row.dtype))
        if taken is None:
            return False
        self._row = row  # Other threads read the fields without the lock, so this one is set first.
        self._block, self._pixels = taken
        return True

    def finish(self, outcomes: Sequence[Outcome]) -> tuple[Pixels, Shape]:
        """All the pixels, with failed rows zeroed, and the shape of a row's slots."""
        if self._shared is not None and self._block is not None:
            self._shared.finish(self._block)
            self._block = None
        good = {row: outcome for row, outcome in enumerate(outcomes) if isinstance(outcome, Sample)}
        first = next(iter(good.values()), None)
        if first is None:
            slots = self._slots or (0,)
            size = self._output.resize.fixed_size or (0, 0)
            if is_unaffordable(self._output, slots):
                slots = (0,)
            return self._output.zeros((self._rows, *slots), size), slots
        for sample in good.values():
            if sample.indices.shape != first.indices.shape:
                raise different_lengths(first.indices.shape, sample.indices.shape)
            if sample.pixels.shape != first.pixels.shape:
                sizes = (
                    "x".join(map(str, self._output.view(s.pixels).shape[:-3:-1])) for s in (first, sample)
                )
                raise ValueError(
                    f"a batch needs frames of one size, but two videos give {' and '.join(sizes)}: "
                    "set crop= or size=(height, width), or give a loader collate='list'"
                )
        if self._shared is not None:
            self._shared.latest = (
                (self._output, self._slots),
                ArraySpec(first.pixels.shape, first.pixels.dtype.name),
            )
        pixels = self._pixels
        dtypes = {sample.pixels.dtype for sample in good.values()}
        if pixels is None or pixels.shape[1:] != first.pixels.shape or dtypes != {pixels.dtype}:
            pixels = np.empty((self._rows, *first.pixels.shape), max(dtypes))
            for row, sample in good.items():
                pixels[row] = sample.pixels
                if sample.pixels.itemsize < pixels.itemsize:
                    pixels[row] *= 257
        if len(good) < self._rows:
            pixels[[row for row in range(self._rows) if row not in good]] = 0
        return pixels, first.indices.shape


class _Row(NamedTuple):
    batch: BatchBuffer
    number: int

    def allocate(self, spec: ArraySpec) -> Pixels:
        return self.batch.allocate_row(self.number, spec)

    def shared(self) -> SharedPlace | None:
        return self.batch.place_of(self.number)


def indices_of(outcomes: Sequence[Outcome], slots: Shape) -> Ints:
    indices: Ints = _column(outcomes, slots, "indices", np.int64(-1))
    return indices


def to_batch(frames: Any, outcomes: Sequence[Outcome], slots: Shape | None, sources: Sequence[Any]) -> Batch:
    """``slots`` is the shape of a row's slots. With None, the rows' indices, timestamps and masks stay apart."""

    def per_slot(name: str, blank: np.generic) -> Any:
        if slots is not None:
            return torch.from_numpy(_column(outcomes, slots, name, blank))
        rows = (getattr(one, name) if isinstance(one, Sample) else np.full(0, blank) for one in outcomes)
        return list(map(torch.from_numpy, rows))

    boxes, flipped = crops_of(outcomes, slots)
    return Batch(
        frames=frames,
        indices=per_slot("indices", np.int64(-1)),
        timestamps=per_slot("timestamps", np.float64(-1)),
        mask=per_slot("mask", np.False_),
        ok=torch.from_numpy(np.array([isinstance(outcome, Sample) for outcome in outcomes], np.bool_)),
        labels=None,
        ids=torch.from_numpy(np.arange(len(outcomes))),
        sources=list(sources),
        backends=[outcome.backend if isinstance(outcome, Sample) else None for outcome in outcomes],
        errors=[outcome if isinstance(outcome, SureframeError) else None for outcome in outcomes],
        replaced=torch.from_numpy(np.full(len(outcomes), -1)),
        infos=RowInfos(outcome.info if isinstance(outcome, Sample) else None for outcome in outcomes),
        boxes=boxes,
        flipped=flipped,
    )


def crops_of(outcomes: Sequence[Outcome], slots: Shape | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch's ``boxes`` and ``flipped``. If the rows all have the same views, there is an axis for those."""
    shapes = {outcome.indices.shape[:-1] for outcome in outcomes if isinstance(outcome, Sample)}
    if slots is not None:
        shapes = {slots[:-1]}
    views = shapes.pop() if len(shapes) == 1 else ()
    boxes = np.full((len(outcomes), *views, 4), -1, np.int64)
    flipped = np.zeros((len(outcomes), *views), np.bool_)
    for row, outcome in enumerate(outcomes):
        if isinstance(outcome, Sample) and outcome.resize.region is not None:
            boxes[row] = outcome.resize.region
            flipped[row] = outcome.resize.flipped
            for number, view in enumerate(outcome.views if views else ()):
                assert view.region is not None
                boxes[row, number] = view.region
                flipped[row, number] = view.flipped
    return torch.from_numpy(boxes), torch.from_numpy(flipped)


def _column(outcomes: Sequence[Outcome], slots: Shape, name: str, blank: np.generic) -> Any:
    column = np.full((len(outcomes), *slots), blank)
    for row, outcome in enumerate(outcomes):
        if isinstance(outcome, Sample):
            column[row] = getattr(outcome, name)
    return column
