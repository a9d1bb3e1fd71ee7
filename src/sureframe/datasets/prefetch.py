"""Decodes an epoch's batches ahead of the loop that uses them."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import default_collate

from sureframe.api.batch_buffer import BatchBuffer, Outcome, to_batch
from sureframe.api.decoder import reader_of
from sureframe.api.results import Batch, each_tensor
from sureframe.datasets.dataset import VideoDataset
from sureframe.datasets.schedule import PADDING, Schedule
from sureframe.engine.engine import Sample
from sureframe.engine.scheduler import Stages
from sureframe.engine.task_group import TaskGroup
from sureframe.errors import Reason, SureframeError
from sureframe.ipc.frame_buffer import FrameBuffer
from sureframe.sampling.request import shape_of
from sureframe.sampling.timeline import Ints
from sureframe.threads import raise_if_set

PADDING_LABEL = -100
"""torch's losses ignore this class by default."""
# When storage is gone, trying many replacements would only delay the failure budget's error.
_GIVE_UP_AFTER = {Reason.MISSING: 8, Reason.UNREACHABLE: 3}


@dataclass(frozen=True)
class RowResult:
    """What became of one place in a batch."""

    asked: int
    row: int
    outcome: Outcome = None
    error: SureframeError | None = None
    """Why the row that was asked for failed."""


_Decoded = tuple[Callable[[], Batch], list[RowResult]]


class Prefetcher:
    def __init__(
        self, dataset: VideoDataset, schedule: Schedule, seed: int, epoch: int, *, replacing: bool
    ) -> None:
        self._dataset, self._schedule, self._seed, self._epoch = dataset, schedule, seed, epoch
        self._replacing = replacing
        self._reader = reader_of(dataset.decoder)
        self._engine, self._converter = self._reader.engine, self._reader.converter
        self._slots = shape_of(dataset._sampler)

    def batches(self, order: Ints, depth: int | None) -> Generator[tuple[Batch, list[RowResult]], None, None]:
        """At most ``depth`` batches are under way or waiting, besides the one in use."""
        size = self._schedule.batch_size
        self._target, options = self._reader.target_and_options()
        with self._engine.group() as group:
            self._options = replace(options, cancelled=group.cancelled, may_use_idle_cpus=False)
            started = (
                self._start(group, order[at : at + size].tolist()) for at in range(0, len(order), size)
            )
            ahead: deque[Future[_Decoded]] = deque()

            def top_up() -> None:
                # The capacity changes as devices start up or are turned off.
                wanted = depth or max(2, -(-2 * self._engine.capacity(options.gpu) // size))
                ahead.extend(itertools.islice(started, max(0, wanted - len(ahead))))

            top_up()
            while ahead:
                finish, results = ahead.popleft().result()
                top_up()
                yield finish(), results

    def _start(self, group: TaskGroup, rows: list[int]) -> Future[_Decoded]:
        buffer = BatchBuffer(self._engine.settings.output, len(rows), self._slots, self._target)
        has_transform = self._dataset.transform is not None
        pending = [
            group.submit(self._fill(row, self._target if has_transform else buffer.row(place)))
            for place, row in enumerate(rows)
        ]

        def assemble() -> _Decoded:
            results = [future.result() for future in pending]
            return self._assemble(buffer, results), results

        return group.when_done(pending, assemble)

    def _fill(self, asked: int, buffer: FrameBuffer) -> Stages[RowResult]:
        """Decode the row that was asked for or, if that fails, its replacements in turn."""
        if asked == PADDING:
            return RowResult(asked, asked)
        outcome = yield from self._try_row(asked, buffer)
        if isinstance(outcome, Sample):
            return RowResult(asked, asked, outcome)
        failures = Counter([outcome.reason])
        for row in self._schedule.replacements(self._seed, self._epoch, asked) if self._replacing else ():
            raise_if_set(self._options.cancelled)
            replacement = yield from self._try_row(row, buffer)
            if isinstance(replacement, Sample):
                return RowResult(asked, row, replacement, outcome)
            failures[replacement.reason] += 1
            if failures[replacement.reason] == _GIVE_UP_AFTER.get(replacement.reason):
                break
        return RowResult(asked, asked, outcome, outcome)

    def _try_row(self, row: int, buffer: FrameBuffer) -> Stages[Sample | SureframeError]:
        request = self._dataset._request_for(row, self._seed, self._epoch)
        return self._engine.try_row(self._dataset._packed_rows.source(row), request, self._options, buffer)

    def _assemble(self, buffer: BatchBuffer, results: list[RowResult]) -> Callable[[], Batch]:
        """Does what it can in this thread, and returns the rest for the caller's.

        Transforms use the global random state, and copies to a GPU belong on the caller's stream.
        """
        if self._dataset.transform is not None:
            return lambda: self._transformed(results)

        def stacked() -> Batch:
            outcomes = [result.outcome for result in results]
            return self._batch(*self._reader.batch_frames(buffer, outcomes, self._target), results)

        if self._target.gpu is not None:
            return stacked
        batch = stacked()
        return lambda: batch

    def _transformed(self, results: list[RowResult]) -> Batch:
        dataset = self._dataset
        good = {
            place: result.outcome
            for place, result in enumerate(results)
            if isinstance(result.outcome, Sample)
        }
        clips = {
            place: dataset._transformed(
                self._converter.clip(sample, self._target).frames,
                (self._seed, self._epoch, results[place].row),
            )
            for place, sample in good.items()
        }
        blank = None
        if len(clips) < len(results):
            blank = (
                each_tensor(clips[min(clips)], torch.zeros_like) if clips else dataset._blank(self._target)
            )
        shape = good[min(good)].indices.shape if good else self._slots or (0,)
        return self._batch(
            default_collate([clips.get(place, blank) for place in range(len(results))]), shape, results
        )

    def _batch(self, frames: Any, shape: tuple[int, ...], results: list[RowResult]) -> Batch:
        packed_rows, rows = self._dataset._packed_rows, [result.row for result in results]
        sources = [None if row == PADDING else packed_rows.source(row) for row in rows]
        ids = torch.tensor(rows)
        return replace(
            to_batch(frames, [result.outcome for result in results], shape, sources),
            labels=torch.from_numpy(packed_rows.labels[rows]).masked_fill_(ids == PADDING, PADDING_LABEL),
            ids=ids,
            errors=[result.error for result in results],
            replaced=torch.tensor([-1 if result.row == result.asked else result.asked for result in results]),
        )
