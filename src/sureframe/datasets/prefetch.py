"""Decodes an epoch's batches ahead of the loop that uses them."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from sureframe.api.batch_buffer import BatchBuffer
from sureframe.api.decoder import reader_of
from sureframe.api.results import Batch
from sureframe.datasets.collating import Collator, RowResult
from sureframe.datasets.epoch import Draw, Epoch
from sureframe.datasets.replacing import with_replacements
from sureframe.datasets.schedule import PADDING
from sureframe.engine.engine import Engine
from sureframe.engine.sample import Sample
from sureframe.engine.scheduler import Stages
from sureframe.engine.small_reads import Group, Row, in_row_order
from sureframe.engine.task_group import TaskGroup
from sureframe.errors import SureframeError
from sureframe.ipc.frame_buffer import FrameBuffer
from sureframe.storage.sources import SourceLike

_Decoded = tuple[Callable[[], Batch], list[RowResult]]


class Prefetcher:
    """The datasets of a ConcatDataset all decode on the first one's workers."""

    def __init__(self, epoch: Epoch, collator: Collator, *, replacing: bool) -> None:
        self._epoch, self._collator, self._replacing = epoch, collator, replacing
        readers = [reader_of(dataset.decoder) for dataset in epoch.members.datasets]
        self._engines = [reader.engine.on(readers[0].engine.runtime) for reader in readers]
        self._options = readers[0].target_and_options()[1]

    def batches(self, first: int, depth: int | None) -> Generator[tuple[Batch, list[RowResult]], None, None]:
        """At most ``depth`` batches are under way or waiting, besides the one in use."""
        engine, size = self._engines[0], int(self._epoch.sizes.max(initial=1))
        with engine.group() as group:
            self._options = replace(
                self._options,
                cancelled=group.cancelled,
                may_use_idle_cpus=False,
                frames_on_gpu=self._collator.decode_target.gpu is not None,
            )
            started = (self._start(group, draws) for draws in self._epoch.batches(first))
            ahead: deque[Future[_Decoded]] = deque()

            def top_up() -> None:
                # The capacity changes as devices start up or are turned off.
                decoding = max(2, -(-2 * engine.capacity(self._options.gpu) // size))
                wanted = depth or decoding + -(-self._collator.workers // size)
                ahead.extend(itertools.islice(started, max(0, wanted - len(ahead))))

            top_up()
            while ahead:
                finish, results = ahead.popleft().result()
                top_up()
                yield finish(), results

    def _start(self, group: TaskGroup, draws: list[Draw]) -> Future[_Decoded]:
        buffer: BatchBuffer | None = self._collator.buffer(len(draws))
        targets = [
            self._collator.decode_target if buffer is None else buffer.row(place)
            for place in range(len(draws))
        ]
        groups = self._groups(draws)
        pending = [
            group.submit(self._fill([(draws[place], targets[place]) for place in one.rows]), one.worker)
            for one in groups
        ]

        def assemble() -> _Decoded:
            results = in_row_order(groups, [future.result() for future in pending])
            return self._collator.collate(buffer, results), results

        return group.when_done(pending, assemble)

    def _groups(self, draws: list[Draw]) -> list[Group]:
        """Which places of the batch to decode together. A group holds rows of one dataset."""
        members, groups = self._epoch.members, []
        rows_of: dict[int, list[tuple[int, SourceLike]]] = {}
        for place, draw in enumerate(draws):
            if draw.position == PADDING or not self._engines[0].runtime.known_files:
                groups.append(Group([place]))
            else:
                member, row = members.locate(draw.row_id)
                rows_of.setdefault(member, []).append(
                    (place, members.datasets[member]._packed_rows.source(row))
                )
        for member, rows in rows_of.items():
            for one in self._engines[member].small_reads.groups(
                [source for _, source in rows], self._options
            ):
                groups.append(Group([rows[number][0] for number in one.rows], one.worker))
        return groups

    def _fill(self, places: list[tuple[Draw, FrameBuffer]]) -> Stages[list[RowResult]]:
        """Decode the rows that were drawn and, for each that fails, its replacements in turn."""
        if places[0][0].position == PADDING:
            return [RowResult(PADDING, PADDING)]
        epoch, results = self._epoch, []

        def read_columns(row_id: int) -> dict[str, Any]:
            member, row = epoch.members.locate(row_id)
            return epoch.members.datasets[member]._columns_of(row)

        engines, rows = zip(*(self._row(draw, buffer, draw.row_id) for draw, buffer in places), strict=True)
        outcomes = yield from engines[0].try_rows(rows, self._options)
        for (draw, buffer), first in zip(places, outcomes, strict=True):
            others = epoch.replacements(draw) if self._replacing else ()
            row_id, outcome, error, columns = yield from with_replacements(
                draw.row_id, first, others, functools.partial(self._try_row, draw, buffer), read_columns
            )
            results.append(RowResult(draw.row_id, row_id, outcome, error, epoch.salt(row_id, draw), columns))
        return results

    def _row(self, draw: Draw, buffer: FrameBuffer, row_id: int) -> tuple[Engine, Row]:
        member, row = self._epoch.members.locate(row_id)
        dataset = self._epoch.members.datasets[member]
        request = dataset._request_for(row, self._epoch.salt(row_id, draw))
        return self._engines[member], Row(dataset._packed_rows.source(row), request, buffer)

    def _try_row(self, draw: Draw, buffer: FrameBuffer, row_id: int) -> Stages[Sample | SureframeError]:
        engine, (source, request, _) = self._row(draw, buffer, row_id)
        return engine.try_row(source, request, self._options, buffer)
