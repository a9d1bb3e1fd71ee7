"""The pixels of a batch. Each sample is copied from its worker straight into its row."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sureframe.api.results import Batch, RowInfos
from sureframe.engine.sample import Sample
from sureframe.engine.settings import MAX_OUTPUT_BYTES
from sureframe.errors import SureframeError
from sureframe.ipc.frame_buffer import Destination, FrameBuffer, NewArray
from sureframe.picture.convert import Pixels
from sureframe.picture.output import ArraySpec, OutputSpec
from sureframe.sampling.timeline import Ints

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
    return output.array(slots, output.resize.fixed_size or (16, 16)).nbytes > MAX_OUTPUT_BYTES


class BatchBuffer:
    """The first sample to allocate settles the shape. ``slots`` shapes a batch in which every sample failed."""

    def __init__(self, output: OutputSpec, rows: int, slots: Shape | None, memory: FrameBuffer) -> None:
        self._output, self._rows, self._slots, self._memory = output, rows, slots, memory
        self._lock = threading.Lock()
        self._pixels: Pixels | None = None

    def row(self, number: int) -> FrameBuffer:
        return _Row(self, number)

    def allocate_row(self, number: int, spec: ArraySpec) -> Destination:
        with self._lock:
            if self._pixels is None:
                self._pixels = self._memory.allocate(ArraySpec((self._rows, *spec.shape), spec.dtype)).pixels
            row: Pixels = self._pixels[number]
        # Another shape is no error yet: this sample, or the one that settled the shape, may still fail.
        return (
            Destination(row)
            if row.shape == spec.shape and row.dtype == np.dtype(spec.dtype)
            else NewArray().allocate(spec)
        )

    def finish(self, outcomes: Sequence[Outcome]) -> tuple[Pixels, Shape]:
        """All the pixels, with failed rows zeroed, and the shape of a row's slots."""
        good = {row: outcome for row, outcome in enumerate(outcomes) if isinstance(outcome, Sample)}
        first = next(iter(good.values()), None)
        if first is None:
            slots, size = self._slots or (0,), self._output.resize.fixed_size or (0, 0)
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
        pixels = self._pixels
        dtypes = {sample.pixels.dtype for sample in good.values()}
        if pixels is None or pixels.shape[1:] != first.pixels.shape or dtypes != {pixels.dtype}:
            pixels = np.empty((self._rows, *first.pixels.shape), max(dtypes))
            for row, sample in good.items():
                pixels[row] = sample.pixels
                if sample.pixels.itemsize < pixels.itemsize:
                    pixels[row] *= 257
        pixels[[row for row in range(self._rows) if row not in good]] = 0
        return pixels, first.indices.shape


@dataclass(frozen=True)
class _Row:
    batch: BatchBuffer
    number: int

    def allocate(self, spec: ArraySpec) -> Destination:
        return self.batch.allocate_row(self.number, spec)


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

    return Batch(
        frames=frames,
        indices=per_slot("indices", np.int64(-1)),
        timestamps=per_slot("timestamps", np.float64(-1)),
        mask=per_slot("mask", np.False_),
        ok=torch.tensor([isinstance(outcome, Sample) for outcome in outcomes], dtype=torch.bool),
        labels=None,
        ids=torch.arange(len(outcomes)),
        sources=list(sources),
        backends=[outcome.backend if isinstance(outcome, Sample) else None for outcome in outcomes],
        errors=[outcome if isinstance(outcome, SureframeError) else None for outcome in outcomes],
        replaced=torch.full((len(outcomes),), -1),
        infos=RowInfos(outcome.info if isinstance(outcome, Sample) else None for outcome in outcomes),
    )


def _column(outcomes: Sequence[Outcome], slots: Shape, name: str, blank: np.generic) -> Any:
    column = np.full((len(outcomes), *slots), blank)
    for row, outcome in enumerate(outcomes):
        if isinstance(outcome, Sample):
            column[row] = getattr(outcome, name)
    return column
