"""Decodes an epoch's batches ahead of the loop that uses them."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, deque
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import default_collate

from sureframe.api.batch_buffer import BatchBuffer, Outcome, indices_of, to_batch
from sureframe.api.results import Batch, each_tensor
from sureframe.datasets.dataset import VideoDataset
from sureframe.datasets.schedule import PADDING, Schedule
from sureframe.engine.engine import Allocate, Sample
from sureframe.errors import Reason, SureframeError
from sureframe.sampling.request import shape_of
from sureframe.sampling.timeline import Ints
from sureframe.threads import DaemonThreadPool

PADDING_LABEL = -100
"""torch's losses ignore this class by default."""
# Trying stand-in after stand-in on storage that is gone would only put off the failure budget.
_GIVE_UP_AFTER = {Reason.MISSING: 8, Reason.UNREACHABLE: 3}


@dataclass(frozen=True)
class Slot:
    """What became of one place in a batch."""

    asked: int
    row: int
    outcome: Outcome = None
    error: SureframeError | None = None
    """Why the row that was asked for failed."""


class Prefetcher:
    def __init__(
        self, dataset: VideoDataset, schedule: Schedule, seed: int, epoch: int, *, replacing: bool
    ) -> None:
        self._dataset, self._schedule, self._seed, self._epoch = dataset, schedule, seed, epoch
        self._replacing = replacing
        self._engine, self._converter = dataset.decoder._engine, dataset.decoder._converter
        self._slots = shape_of(dataset._request)

    def batches(self, order: Ints, depth: int) -> Generator[tuple[Batch, list[Slot]], None, None]:
        """At most ``depth`` batches are under way or waiting, besides the one in use."""
        size = self._schedule.batch_size
        self._device, call_options = self._dataset.decoder._device_and_options()
        with DaemonThreadPool(1) as assembler, DaemonThreadPool(self._engine.workers) as hands:
            self._call_options = replace(call_options, cancelled=hands.cancelled, may_spread=False)

            def start(rows: list[int]) -> Future[tuple[Batch | None, list[Slot]]]:
                stack = BatchBuffer(self._engine.settings.output_spec, len(rows), self._slots)
                places = [
                    stack.row(place) if self._dataset.transform is None else None
                    for place in range(len(rows))
                ]
                pending = [
                    hands.submit(functools.partial(self._fill, *job))
                    for job in zip(rows, places, strict=True)
                ]
                return assembler.submit(
                    lambda: self._assemble(stack, [future.result() for future in pending])
                )

            started = (start(order[at : at + size].tolist()) for at in range(0, len(order), size))
            ahead = deque(itertools.islice(started, depth))
            while ahead:
                batch, slots = ahead.popleft().result()
                ahead.extend(itertools.islice(started, 1))
                yield self._transformed(slots) if batch is None else batch, slots

    def _fill(self, asked: int, allocate: Allocate | None) -> Slot:
        if asked == PADDING:
            return Slot(asked, asked)
        outcome = self._try(asked, allocate)
        if isinstance(outcome, Sample):
            return Slot(asked, asked, outcome)
        failures = Counter([outcome.reason])
        for row in self._schedule.replacements(self._seed, self._epoch, asked) if self._replacing else ():
            replacement = self._try(row, allocate)
            if isinstance(replacement, Sample):
                return Slot(asked, row, replacement, outcome)
            failures[replacement.reason] += 1
            if failures[replacement.reason] == _GIVE_UP_AFTER.get(replacement.reason) or self._is_cancelled:
                break
        return Slot(asked, asked, outcome, outcome)

    @property
    def _is_cancelled(self) -> bool:
        return self._call_options.cancelled is not None and self._call_options.cancelled.is_set()

    def _try(self, row: int, allocate: Allocate | None) -> Sample | SureframeError:
        source, order = (
            self._dataset._packed_rows.source(row),
            self._dataset._order(row, self._seed, self._epoch),
        )
        return self._engine.attempt(source, order, self._call_options, allocate)

    def _assemble(self, stack: BatchBuffer, slots: list[Slot]) -> tuple[Batch | None, list[Slot]]:
        """Transforms use the global random state, so a batch that has one is left to the caller's thread."""
        if self._dataset.transform is not None:
            return None, slots
        outcomes = [slot.outcome for slot in slots]
        pixels, shape = stack.close(outcomes)
        return self._batch(
            self._converter.frames(pixels, indices_of(outcomes, shape), self._device), shape, slots
        ), slots

    def _transformed(self, slots: list[Slot]) -> Batch:
        dataset = self._dataset
        good = {place: slot.outcome for place, slot in enumerate(slots) if isinstance(slot.outcome, Sample)}
        clips = {
            place: dataset._transformed(
                self._converter.frames(sample.pixels, sample.indices, self._device),
                (self._seed, self._epoch, slots[place].row),
            )
            for place, sample in good.items()
        }
        blank = None
        if len(clips) < len(slots):
            blank = (
                each_tensor(clips[min(clips)], torch.zeros_like) if clips else dataset._blank(self._device)
            )
        shape = good[min(good)].indices.shape if good else self._slots or (0,)
        return self._batch(
            default_collate([clips.get(place, blank) for place in range(len(slots))]), shape, slots
        )

    def _batch(self, frames: Any, shape: tuple[int, ...], slots: list[Slot]) -> Batch:
        packed_rows, rows = self._dataset._packed_rows, [slot.row for slot in slots]
        sources = [None if row == PADDING else packed_rows.source(row) for row in rows]
        ids = torch.tensor(rows)
        return replace(
            to_batch(frames, [slot.outcome for slot in slots], shape, sources),
            labels=torch.from_numpy(packed_rows.labels[rows]).masked_fill_(ids == PADDING, PADDING_LABEL),
            ids=ids,
            errors=[slot.error for slot in slots],
            replaced=torch.tensor([-1 if slot.row == slot.asked else slot.asked for slot in slots]),
        )
